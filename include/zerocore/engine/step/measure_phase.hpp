#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include <zerocore/engine/step/updater.hpp>

namespace zerocore::detail {

/// Takes the norms that LayerwiseRules ask for. Each element is measured on one rank, and only sums of squares travel.
class MeasurePhase {
 public:
  ZEROCORE_DETAIL_RARE MeasurePhase(Context& context, Shards& shards) : context_(context), shards_(shards) {
    std::size_t count = 0;
    for (std::size_t chunk = 0; chunk < shards.size(); ++chunk)
      count += norm_count(chunk) * shards[chunk].measured.size();
    stats_ = context.allocator.allocate(Memory::host, MemoryKind::buffers,
                                        static_cast<std::int64_t>(count * sizeof(GradientStats)), "parameter norms");
  }

  /// On all ranks. It costs nothing where no rule asks for a norm.
  void run(Updater& updater, const Decision& decision) {
    std::vector<UpdatePart> parts;
    std::size_t used = 0;
    for (const std::size_t chunk : decision.chunks) {
      if (norm_count(chunk) == 0) continue;
      parts.push_back(
          {chunk, shards_[chunk].measured, {stats_, static_cast<std::int64_t>(used * sizeof(GradientStats))}});
      used += norm_count(chunk) * shards_[chunk].measured.size();
    }
    if (parts.empty()) return;
    updater.run(Phase::measure, parts);
    context_.streams.order(StreamRole::host, *stats_);

    first_norm_.resize(context_.manifest.parameter_count());
    std::vector<double> squares;
    for (const UpdatePart& part : parts) collect(part, decision.present, squares);
    norms_ = context_.peers.all_reduce<double>(squares, std::plus(), {"measure its parameters"});
    for (double& norm : norms_) norm = std::sqrt(norm);
  }

  /// After `run`, for a parameter that was measured.
  [[nodiscard]] ParamNorms norms_of(ParamId param) const {
    const std::size_t count = norm_count(context_.layout.locate(param).chunk);
    return {std::span(norms_).subspan(first_norm_[param.index()], count), context_.manifest.whole_size(param)};
  }

 private:
  [[nodiscard]] std::size_t norm_count(std::size_t chunk) const {
    const Chunk& of = shards_[chunk].chunk;
    return of.trainable ? context_.formats.rule_of(of).norm_count : 0;
  }

  /// Appends this rank's sums of squares for each of a chunk's parameters.
  void collect(const UpdatePart& part, const BitSet& present, std::vector<double>& squares) {
    const std::size_t count = norm_count(part.chunk);
    for (const ParamId param : shards_[part.chunk].chunk.params) {
      first_norm_[param.index()] = squares.size();
      squares.resize(squares.size() + count);
    }
    const auto* stats = reinterpret_cast<const GradientStats*>(part.stats.data());
    for (std::size_t term = 0; term < count; ++term) {
      for (const Piece& piece : part.pieces) {
        if (present.contains(piece.param.index())) squares[first_norm_[piece.param.index()] + term] = stats++->squares;
      }
    }
  }

  Context& context_;
  Shards& shards_;
  Buffer stats_;
  std::vector<double> norms_;
  std::vector<std::size_t> first_norm_;  ///< For each parameter, where its norms start.
};

}  // namespace zerocore::detail
