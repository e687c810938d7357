#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include <zerocore/engine/memory/queues.hpp>

namespace zerocore::detail {

/// The source of every large buffer. It keeps the count that `memory()` reports, and the device's budget.
class Allocator {
 public:
  Allocator(Hardware& hardware, Queues& queues, std::optional<std::int64_t> device_budget, int rank)
      : hardware_(hardware), queues_(queues), budget_(device_budget), rank_(rank) {}

  [[nodiscard]] const MemoryUsage& usage() const { return ledger_.usage(); }

  /// Null when there is no room. A buffer of 0 bytes holds no memory.
  ZEROCORE_DETAIL_RARE Buffer try_allocate(Memory memory, MemoryKind kind, std::int64_t bytes) {
    if (memory == Memory::device && budget_ && bytes > 0 && usage().bytes(memory) + bytes > *budget_) return nullptr;
    Buffer buffer(new Block{nullptr, bytes, memory, kind}, [this](Block* block) { release(block); });
    if (bytes == 0) return buffer;
    buffer->data = static_cast<std::byte*>(hardware_.allocate(memory, bytes));
    if (buffer->data == nullptr) return nullptr;
    ledger_.add(kind, memory, bytes);
    return buffer;
  }

  /// The rest of the arguments say what it is for.
  template <class... Purpose>
  Buffer allocate(Memory memory, MemoryKind kind, std::int64_t bytes, const Purpose&... purpose) {
    Buffer buffer = try_allocate(memory, kind, bytes);
    if (!buffer) throw shortage(memory, bytes, text(purpose...));
    return buffer;
  }

  [[nodiscard]] ZEROCORE_DETAIL_RARE OutOfMemory shortage(Memory memory, std::int64_t bytes,
                                                          const std::string& purpose) const {
    return OutOfMemory(text("rank ", rank_, " could not allocate ", ByteCount{bytes}, " of ", to_string(memory),
                            " memory for ", purpose, "; the optimizer holds ", ByteCount{usage().bytes(memory)},
                            " there",
                            memory == Memory::device && budget_ ? text(", of a budget of ", ByteCount{*budget_}) : "",
                            ". Use a higher stage, more ranks or smaller units"));
  }

 private:
  void release(Block* released) noexcept {
    const std::unique_ptr<Block> block(released);
    if (block->data == nullptr) return;
    try {
      queues_.order(Queue::host, *block);
    } catch (const Error&) {
      return;  // A device that has failed may still write here, so the memory is not given back.
    }
    hardware_.deallocate(block->memory, block->data, block->bytes);
    ledger_.add(block->kind, block->memory, -block->bytes);
  }

  Hardware& hardware_;
  Queues& queues_;
  std::optional<std::int64_t> budget_;
  int rank_;
  Ledger ledger_;
};

}  // namespace zerocore::detail
