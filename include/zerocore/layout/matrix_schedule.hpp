// Which rank transforms each matrix of a MatrixRule, and when. Every rank computes the same schedule.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <numeric>
#include <queue>
#include <span>
#include <tuple>
#include <utility>
#include <vector>

#include <zerocore/layout/footprint.hpp>

namespace zerocore::detail {

/// Consecutive matrices of one parameter. It starts at a multiple of `element_alignment`, so a kernel can work on it
/// alone.
struct Segment {
  Piece own;                ///< What this rank holds of it, which may be nothing.
  std::int64_t staged = 0;  ///< Where that lies among the wave's pieces.
};

struct ScheduledMatrix {
  ParamId param;
  std::int64_t in_param = 0;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  int group = 0;
  std::size_t segment = 0;  ///< An index into its wave's.
  int owner = 0;            ///< The rank group's member that transforms it.

  [[nodiscard]] std::int64_t size() const { return rows * columns; }
  [[nodiscard]] Piece overlap(const Piece& piece) const { return piece.within(in_param, in_param + size()); }
  /// Matrices for which this is equal are transformed as one batch.
  [[nodiscard]] auto kind() const { return std::tuple(group, rows, columns); }

  /// In proportion to the multiplications of a Newton-Schulz iteration.
  [[nodiscard]] double cost() const {
    const auto shorter = static_cast<double>(std::min(rows, columns));
    return shorter * (2 * static_cast<double>(size()) + shorter * shorter);
  }
};

/// Matrices that are exchanged together, and that the ranks transform at the same time.
struct Wave {
  std::vector<Segment> segments;
  std::vector<ScheduledMatrix> matrices;  ///< Those of one kind are consecutive.
  std::vector<std::size_t> completed;     ///< The chunks that have nothing in a later wave.
};

/// One rank group's matrices are cut into waves, so that the buffers do not grow with the model and one wave's exchange
/// can overlap another's products.
class MatrixSchedule {
 public:
  ZEROCORE_DETAIL_RARE MatrixSchedule(const MatrixSettings& settings, const RankGroup& holders)
      : layout_(settings.layout),
        formats_(settings.formats),
        holders_(holders),
        rank_(holders.own_member()),
        ranks_(holders.members()),
        type_(settings.in_bf16 ? DataType::bf16 : DataType::f32),
        least_per_rank_(settings.chunk_bytes / bytes_of(type_)) {
    for (std::size_t index = 0; index < layout_.chunks().size(); ++index) {
      const Chunk& chunk = layout_.chunk(index);
      if (chunk.holders != &holders || !chunk.trainable || !formats_.rule_of(chunk).on_matrices) continue;
      for (const ParamId param : chunk.params) add(param, settings.manifest.spec(param));
      if (!waves_.empty()) waves_.back().completed.push_back(index);
    }
    std::vector<double> loads(waves_.empty() ? 0 : to_size(ranks_));
    for (Wave& wave : waves_) {
      choose_owners(wave, loads);
      count(wave);
    }
    needs_.slots = static_cast<std::int64_t>(std::min(waves_.size(), 2 * lag() + 1));
  }

  [[nodiscard]] std::span<const Wave> waves() const { return waves_; }
  [[nodiscard]] const RankGroup& holders() const { return holders_; }
  [[nodiscard]] DataType type() const { return type_; }
  /// How many waves later a wave takes its next phase. One rank has no exchange to overlap.
  [[nodiscard]] std::size_t lag() const { return ranks_ > 1 ? 1 : 0; }
  [[nodiscard]] const MatrixNeeds& needs() const { return needs_; }

  /// Whether this rank is among those whose pieces make up a matrix: the ranks that hold the owner's copy of the
  /// chunk.
  [[nodiscard]] bool supplies(const ScheduledMatrix& matrix) const {
    const int shards = layout_.chunk_of(matrix.param).shards;
    return matrix.owner / shards == rank_ / shards;
  }

 private:
  static std::vector<MatrixShape> matrices_of(const ParamSpec& spec) {
    if (spec.part.parts > 1) {
      fail<UsageError>("parameter ", in_quotes(spec.name), " is tensor-parallel, but the rule of its group, ",
                       spec.group, ", works on whole matrices. Put it in a group with another rule");
    }
    if (!spec.matrices.empty()) return spec.matrices;
    if (spec.shape.size() == 2) return {{spec.shape[0], spec.shape[1]}};
    fail<UsageError>("parameter ", in_quotes(spec.name), " has ", spec.shape.size(),
                     spec.shape.size() == 1 ? " dimension" : " dimensions", ", but the rule of its group, ", spec.group,
                     ", works on matrices. Put it in a group with another rule",
                     spec.shape.size() > 2 ? ", or declare the matrices that it holds with `matrices`" : "");
  }

  void add(ParamId param, const ParamSpec& spec) {
    const Piece held = layout_.piece(param, rank_ % layout_.chunk_of(param).shards);
    std::int64_t at = 0, segment_start = 0;
    for (const MatrixShape& shape : matrices_of(spec)) {
      for (std::int64_t i = 0; i < shape.count && shape.rows * shape.columns > 0; ++i) {
        if (at % element_alignment == 0) {
          segment_start = at;
          begin_segment();
        }
        Wave& wave = waves_.back();
        wave.matrices.push_back({param, at, shape.rows, shape.columns, spec.group, wave.segments.size() - 1});
        at += wave.matrices.back().size();
        wave.segments.back().own = held.within(segment_start, at);
        elements_ += wave.matrices.back().size();
        largest_ = std::max(largest_, wave.matrices.back().size());
      }
    }
  }

  /// A wave is full once every rank can have as much of it as any other.
  void begin_segment() {
    if (waves_.empty() || elements_ / ranks_ >= std::max(least_per_rank_, largest_)) {
      waves_.emplace_back();
      elements_ = largest_ = 0;
    }
    waves_.back().segments.emplace_back();
  }

  /// From the costliest down, each matrix joins the cheapest lot. The costliest lot then goes to the rank that has had
  /// the least so far. That evens out both each wave and the step.
  void choose_owners(Wave& wave, std::vector<double>& loads) const {
    std::ranges::stable_sort(wave.matrices, std::greater(),
                             [](const ScheduledMatrix& matrix) { return std::pair(matrix.cost(), matrix.kind()); });
    using Lot = std::pair<double, int>;
    std::priority_queue<Lot, std::vector<Lot>, std::greater<>> lots;
    for (int lot = 0; lot < ranks_; ++lot) lots.emplace(0, lot);
    for (ScheduledMatrix& matrix : wave.matrices) {
      const auto [cost, lot] = lots.top();
      lots.pop();
      lots.emplace(cost + matrix.cost(), matrix.owner = lot);
    }

    std::vector<int> idlest_first(loads.size()), rank_of(loads.size());
    std::iota(idlest_first.begin(), idlest_first.end(), 0);
    std::ranges::stable_sort(idlest_first, {}, [&](int rank) { return loads[to_size(rank)]; });
    for (; !lots.empty(); lots.pop(), idlest_first.pop_back()) {
      rank_of[to_size(lots.top().second)] = idlest_first.back();
      loads[to_size(idlest_first.back())] += lots.top().first;
    }
    for (ScheduledMatrix& matrix : wave.matrices) matrix.owner = rank_of[to_size(matrix.owner)];
  }

  void count(Wave& wave) {
    const std::int64_t bytes = bytes_of(type_);
    std::int64_t staged = 0, owned = 0, batch = 0;
    for (Segment& segment : wave.segments) {
      segment.staged = staged;
      staged += round_up(segment.own.size, element_alignment);
    }
    const ScheduledMatrix* last = nullptr;
    for (const ScheduledMatrix& matrix : wave.matrices) {
      const Chunk& chunk = layout_.chunk_of(matrix.param);
      const std::int64_t held = matrix.overlap(wave.segments[matrix.segment].own).size;
      if (matrix.owner != rank_) {
        needs_.sent += supplies(matrix) ? held * bytes : 0;
        continue;
      }
      needs_.sent += (matrix.size() * chunk.replicas - held) * bytes;
      batch = last != nullptr && last->kind() == matrix.kind() ? batch + 1 : 1;
      last = &matrix;
      const std::int64_t stride = round_up(matrix.size(), element_alignment) * bytes;
      owned += stride;
      needs_.scratch = std::max(needs_.scratch, formats_.rule_of(chunk).scratch_count * batch * stride);
      needs_.stats = std::max(needs_.stats, batch * std::int64_t{sizeof(GradientStats)});
    }
    needs_.pieces = std::max(needs_.pieces, staged * bytes);
    needs_.matrices = std::max(needs_.matrices, owned);
  }

  const Layout& layout_;
  const Formats& formats_;
  const RankGroup& holders_;
  int rank_;
  int ranks_;
  DataType type_;
  std::int64_t least_per_rank_;  ///< In elements.
  std::vector<Wave> waves_;
  std::int64_t elements_ = 0;  ///< Of the last wave,
  std::int64_t largest_ = 0;   ///< and of its largest matrix.
  MatrixNeeds needs_;
};

/// The schedules of the rank groups that this rank is in. They run in turn, and share their buffers.
struct MatrixSchedules {
  std::vector<MatrixSchedule> each;
  MatrixNeeds needs;

  ZEROCORE_DETAIL_RARE explicit MatrixSchedules(const MatrixSettings& settings) {
    for (const RankGroup& holders : settings.layout.rank_groups()) {
      if (!holders.includes_this_rank()) continue;
      const MatrixNeeds& more = each.emplace_back(settings, holders).needs();
      needs = {std::max(needs.pieces, more.pieces),   std::max(needs.matrices, more.matrices),
               std::max(needs.scratch, more.scratch), std::max(needs.stats, more.stats),
               std::max(needs.slots, more.slots),     needs.sent + more.sent};
    }
  }
};

}  // namespace zerocore::detail
