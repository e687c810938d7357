#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include <zerocore/engine/step/late_rows.hpp>

namespace zerocore::detail {

/// Takes the norms that LayerwiseRules ask for. Each element counts on one rank, and only sums of squares travel.
class TermNormsPhase {
 public:
  ZEROCORE_DETAIL_RARE TermNormsPhase(Context& context, Shards& shards, const Progress& progress)
      : context_(context), shards_(shards), progress_(progress) {
    std::size_t count = 0;
    for (std::size_t chunk = 0; chunk < shards.size(); ++chunk)
      count += norm_count(chunk) * shards[chunk].measured.size();
    stats_ = context.allocator.allocate(Memory::host, MemoryKind::buffers,
                                        static_cast<std::int64_t>(count * sizeof(GradientStats)), "parameter norms");
  }

  /// On all ranks. It costs nothing where no rule asks for a norm.
  void run(Updater& updater, const Decision& decision) {
    std::vector<UpdateTarget> targets;
    std::size_t used = 0;
    for (const std::size_t chunk : decision.chunks) {
      if (norm_count(chunk) == 0) continue;
      targets.push_back(
          {chunk, shards_[chunk].measured, {stats_, static_cast<std::int64_t>(used * sizeof(GradientStats))}});
      used += norm_count(chunk) * shards_[chunk].measured.size();
    }
    if (targets.empty()) return;
    updater.run(Phase::term_norms, targets);
    context_.streams.order(StreamRole::host, *stats_);

    updater.first_norm.resize(context_.manifest.parameter_count());
    std::vector<double> squares;
    for (const UpdateTarget& target : targets) collect(target, updater, squares);
    for (const UpdateTarget& target : targets) {
      for (const Piece& piece : target.pieces) {
        if (decision.present.contains(piece.param.index()) && !progress_.late[piece.param.index()].empty())
          add_by_age(target.chunk, piece, updater, squares);
      }
    }
    updater.norms = context_.peers.all_reduce<double>(squares, std::plus(), {"take the norms of its parameters"});
    for (double& norm : updater.norms) norm = std::sqrt(std::max(norm, 0.0));
  }

 private:
  [[nodiscard]] std::size_t norm_count(std::size_t chunk) const {
    const Chunk& of = shards_[chunk].chunk;
    return of.trainable ? context_.formats.rule_of(of).norm_count : 0;
  }

  /// Appends this rank's sums of squares for each of a chunk's parameters.
  void collect(const UpdateTarget& target, Updater& updater, std::vector<double>& squares) {
    std::vector<std::size_t>& first_norm = updater.first_norm;
    const std::size_t count = norm_count(target.chunk);
    for (const ParamId param : shards_[target.chunk].chunk.params) {
      first_norm[param.index()] = squares.size();
      squares.resize(squares.size() + count);
    }
    const auto* stats = reinterpret_cast<const GradientStats*>(target.stats.data());
    for (std::size_t term = 0; term < count; ++term) {
      for (const Piece& piece : target.pieces) {
        if (updater.includes(Phase::term_norms, target, piece))
          squares[first_norm[piece.param.index()] + term] = stats++->squares;
      }
    }
  }

  /// A kernel's row can end anywhere, but starts only at an aligned element. So what lies before a stretch is taken
  /// off.
  ZEROCORE_DETAIL_RARE void add_by_age(std::size_t chunk, const Piece& piece, Updater& updater,
                                       std::vector<double>& squares) {
    for_each_age(context_, progress_, piece, [&](std::int64_t begin, std::int64_t end, std::int64_t lag) {
      for (const std::int64_t until : {end, begin}) {
        const Piece stretch = piece.within(begin - begin % element_alignment, until);
        if (stretch.size == 0) continue;
        const UpdateTarget target{.chunk = chunk, .pieces = {&stretch, 1}, .stats = {stats_}, .lag = lag};
        updater.run(Phase::term_norms, {&target, 1});
        context_.streams.order(StreamRole::host, *stats_);
        const auto* stats = reinterpret_cast<const GradientStats*>(stats_->data);
        for (std::size_t term = 0; term < norm_count(chunk); ++term)
          squares[updater.first_norm[piece.param.index()] + term] += (until == end ? 1 : -1) * stats[term].squares;
      }
    });
  }

  Context& context_;
  Shards& shards_;
  const Progress& progress_;
  Buffer stats_;
};

}  // namespace zerocore::detail
