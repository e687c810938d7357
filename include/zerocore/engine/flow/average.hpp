#pragma once

#include <cstdint>

#include <zerocore/engine/flow/weight_flow.hpp>
#include <zerocore/engine/state/scans.hpp>

namespace zerocore::detail {

/// Puts the moving average of the weights in their place, and takes it out again. Masters that have all 32 bits are
/// swapped with it. Others would round it, so they wait in host memory.
class Average {
 public:
  Average(Context& context, Shards& shards, Windows& windows, WeightFlow& weights)
      : context_(context), shards_(shards), windows_(windows), weights_(weights) {}

  /// On all ranks, in a collective call. If a rank has no room for its masters, nothing changes on any.
  ZEROCORE_DETAIL_RARE void use(bool using_average) {
    if (using_average == (masters_ != nullptr)) return;
    if (using_average) masters_ = reserve();
    weights_.forget();
    auto* aside = reinterpret_cast<float*>(masters_->data);
    for (const Shard& shard : shards_) {
      if (!shard.format.averages || !shard.chunk.held()) continue;
      for (const Piece& piece : shard.pieces)
        swap_with_average(context_, windows_, shard, piece, shard.format.is_exact ? nullptr : aside, using_average);
      if (!shard.format.is_exact) aside += shard.chunk.shard_size;
      weights_.publish(shard);
    }
    context_.transfers.finish_all();
    if (!using_average) masters_ = nullptr;
    context_.life.enter(using_average ? State::averaged : State::at_rest);
  }

 private:
  Buffer reserve() {
    std::int64_t bytes = 0;
    for (const Shard& shard : shards_) {
      if (shard.chunk.held() && !shard.format.is_exact) bytes += shard.format.average_bytes(shard.chunk.shard_size);
    }
    Buffer buffer;
    context_.peers.together("set its masters aside", [&] {
      buffer = context_.allocator.allocate(Memory::host, MemoryKind::buffers, bytes, "the masters, in use_average()");
    });
    return buffer;
  }

  Context& context_;
  Shards& shards_;
  Windows& windows_;
  WeightFlow& weights_;
  Buffer masters_;
};

}  // namespace zerocore::detail
