#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include <zerocore/engine/flow/weight_flow.hpp>
#include <zerocore/engine/state/windows.hpp>

namespace zerocore::detail {

/// Puts the moving average of the weights in their place, and takes it out again. The masters wait in host memory:
/// swapping the two would round the average under a master that has fewer than 32 bits.
class Average {
 public:
  Average(Context& context, Shards& shards, Windows& windows, WeightFlow& weights)
      : context_(context), shards_(shards), windows_(windows), weights_(weights) {}

  [[nodiscard]] bool in_use() const { return masters_ != nullptr; }

  /// On all ranks, in a collective call. If a rank has no room for its masters, nothing changes on any.
  ZEROCORE_DETAIL_RARE void use(bool using_average) {
    if (using_average == in_use()) return;
    if (using_average) masters_ = reserve();
    weights_.forget();
    auto* kept = reinterpret_cast<float*>(masters_->data);
    std::vector<float> average;
    for (std::size_t chunk = 0; chunk < shards_.size(); ++chunk) {
      const Shard& shard = shards_[chunk];
      if (!shard.format.averages || !shard.chunk.held()) continue;
      for (const Piece& piece : shard.pieces) {
        for (std::int64_t at = 0; at < piece.size; at += Windows::size) {
          const std::span masters(kept + piece.in_shard + at, to_size(std::min(Windows::size, piece.size - at)));
          if (using_average) {
            average.resize(masters.size());
            windows_.read(shard, {}, piece.in_shard + at, masters);
            windows_.read(shard, StateField::average(), piece.in_shard + at, average);
          }
          windows_.write(shard, {}, piece.in_shard + at, using_average ? std::span(average) : masters);
        }
      }
      kept += shard.chunk.shard_size;
      weights_.publish(shard);
    }
    context_.transfers.finish_all();
    if (!using_average) masters_ = nullptr;
  }

 private:
  Buffer reserve() {
    std::int64_t bytes = 0;
    for (std::size_t chunk = 0; chunk < shards_.size(); ++chunk)
      if (shards_[chunk].chunk.held()) bytes += shards_[chunk].format.average_bytes(shards_[chunk].chunk.shard_size);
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
