#pragma once

#include <cstdint>

#include <zerocore/engine/flow/weight_flow.hpp>
#include <zerocore/engine/state/scans.hpp>

namespace zerocore::detail {

/// Puts the moving average of the weights in their place, and takes it out again. Masters that have all 32 bits are
/// swapped with it. Others would round it, so they wait in host memory, as working weights do.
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
      if (!shard.chunk.has_working_weights()) {
        weights_.publish(shard);
        continue;
      }
      const Place kept{masters_, reinterpret_cast<std::byte*>(aside) - masters_->data};
      const std::int64_t bytes = working_bytes(shard);
      using_average ? context_.streams.copy(kept, shard.in_whole(), bytes)
                    : context_.streams.copy(shard.in_whole(), kept, bytes);
      using_average ? weights_.publish(shard) : weights_.spread(shard);
      aside += bytes / std::int64_t{sizeof(float)};
    }
    context_.transfers.finish_all();
    if (!using_average) masters_ = nullptr;
    context_.life.enter(using_average ? State::averaged : State::at_rest);
  }

 private:
  static std::int64_t working_bytes(const Shard& shard) {
    return shard.chunk.held() && shard.chunk.has_working_weights() ? shard.chunk.shard_size * shard.weight_bytes() : 0;
  }

  Buffer reserve() {
    std::int64_t bytes = 0;
    for (const Shard& shard : shards_) {
      if (shard.chunk.held() && !shard.format.is_exact) bytes += shard.format.average_bytes(shard.chunk.shard_size);
      bytes += working_bytes(shard);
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
