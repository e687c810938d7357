#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include <zerocore/engine/state/span.hpp>
#include <zerocore/kernels/cuda/reduction_order.hpp>

namespace zerocore::detail {

/// Measures an offloaded sum on the host, as it passes by in runs. It cuts each piece into the same tiles as the
/// processor that the model computes on, and adds them up in the same order, so the placement changes no bit.
class HostNorm {
 public:
  /// `stats` has an entry for each of the shard's pieces.
  HostNorm(Context& context, const Shard& shard, DataType type, GradientStats* stats)
      : context_(context), shard_(shard), type_(type), stats_(stats) {}

  /// Takes the sum's next `count` elements, which start at `first`.
  void take(Launch launch, const std::byte* values, std::int64_t first, std::int64_t count) {
    for_each_piece_in(shard_.pieces, first, first + count, [&](const Piece& run) {
      const Piece& piece = shard_.pieces[done_];
      const bool ends = run.in_shard + run.size == piece.in_shard + piece.size;
      take_run(launch, {values + bytes(run.in_shard - first), to_size(bytes(run.size))}, tile_size(piece), ends);
      if (!ends) return;
      stats_[done_++] = total();
      tiles_.clear();
    });
  }

 private:
  using Bytes = std::span<const std::byte>;

  [[nodiscard]] bool as_gpu() const { return context_.streams.accelerated(); }
  [[nodiscard]] std::int64_t bytes(std::int64_t elements) const { return elements * bytes_of(type_); }
  [[nodiscard]] std::int64_t tile_size(const Piece& piece) const {
    return as_gpu()
               ? gpu::measured_per_block(piece.size, std::int64_t{gpu::threads_per_block} * gpu::gradients_per_thread)
               : HostLoops::tile_size;
  }

  void take_run(Launch launch, Bytes run, std::int64_t tile, bool ends) {
    const std::size_t tile_bytes = to_size(bytes(tile));
    if (!carried_.empty()) {
      const Bytes rest = run.first(std::min(run.size(), tile_bytes - carried_.size()));
      carried_.insert(carried_.end(), rest.begin(), rest.end());
      run = run.subspan(rest.size());
      const std::size_t size = carried_.size();
      if (size < tile_bytes && !ends) return;
      carried_.resize(size + to_size(bytes(element_alignment)));  // padding, as the sum has
      measure(launch, Bytes(carried_).first(size), tile);
    }
    const std::size_t whole = ends ? run.size() : run.size() / tile_bytes * tile_bytes;
    measure(launch, run.first(whole), tile);
    carried_.assign(run.subspan(whole).begin(), run.end());
  }

  void measure(Launch launch, Bytes values, std::int64_t tile) {
    const std::int64_t count = std::ssize(values) / bytes_of(type_);
    std::vector<Row> rows;
    for (std::int64_t at = 0; at < count; at += tile) rows.push_back({at, std::min(tile, count - at)});
    tiles_.resize(tiles_.size() + rows.size());
    GradientStats* const results = tiles_.data() + (tiles_.size() - rows.size());
    if (!as_gpu()) {
      const bool narrow = type_ == shard_.chunk.type;
      return context_.code(shard_.chunk).gradients->measure(launch, values.data(), narrow, rows, results);
    }
    launch.loops.for_each(rows.size(), count, [&](std::size_t i) {
      const auto of = [&]<class T>(T) {
        return gpu::measure_block(reinterpret_cast<const T*>(values.data()) + rows[i].offset, rows[i].size);
      };
      results[i] = type_ == DataType::f32 ? of(0.0F) : type_ == DataType::f16 ? of(f16{}) : of(bf16{});
    });
  }

  [[nodiscard]] GradientStats total() const {
    if (as_gpu()) return gpu::reduce_row(tiles_);
    GradientStats sum;
    for (const GradientStats& tile : tiles_) sum += tile;
    return sum;
  }

  Context& context_;
  const Shard& shard_;
  DataType type_;
  GradientStats* stats_;
  std::size_t done_ = 0;              ///< How many pieces.
  std::vector<GradientStats> tiles_;  ///< Of the next piece.
  std::vector<std::byte> carried_;    ///< The start of a tile that the last run cut off.
};

}  // namespace zerocore::detail
