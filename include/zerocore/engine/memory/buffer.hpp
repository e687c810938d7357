#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>

#include <zerocore/device/compute_device.hpp>
#include <zerocore/layout/memory_usage.hpp>

namespace zerocore::detail {

/// For each of an accelerator's streams, the end of the last work there that used some memory.
struct LastEvents {
  static constexpr std::array streams{StreamRole::compute, StreamRole::upload, StreamRole::download,
                                      StreamRole::network};

  std::array<EventId, streams.size()> by_stream{};

  EventId& operator[](StreamRole stream) { return by_stream[static_cast<std::size_t>(stream)]; }
  EventId operator[](StreamRole stream) const { return by_stream[static_cast<std::size_t>(stream)]; }

  void merge(const LastEvents& other) {
    for (const StreamRole stream : streams) (*this)[stream] = std::max((*this)[stream], other[stream]);
  }
};

/// Some memory, and what may still be using it.
struct Allocation {
  std::byte* data = nullptr;
  std::int64_t bytes = 0;
  Memory memory = Memory::host;
  MemoryKind kind = MemoryKind::buffers;
  LastEvents events{};
  std::uint64_t last_transfer = 0;
  std::size_t block = 0;  ///< Its index in Allocator::device_blocks.
};

/// Shared, since a transfer may outlive the handle that asked for it. Copying and releasing stay out of line: inlined
/// at every use, they would make up much of the time that the engine takes to compile.
class Buffer : public std::shared_ptr<Allocation> {
 public:
  using shared_ptr::shared_ptr;
  __attribute__((noinline)) Buffer(const Buffer&) = default;
  Buffer(Buffer&&) noexcept = default;
  __attribute__((noinline)) Buffer& operator=(const Buffer&) = default;
  __attribute__((noinline)) Buffer& operator=(Buffer&&) noexcept = default;
  __attribute__((noinline)) ~Buffer() = default;
};

/// Another allocation for the same bytes. Work on it comes after the buffer's earlier work and, once the view has
/// ended, before the buffer's later work. Work on two views is not ordered.
inline Buffer view_of(const Buffer& buffer) {
  return {new Allocation(*buffer), [buffer](Allocation* view) {
            buffer->events.merge(view->events);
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
