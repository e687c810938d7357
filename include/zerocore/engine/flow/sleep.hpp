#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include <zerocore/engine/flow/weight_flow.hpp>

namespace zerocore::detail {

/// Gives the device's memory back, and takes it again. Every buffer keeps its identity meanwhile, and loses only its
/// bytes. All ranks make each call together, in a collective call; if one has no room, nothing changes on any.
class Sleep {
 public:
  Sleep(Context& context, WeightFlow& weights, Mover& mover) : context_(context), weights_(weights), mover_(mover) {}

  /// How often it has been asked to sleep, which may move memory even if it fails.
  [[nodiscard]] std::uint64_t count() const { return count_; }

  ZEROCORE_DETAIL_RARE void begin(bool keeping_weights) {
    ++count_;
    release_loans();
    std::vector<bool> kept(context_.allocator.device_blocks().size());
    weights_.for_each_needed_to_gather([&](const Buffer& buffer) {
      if (buffer && buffer->memory == Memory::device && buffer->data != nullptr) kept[buffer->block] = keeping_weights;
    });
    std::vector<Parked> parked;
    context_.peers.together("make room for its state in host memory", [&] {
      for (Allocation* allocation : context_.allocator.device_blocks()) {
        if (kept[allocation->block]) continue;
        const bool matters = allocation->kind != MemoryKind::gradients && allocation->kind != MemoryKind::buffers;
        parked.push_back(
            {allocation, context_.allocator.allocate(Memory::host, allocation->kind, matters ? allocation->bytes : 0,
                                                     "the ", to_string(allocation->kind), ", in sleep()")});
      }
    });
    for (const Parked& each : parked) context_.streams.copy({each.copy}, each.place(), each.copy->bytes);
    for (const Parked& each : parked) context_.allocator.empty(*each.allocation);
    parked_ = std::move(parked);
    before_ = context_.life.state();
    context_.life.enter(keeping_weights ? State::asleep_with_weights : State::asleep);
  }

  ZEROCORE_DETAIL_RARE void end() {
    release_loans();
    try {
      context_.peers.together("take its device memory back", [&] {
        for (const Parked& each : parked_) context_.allocator.refill(*each.allocation);
      });
    } catch (const OutOfMemory&) {
      for (const Parked& each : parked_) context_.allocator.empty(*each.allocation);
      throw;
    }
    for (const Parked& each : parked_) context_.streams.copy(each.place(), {each.copy}, each.copy->bytes);
    parked_.clear();
    mover_.take_arena();
    context_.life.enter(before_);
  }

 private:
  struct Parked {
    Allocation* allocation;
    Buffer copy;  ///< Of no bytes, if the contents mean nothing between steps.

    /// It does not own the allocation.
    [[nodiscard]] Place place() const { return {Buffer(copy, allocation)}; }
  };

  void release_loans() {
    weights_.forget();
    context_.pool.stop_holding();
    context_.pool.release_all_idle_slabs();
  }

  Context& context_;
  WeightFlow& weights_;
  Mover& mover_;
  std::uint64_t count_ = 0;
  std::vector<Parked> parked_;
  State before_ = State::at_rest;  ///< Or `averaged`.
};

}  // namespace zerocore::detail
