#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <zerocore/engine/memory/streams.hpp>

namespace zerocore::detail {

/// The source of every large buffer. It keeps the count that `memory()` reports, and the device's budget.
class Allocator {
 public:
  Allocator(Hardware& hardware, Streams& streams, std::optional<std::int64_t> device_budget, int rank)
      : hardware_(hardware), streams_(streams), budget_(device_budget), rank_(rank) {}

  [[nodiscard]] const MemoryUsage& usage() const { return counter_.usage(); }

  /// Null when there is no room. A buffer of 0 bytes holds no memory, and one on the disk is only counted.
  ZEROCORE_DETAIL_RARE Buffer try_allocate(Memory memory, MemoryKind kind, std::int64_t bytes) {
    Buffer buffer(new Allocation{nullptr, bytes, memory, kind},
                  [this](Allocation* allocation) { release(allocation); });
    if (memory == Memory::disk) counter_.add(kind, memory, bytes);
    return bytes == 0 || memory == Memory::disk || fill(*buffer) ? buffer : nullptr;
  }

  /// Those that hold memory.
  [[nodiscard]] const std::vector<Allocation*>& device_blocks() const { return device_blocks_; }

  /// Gives back an allocation's memory, once all work on it has ended.
  ZEROCORE_DETAIL_RARE void empty(Allocation& allocation) {
    if (allocation.data == nullptr) return;
    if (allocation.block < device_blocks_.size() && device_blocks_[allocation.block] == &allocation) {
      (device_blocks_[allocation.block] = device_blocks_.back())->block = allocation.block;
      device_blocks_.pop_back();
    }
    streams_.order(StreamRole::host, allocation);
    hardware_.deallocate(allocation.memory, std::exchange(allocation.data, nullptr), allocation.bytes);
    counter_.add(allocation.kind, allocation.memory, -allocation.bytes);
  }

  ZEROCORE_DETAIL_RARE void refill(Allocation& allocation) {
    if (!fill(allocation))
      throw shortage(allocation.memory, allocation.bytes, text("its ", to_string(allocation.kind)));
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
  bool fill(Allocation& allocation) {
    const bool on_device = allocation.memory == Memory::device;
    if (on_device && budget_ && usage().bytes(allocation.memory) + allocation.bytes > *budget_) return false;
    const OnCores near(on_device ? CoreSet() : streams_.nearest_cores());  // pages come from the caller's NUMA node
    allocation.data = static_cast<std::byte*>(hardware_.allocate(allocation.memory, allocation.bytes));
    if (allocation.data == nullptr) return false;
    counter_.add(allocation.kind, allocation.memory, allocation.bytes);
    allocation.block = device_blocks_.size();
    if (on_device) device_blocks_.push_back(&allocation);
    return true;
  }

  void release(Allocation* released) noexcept {
    const std::unique_ptr<Allocation> allocation(released);
    try {
      empty(*allocation);
    } catch (const Error&) {
      return;  // A device that has failed may still write here, so the memory is not given back.
    }
  }

  Hardware& hardware_;
  Streams& streams_;
  std::optional<std::int64_t> budget_;
  int rank_;
  MemoryCounter counter_;
  std::vector<Allocation*> device_blocks_;
};

}  // namespace zerocore::detail
