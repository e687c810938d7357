#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include <zerocore/function_ref.hpp>
#include <zerocore/layout/parallelism.hpp>
#include <zerocore/layout/rank_group.hpp>
#include <zerocore/layout/shard_plan.hpp>

namespace zerocore::detail {

/// Under Options::defer_update. The all-gather of a deferred update makes ranks wait for each other before the step.
inline bool may_defer(const Manifest& manifest, const Chunk& chunk) { return manifest.max_stage(chunk.unit) == 3; }

/// Where a parameter lies. An empty one has a chunk too, though it takes no room.
struct Location {
  std::size_t chunk = 0;
  std::size_t in_list = 0;  ///< Its index in Chunk::params.
  std::size_t stripe = 0;
  std::int64_t offset = 0;
};

using Planner = FunctionRef<ShardPlan(const ShardContext&)>;

/// See Options.
struct Quantisation {
  int gradient_bits = 0;
  int weight_bits = 0;

  /// An error in a norm's gain or a bias shifts a whole layer, and they are few. An untrainable parameter may be a mask
  /// with infinities, which would spread over their blocks.
  [[nodiscard]] bool applies_to(const ParamSpec& spec) const {
    const auto sides = std::ranges::count_if(spec.shape, [](std::int64_t extent) { return extent > 1; });
    return gradient_bits + weight_bits > 0 && spec.trainable && !spec.keep_fp32 && sides > 1;
  }
};

/// The one immutable layout that weights, gradients, masters and moments share. It is the same on every rank, but for
/// the rank's position in each rank group.
class Layout {
 public:
  /// `rule_of_group` may be empty where there is only one rule.
  ZEROCORE_DETAIL_RARE Layout(const Manifest& manifest, DataType precision, int ranks, std::int64_t chunk_bytes,
                              const Planner& planner, std::span<const std::size_t> rule_of_group = {},
                              const RankCoordinates& coordinates = {}, Quantisation quantisation = {})
      : ranks_(ranks),
        quantisation_(ranks > 1 ? quantisation : Quantisation{}),
        ranks_per_node_(coordinates.ranks_per_node > 0 ? std::min(coordinates.ranks_per_node, ranks) : ranks),
        locations_(manifest.parameter_count()),
        sizes_(manifest.parameter_count()) {
    for (std::size_t p = 0; p < sizes_.size(); ++p) sizes_[p] = manifest.size(ParamId(p));
    const std::vector<int> summed_parts = count_summed_parts(manifest, ranks);
    for (std::size_t u = 0; u < manifest.unit_count(); ++u) {
      first_chunk_.push_back(chunks_.size());
      fill_chunks(manifest, UnitId(u), precision, chunk_bytes, rule_of_group, summed_parts);
    }
    first_chunk_.push_back(chunks_.size());
    Numbering numbers;
    const auto number = [&](const Chunk& chunk) {
      return number_of(numbers, holders_of(manifest, chunk.params.front()));
    };
    for (const Chunk& chunk : chunks_) {
      if (number(chunk) == rank_groups_.size())
        rank_groups_.push_back(
            make_rank_group(rank_groups_.size(), manifest, chunk.params.front(), ranks, coordinates));
    }
    for (Chunk& chunk : chunks_) {
      chunk.holders = &rank_groups_[number(chunk)];
      chunk.mean_factor = chunk.mean_factor * manifest.pipeline_stages().value_or(1) *
                          static_cast<double>(chunk.holders->ranks.size()) / ranks;
      cut(chunk, planner, manifest);
      if (chunk.held()) count_nodes(chunk);
      if (chunk.may_pack) choose_packing(chunk);
    }
  }

  Layout(Layout&&) = default;  // A copy's chunks would point to the original's rank groups.
  Layout& operator=(Layout&&) = default;

  [[nodiscard]] int ranks_per_node() const { return ranks_per_node_; }
  [[nodiscard]] std::span<const Chunk> chunks() const { return chunks_; }
  [[nodiscard]] std::span<const RankGroup> rank_groups() const { return rank_groups_; }
  [[nodiscard]] const Chunk& chunk(std::size_t index) const { return chunks_[index]; }
  [[nodiscard]] const Location& locate(ParamId param) const { return locations_[param.index()]; }
  [[nodiscard]] const Chunk& chunk_of(ParamId param) const { return chunks_[locate(param).chunk]; }
  [[nodiscard]] std::int64_t size(ParamId param) const { return sizes_[param.index()]; }

  /// A unit's chunks are consecutive.
  [[nodiscard]] std::size_t first_chunk(UnitId unit) const { return first_chunk_[unit.index()]; }
  [[nodiscard]] std::span<const Chunk> chunks(UnitId unit) const {
    return chunks().subspan(first_chunk(unit), first_chunk_[unit.index() + 1] - first_chunk(unit));
  }

  /// Its size is 0 where the shard holds none of the parameter.
  [[nodiscard]] Piece piece(ParamId param, int shard) const {
    const Location& location = locate(param);
    const Stripe& stripe = chunks_[location.chunk].stripes[location.stripe];
    const std::int64_t slice = stripe.in_chunk + shard * stripe.slice;
    const std::int64_t begin = std::max(location.offset, slice);
    const std::int64_t end = std::min(location.offset + size(param), slice + stripe.slice);
    if (begin >= end) return {param};
    return {param, begin - location.offset, begin, stripe.in_shard + begin - slice, end - begin};
  }

  [[nodiscard]] Piece own_piece(ParamId param) const {
    return chunk_of(param).held() ? piece(param, chunk_of(param).own_shard()) : Piece{param};
  }

  [[nodiscard]] ZEROCORE_DETAIL_RARE std::vector<Piece> pieces(const Chunk& chunk, int shard) const {
    std::vector<Piece> result;
    for (const ParamId param : chunk.params) {
      if (const Piece part = piece(param, shard); part.size > 0) result.push_back(part);
    }
    return result;
  }

 private:
  /// A parameter is never split, so one that exceeds `chunk_bytes` gets a larger chunk to itself.
  ZEROCORE_DETAIL_RARE void fill_chunks(const Manifest& manifest, UnitId unit, DataType precision,
                                        std::int64_t chunk_bytes, std::span<const std::size_t> rule_of_group,
                                        std::span<const int> summed_parts) {
    Numbering kinds;
    std::vector<std::size_t> open;     // For each kind, its last chunk,
    std::vector<std::int64_t> filled;  // and the bytes in that.
    for (const ParamId param : manifest.parameters(unit)) {
      const ParamSpec& spec = manifest.spec(param);
      const DataType type = spec.keep_fp32 ? DataType::f32 : precision;
      const std::int64_t bytes = round_up(size(param), element_alignment) * bytes_of(type);
      const std::size_t rule = spec.trainable && !rule_of_group.empty() ? rule_of_group[to_size(spec.group)] : 0;
      const bool may_pack = quantisation_.applies_to(spec);
      const std::size_t kind = number_of(kinds, type, spec.trainable, rule, holders_of(manifest, param),
                                         summed_parts[param.index()], may_pack);
      if (kind == open.size() || (bytes > 0 && filled[kind] > 0 && filled[kind] + bytes > chunk_bytes)) {
        open.resize(kinds.size());
        filled.resize(kinds.size());
        open[kind] = chunks_.size();
        filled[kind] = 0;
        Chunk& chunk = chunks_.emplace_back();
        chunk.unit = unit;
        chunk.type = type;
        chunk.trainable = spec.trainable;
        chunk.rule = rule;
        chunk.may_pack = may_pack;
        chunk.mean_factor = summed_parts[param.index()];
      }
      filled[kind] += bytes;
      locations_[param.index()] = {open[kind], chunks_[open[kind]].params.size()};
      chunks_[open[kind]].params.push_back(param);
    }
  }

  ZEROCORE_DETAIL_RARE void cut(Chunk& chunk, const Planner& planner, const Manifest& manifest) {
    std::int64_t elements = 0;
    for (const ParamId param : chunk.params) elements += size(param);
    const int members = chunk.holders->members();
    ShardPlan plan = planner({members, chunk.unit, elements, chunk.trainable, &manifest, chunk.params});
    if (members < ranks_ && plan.shards > 0) plan.shards = std::gcd(plan.shards, members);
    check(plan, manifest.name(chunk.unit), members);
    chunk.stage = std::min(plan.stage, manifest.max_stage(chunk.unit));
    chunk.shards = chunk.stage == 0 ? 1 : plan.shards == 0 ? members : plan.shards;
    chunk.replicas = members / chunk.shards;
    if (chunk.stage < 3) plan.parameters_per_cut = 0;

    const std::size_t run = plan.parameters_per_cut == 0 ? chunk.params.size() : to_size(plan.parameters_per_cut);
    for (std::size_t first = 0; first < chunk.params.size(); first += run) {
      std::int64_t length = 0;
      for (std::size_t i = first; i < std::min(first + run, chunk.params.size()); ++i) {
        Location& location = locations_[chunk.params[i].index()];
        location.stripe = chunk.stripes.size();
        location.offset = chunk.size() + length;
        length += round_up(size(chunk.params[i]), element_alignment);
      }
      chunk.stripes.push_back(
          {chunk.size(), chunk.shard_size, round_up(divide_up(length, chunk.shards), element_alignment)});
      chunk.shard_size += chunk.stripes.back().slice;
    }
  }

  ZEROCORE_DETAIL_RARE void count_nodes(Chunk& chunk) const {
    const int part = chunk.holders->own_part();
    const auto with_shard = [&](int shard) { return chunk.rank_of(part, chunk.own_replica(), shard); };
    const auto with_replica = [&](int replica) { return chunk.rank_of(part, replica, chunk.own_shard()); };
    chunk.shard_nodes = nodes_to_reduce_over(chunk.shards, with_shard, ranks_per_node_);
    chunk.replica_nodes = nodes_to_reduce_over(chunk.replicas, with_replica, ranks_per_node_);
  }

  /// If one copy of a chunk spans nodes, all are quantised, so that they stay identical.
  ZEROCORE_DETAIL_RARE void choose_packing(Chunk& chunk) const {
    const int node = ranks_per_node_ < ranks_ ? ranks_per_node_ : 1;
    for (int part = 0; part < chunk.holders->parts; ++part) {
      for (int member = 0; member < chunk.holders->members(); ++member) {
        const int replica = member / chunk.shards, shard = member % chunk.shards;
        const int own = chunk.rank_of(part, replica, shard) / node;
        if (own != chunk.rank_of(part, 0, shard) / node) chunk.replica_packing = {quantisation_.gradient_bits};
        if (own == chunk.rank_of(part, replica, 0) / node) continue;
        chunk.shard_packing = {quantisation_.gradient_bits};
        chunk.weight_packing = {chunk.weights_resident() || quantisation_.weight_bits == 0 ? quantisation_.weight_bits
                                                                                           : 8};
      }
    }
  }

  ZEROCORE_DETAIL_RARE static void check(const ShardPlan& plan, const std::string& unit, int ranks) {
    const auto refuse = [&](const auto&... cause) {
      fail<UsageError>("the shard strategy's plan for unit ", in_quotes(unit), " has ", cause...);
    };
    if (plan.stage < 0 || plan.stage > 3) refuse("stage ", plan.stage, ", but stages are 0 to 3");
    if (plan.shards < 0 || (plan.shards > 0 && ranks % plan.shards != 0)) {
      refuse("groups of ", plan.shards, " ranks, which does not divide the ", ranks, " ranks");
    }
    if (plan.parameters_per_cut < 0 || (plan.parameters_per_cut > 0 && plan.stage != 3)) {
      refuse("parameters_per_cut = ", plan.parameters_per_cut, ", which must be 0, or positive at stage 3");
    }
  }

  int ranks_;
  Quantisation quantisation_;
  int ranks_per_node_;
  std::vector<RankGroup> rank_groups_;
  std::vector<Chunk> chunks_;
  std::vector<std::size_t> first_chunk_;
  std::vector<Location> locations_;
  std::vector<std::int64_t> sizes_;
};

}  // namespace zerocore::detail
