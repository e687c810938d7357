// Which rank transforms each matrix of a MatrixRule, and when. Every rank computes the same schedule.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <numeric>
#include <queue>
#include <span>
#include <utility>
#include <vector>

#include <zerocore/layout/bundle.hpp>
#include <zerocore/layout/footprint.hpp>

namespace zerocore::detail {

/// Consecutive matrices of one parameter. It starts at a multiple of `element_alignment`, so a kernel can work on it
/// alone.
struct Segment {
  Piece own;                ///< What this rank holds of it, which may be nothing.
  std::int64_t staged = 0;  ///< Where that lies among the wave's pieces.
};

/// Matrices that are exchanged together, and that the ranks transform at the same time.
struct Wave {
  std::vector<Segment> segments;
  std::vector<Bundle> bundles;
  std::vector<std::size_t> completed;  ///< The chunks that have nothing in a later wave.
};

/// One rank group's matrices are cut into waves, so that the buffers do not grow with the model and one wave's exchange
/// can overlap another's products.
class MatrixSchedule {
 public:
  ZEROCORE_DETAIL_RARE MatrixSchedule(const MatrixSettings& settings, const RankGroup& holders,
                                      std::int64_t earlier_row_moments = 0)
      : manifest_(settings.manifest),
        layout_(settings.layout),
        formats_(settings.formats),
        holders_(holders),
        rank_(std::max(holders.position, 0)),
        ranks_(static_cast<int>(holders.ranks.size())),
        type_(settings.in_bf16 ? DataType::bf16 : DataType::f32) {
    const std::int64_t usual = settings.chunk_bytes / bytes_of(type_);
    const double busiest = cut_waves(usual);
    // A few waves are in memory together anyway. As one they may divide more evenly. They then lose their overlap,
    // which matters little beside products in fp32.
    const bool may_join = !settings.in_bf16 && waves_.size() > 1 && waves_.size() <= 4;
    if (may_join && cut_waves(std::numeric_limits<std::int64_t>::max()) > 0.9 * busiest) cut_waves(usual);
    needs_.row_moments = earlier_row_moments;
    for (Wave& wave : waves_) count(wave);
    needs_.slots = static_cast<std::int64_t>(std::min(waves_.size(), 2 * lag() + 1));
  }

  [[nodiscard]] std::span<const Wave> waves() const { return waves_; }
  [[nodiscard]] const RankGroup& holders() const { return holders_; }
  [[nodiscard]] DataType type() const { return type_; }
  /// How many waves later a wave takes its next phase. One rank has no exchange to overlap.
  [[nodiscard]] std::size_t lag() const { return ranks_ > 1 ? 1 : 0; }
  [[nodiscard]] const MatrixNeeds& needs() const { return needs_; }

  /// Whether the rank at this position sends its pieces of a bundle. Those do that hold the owner's copy of the chunk,
  /// or the same copy of another part.
  [[nodiscard]] bool supplies(const Bundle& bundle, int position) const {
    const int shards = layout_.chunk_of(bundle.param).shards, members = holders_.members();
    return bundle.owner % members / shards == position % members / shards;
  }

  /// What the rank at this position holds of a bundle.
  [[nodiscard]] Piece piece_of(const Bundle& bundle, int position) const {
    const int members = holders_.members();
    return bundle.overlap(interleaving(manifest_, bundle.param), position / members,
                          layout_.piece(bundle.param, position % members % layout_.chunk_of(bundle.param).shards));
  }

 private:
  /// Makes waves that give each rank at least this many elements. Returns the cost of the busiest rank's matrices.
  double cut_waves(std::int64_t least_per_rank) {
    least_per_rank_ = least_per_rank;
    waves_.clear();
    for (std::size_t index = 0; index < layout_.chunks().size(); ++index) {
      const Chunk& chunk = layout_.chunk(index);
      if (chunk.holders != &holders_ || !chunk.trainable || !formats_.rule_of(chunk).on_matrices) continue;
      for (const ParamId param : chunk.params) add(param, manifest_.spec(param));
      if (!waves_.empty()) waves_.back().completed.push_back(index);
    }
    std::vector<double> loads(waves_.empty() ? 1 : to_size(ranks_));
    for (Wave& wave : waves_) choose_owners(wave, loads);
    return std::ranges::max(loads);
  }

  void add(ParamId param, const ParamSpec& spec) {
    const Interleaving& cut = interleaving(manifest_, param);
    const Piece held = layout_.piece(param, layout_.chunk_of(param).own_shard());
    const bool has_row_moment = !formats_.rule_of(layout_.chunk_of(param)).row_moment.empty();
    std::int64_t at = 0, segment_start = 0, rows = 0;
    const auto add_bundle = [&](std::vector<MatrixShape> shapes) {
      bool aligned = true;
      for (int part = 0; part < cut.parts; ++part) aligned = aligned && cut.before(part, at) % element_alignment == 0;
      if (aligned) {
        segment_start = at;
        begin_segment();
      }
      Wave& wave = waves_.back();
      Bundle bundle{param, at, at, std::move(shapes), spec.group, wave.segments.size() - 1};
      bundle.first_row = rows;
      for (const MatrixShape& shape : bundle.shapes) {
        bundle.end = at += shape.rows * shape.columns * shape.count;
        if (has_row_moment) bundle.moment_rows += shape.rows * shape.count;
      }
      rows += bundle.moment_rows;
      const int part = holders_.own_part();
      wave.segments.back().own = held.within(cut.before(part, segment_start), cut.before(part, at));
      elements_ += bundle.size();
      largest_ = std::max(largest_, bundle.size());
      wave.bundles.push_back(std::move(bundle));
    };
    if (spec.along_columns && !spec.matrices.empty()) return add_bundle(spec.matrices);
    for (const MatrixShape& shape : matrices_of(spec)) {
      for (std::int64_t i = 0; i < shape.count; ++i) add_bundle({{shape.rows, shape.columns}});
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

  /// From the costliest down, each bundle joins the cheapest lot. The costliest lot then goes to the rank that has had
  /// the least so far. That evens out both each wave and the step.
  void choose_owners(Wave& wave, std::vector<double>& loads) const {
    std::ranges::stable_sort(wave.bundles, std::greater(), &Bundle::order);
    using Lot = std::pair<double, int>;
    std::priority_queue<Lot, std::vector<Lot>, std::greater<>> lots;
    for (int lot = 0; lot < ranks_; ++lot) lots.emplace(0, lot);
    for (Bundle& bundle : wave.bundles) {
      const auto [cost, lot] = lots.top();
      lots.pop();
      lots.emplace(cost + bundle.cost(), bundle.owner = lot);
    }

    std::vector<int> idlest_first(loads.size()), rank_of(loads.size());
    std::iota(idlest_first.begin(), idlest_first.end(), 0);
    std::ranges::stable_sort(idlest_first, {}, [&](int rank) { return loads[to_size(rank)]; });
    for (; !lots.empty(); lots.pop(), idlest_first.pop_back()) {
      rank_of[to_size(lots.top().second)] = idlest_first.back();
      loads[to_size(idlest_first.back())] += lots.top().first;
    }
    for (Bundle& bundle : wave.bundles) bundle.owner = rank_of[to_size(bundle.owner)];
  }

  void count(Wave& wave) {
    const std::int64_t bytes = bytes_of(type_);
    std::int64_t staged = 0, room = 0;
    for (Segment& segment : wave.segments) {
      segment.staged = staged;
      staged += round_up(segment.own.size, element_alignment);
    }
    std::vector<const Bundle*> owned;
    for (Bundle& bundle : wave.bundles) {
      const std::int64_t held = piece_of(bundle, rank_).size;
      if (bundle.owner != rank_) {
        needs_.sent += supplies(bundle, rank_) ? held * bytes : 0;
        continue;
      }
      bundle.in_owned = owned.size();
      owned.push_back(&bundle);
      room += bundle.room();
      needs_.sent += (bundle.size() * layout_.chunk_of(bundle.param).replicas - held) * bytes;
      if (bundle.needs_rearranging(interleaving(manifest_, bundle.param)))
        needs_.scratch = std::max(needs_.scratch, bundle.size() * bytes);
      bundle.in_moments = needs_.row_moments / std::int64_t{sizeof(float)};
      needs_.row_moments += bundle.moment_rows * std::int64_t{sizeof(float)};
    }
    for (const BatchOfBundles& batch : batches_of(owned)) {
      const auto& [rows, columns, matrices] = batch.shape;
      const int scratch_count = formats_.rule_of(layout_.chunk_of(batch.param)).scratch_count;
      needs_.scratch =
          std::max(needs_.scratch, scratch_count * matrices * round_up(rows * columns, element_alignment) * bytes);
      needs_.stats = std::max(needs_.stats,
                              matrices * (batch.in_moments < 0 ? 1 : rows + 2) * std::int64_t{sizeof(GradientStats)});
    }
    needs_.pieces = std::max(needs_.pieces, staged * bytes);
    needs_.matrices = std::max(needs_.matrices, room * bytes);
  }

  const Manifest& manifest_;
  const Layout& layout_;
  const Formats& formats_;
  const RankGroup& holders_;
  int rank_;  ///< Its position in the rank group.
  int ranks_;
  DataType type_;
  std::int64_t least_per_rank_ = 0;
  std::vector<Wave> waves_;
  std::int64_t elements_ = 0;  ///< Of the last wave,
  std::int64_t largest_ = 0;   ///< and of its largest bundle.
  MatrixNeeds needs_;
};

/// The schedules of the rank groups that this rank is in. They run in turn, and share their buffers.
struct MatrixSchedules {
  std::vector<MatrixSchedule> each;
  MatrixNeeds needs;

  ZEROCORE_DETAIL_RARE explicit MatrixSchedules(const MatrixSettings& settings) {
    for (const RankGroup& holders : settings.layout.rank_groups()) {
      if (!holders.includes_this_rank()) continue;
      const MatrixNeeds& more = each.emplace_back(settings, holders, needs.row_moments).needs();
      needs = {std::max(needs.pieces, more.pieces),
               std::max(needs.matrices, more.matrices),
               std::max(needs.scratch, more.scratch),
               std::max(needs.stats, more.stats),
               std::max(needs.slots, more.slots),
               needs.sent + more.sent,
               more.row_moments};
    }
  }
};

}  // namespace zerocore::detail
