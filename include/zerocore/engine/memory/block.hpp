#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>

#include <zerocore/device/compute_device.hpp>
#include <zerocore/layout/memory_usage.hpp>

namespace zerocore::detail {

/// For each of an accelerator's queues, the end of the last work there that used some memory.
struct Marks {
  static constexpr std::array queues{Queue::compute, Queue::upload, Queue::download, Queue::network};

  std::array<Mark, queues.size()> by_queue{};

  Mark& operator[](Queue queue) { return by_queue[static_cast<std::size_t>(queue)]; }
  Mark operator[](Queue queue) const { return by_queue[static_cast<std::size_t>(queue)]; }

  void merge(const Marks& other) {
    for (const Queue queue : queues) (*this)[queue] = std::max((*this)[queue], other[queue]);
  }
};

/// Some memory, and what may still be using it.
struct Block {
  std::byte* data = nullptr;
  std::int64_t bytes = 0;
  Memory memory = Memory::host;
  MemoryKind kind = MemoryKind::buffers;
  Marks marks{};
  std::uint64_t last_transfer = 0;
};

/// Shared, since a transfer may outlive the handle that asked for it. Copying and releasing stay out of line: inlined
/// at every use, they would make up much of the time that the engine takes to compile.
class Buffer : public std::shared_ptr<Block> {
 public:
  using shared_ptr::shared_ptr;
  __attribute__((noinline)) Buffer(const Buffer&) = default;
  Buffer(Buffer&&) noexcept = default;
  __attribute__((noinline)) Buffer& operator=(const Buffer&) = default;
  __attribute__((noinline)) Buffer& operator=(Buffer&&) noexcept = default;
  __attribute__((noinline)) ~Buffer() = default;
};

/// Another block for the same bytes. Work on it comes after the buffer's earlier work and, once the view has ended,
/// before the buffer's later work. Work on two views is not ordered.
inline Buffer view_of(const Buffer& buffer) {
  return {new Block(*buffer), [buffer](Block* view) {
            buffer->marks.merge(view->marks);
            delete view;
          }};
}

/// A position in a buffer.
struct Place {
  Buffer buffer;
  std::int64_t offset = 0;

  [[nodiscard]] std::byte* data() const { return buffer->data + offset; }
  Place operator+(std::int64_t bytes) const { return {buffer, offset + bytes}; }
};

}  // namespace zerocore::detail
