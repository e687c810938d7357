#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include <zerocore/engine/memory/queues.hpp>

namespace zerocore::detail {

/// The source of every large buffer. It keeps the count that `memory()` reports, and the device's budget.
class Allocator {
 public:
  Allocator(Hardware& hardware, Queues& queues, std::optional<std::int64_t> device_budget, int rank)
      : hardware_(hardware), queues_(queues), budget_(device_budget), rank_(rank) {}

  [[nodiscard]] const MemoryUsage& usage() const { return ledger_.usage(); }

  /// Null when there is no room. A buffer of 0 bytes holds no memory, and one on the disk is only counted.
  ZEROCORE_DETAIL_RARE Buffer try_allocate(Memory memory, MemoryKind kind, std::int64_t bytes) {
    Buffer buffer(new Block{nullptr, bytes, memory, kind}, [this](Block* block) { release(block); });
    if (memory == Memory::disk) ledger_.add(kind, memory, bytes);
    return bytes == 0 || memory == Memory::disk || fill(*buffer) ? buffer : nullptr;
  }

  /// Those that hold memory.
  [[nodiscard]] const std::set<Block*>& device_blocks() const { return device_blocks_; }

  /// Gives back a block's memory, once all work on it has ended.
  ZEROCORE_DETAIL_RARE void empty(Block& block) {
    if (block.data == nullptr) return;
    device_blocks_.erase(&block);
    queues_.order(Queue::host, block);
    hardware_.deallocate(block.memory, std::exchange(block.data, nullptr), block.bytes);
    ledger_.add(block.kind, block.memory, -block.bytes);
  }

  ZEROCORE_DETAIL_RARE void refill(Block& block) {
    if (!fill(block)) throw shortage(block.memory, block.bytes, text("its ", to_string(block.kind)));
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
  bool fill(Block& block) {
    const bool on_device = block.memory == Memory::device;
    if (on_device && budget_ && usage().bytes(block.memory) + block.bytes > *budget_) return false;
    const OnCores near(on_device ? CoreSet() : queues_.nearest_cores());  // pages come from the caller's NUMA node
    block.data = static_cast<std::byte*>(hardware_.allocate(block.memory, block.bytes));
    if (block.data == nullptr) return false;
    ledger_.add(block.kind, block.memory, block.bytes);
    if (on_device) device_blocks_.insert(&block);
    return true;
  }

  void release(Block* released) noexcept {
    const std::unique_ptr<Block> block(released);
    try {
      empty(*block);
    } catch (const Error&) {
      return;  // A device that has failed may still write here, so the memory is not given back.
    }
  }

  Hardware& hardware_;
  Queues& queues_;
  std::optional<std::int64_t> budget_;
  int rank_;
  Ledger ledger_;
  std::set<Block*> device_blocks_;
};

}  // namespace zerocore::detail
