#pragma once

#include <set>
#include <utility>
#include <vector>

#include <zerocore/engine/flow/weight_flow.hpp>

namespace zerocore::detail {

/// Gives the device's memory back, and takes it again. Every buffer keeps its identity meanwhile, and loses only its
/// bytes. All ranks make each call together, at a meeting; if one has no room, nothing changes on any.
class Sleep {
 public:
  Sleep(Context& context, WeightFlow& weights) : context_(context), weights_(weights) {}

  ZEROCORE_DETAIL_RARE void begin(bool keeping_weights) {
    release_loans();
    const std::set<const Block*> kept = keeping_weights ? weights_.needed_to_gather() : std::set<const Block*>();
    std::vector<Parked> parked;
    context_.peers.together("make room for its state in host memory", [&] {
      for (Block* block : context_.allocator.device_blocks()) {
        if (kept.contains(block)) continue;
        const bool matters = block->kind != MemoryKind::gradients && block->kind != MemoryKind::buffers;
        parked.push_back({block, context_.allocator.allocate(Memory::host, block->kind, matters ? block->bytes : 0,
                                                             "the ", to_string(block->kind), ", in sleep()")});
      }
    });
    for (const Parked& each : parked) context_.queues.copy({each.copy}, each.place(), each.copy->bytes);
    for (const Parked& each : parked) context_.allocator.empty(*each.block);
    parked_ = std::move(parked);
    context_.wakefulness = keeping_weights ? Wakefulness::asleep_with_weights : Wakefulness::asleep;
  }

  ZEROCORE_DETAIL_RARE void end() {
    release_loans();
    try {
      context_.peers.together("take its device memory back", [&] {
        for (const Parked& each : parked_) context_.allocator.refill(*each.block);
      });
    } catch (const OutOfMemory&) {
      for (const Parked& each : parked_) context_.allocator.empty(*each.block);
      throw;
    }
    for (const Parked& each : parked_) context_.queues.copy(each.place(), {each.copy}, each.copy->bytes);
    parked_.clear();
    context_.wakefulness = Wakefulness::awake;
  }

 private:
  struct Parked {
    Block* block;
    Buffer copy;  ///< Of no bytes, if the contents mean nothing between steps.

    /// It does not own the block.
    [[nodiscard]] Place place() const { return {Buffer(copy, block)}; }
  };

  void release_loans() {
    weights_.forget();
    context_.pool.stop_holding();
    context_.pool.release_idle_slabs();
  }

  Context& context_;
  WeightFlow& weights_;
  std::vector<Parked> parked_;
};

}  // namespace zerocore::detail
