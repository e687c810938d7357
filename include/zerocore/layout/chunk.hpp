#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include <zerocore/layout/packing.hpp>
#include <zerocore/model/ids.hpp>
#include <zerocore/numeric/half.hpp>
#include <zerocore/numeric/kernel.hpp>

namespace zerocore::detail {

/// The ranks that hold a chunk, from the view of one rank. Those that hold the same tensor-parallel part are that
/// part's *members*: they are data-parallel, and the chunk is sharded among them.
struct RankGroup {
  std::size_t number = 0;
  int parts = 1;
  std::vector<int> ranks{};  ///< By part, and then in order.
  int position = -1;         ///< Of this rank among them, if it is there.

  [[nodiscard]] bool includes_this_rank() const { return position >= 0; }
  [[nodiscard]] int members() const { return static_cast<int>(ranks.size()) / parts; }
  /// These two are 0 for a rank that is not in the rank group.
  [[nodiscard]] int own_part() const { return std::max(position, 0) / members(); }
  [[nodiscard]] int own_member() const { return std::max(position, 0) % members(); }
  [[nodiscard]] int rank_of(int part, int member) const { return ranks[to_size(part * members() + member)]; }
};

/// A stretch of a chunk that is cut into equal slices, one for each shard. A shard is its slices, end to end.
struct Stripe {
  std::int64_t in_chunk = 0;
  std::int64_t in_shard = 0;
  std::int64_t slice = 0;
};

/// Parameters of one unit, one type, one update rule and one rank group, laid end to end. Sizes and offsets are in
/// elements.
struct Chunk {
  UnitId unit;
  DataType type = DataType::f32;
  bool trainable = true;
  std::size_t rule = 0;  ///< Its position in a PerGroup.
  std::vector<ParamId> params;
  int stage = 0;
  int shards = 1;
  int replicas = 1;  ///< How many ranks hold each shard.
  /// The nodes of a reduction in two levels, among this rank's fellow shards and among its replicas. 1 for one level.
  int shard_nodes = 1;
  int replica_nodes = 1;
  bool may_pack = false;  ///< It holds only parameters that the options let travel quantised.
  /// How its weights travel, and its gradients among its shards and among its replicas.
  Packing weight_packing;
  Packing shard_packing;
  Packing replica_packing;
  std::vector<Stripe> stripes;
  std::int64_t shard_size = 0;
  /// Turns the mean over its members into the gradient. It is not 1 for an expert, or for a sum over parts.
  double mean_factor = 1;
  const RankGroup* holders = nullptr;  ///< Each of its parts has `shards * replicas` members.

  /// Whether this rank has a shard of it.
  [[nodiscard]] bool held() const { return holders->includes_this_rank(); }
  [[nodiscard]] int own_shard() const { return holders->own_member() % shards; }
  [[nodiscard]] int own_replica() const { return holders->own_member() / shards; }
  [[nodiscard]] int rank_of(int part, int replica, int shard) const {
    return holders->rank_of(part, replica * shards + shard);
  }
  /// No other rank has the same elements.
  [[nodiscard]] bool alone() const { return shards * replicas == 1; }
  [[nodiscard]] bool reduces_at_step() const { return trainable && ((stage < 2 && shards > 1) || replicas > 1); }
  [[nodiscard]] std::int64_t size() const { return shard_size * shards; }
  [[nodiscard]] bool weights_resident() const { return stage < 3; }
  /// Its resident weights are *working weights*: they follow the masters by quantised differences, and so are state.
  [[nodiscard]] bool has_working_weights() const { return weights_resident() && weight_packing.bits > 0; }
  [[nodiscard]] bool reduces_at_commit() const { return trainable && stage >= 2 && shards > 1; }
  [[nodiscard]] std::int64_t sum_size() const { return !trainable ? 0 : stage >= 2 ? shard_size : size(); }
  /// The replicas of a shard each reduce and measure this much of it; the last ones may get less.
  [[nodiscard]] std::int64_t replica_slice() const {
    return round_up(divide_up(shard_size, replicas), element_alignment);
  }
};

/// The elements of one parameter that lie in one shard. It is never empty, and starts at a multiple of
/// `element_alignment`.
struct Piece {
  ParamId param;
  std::int64_t in_param = 0;
  std::int64_t in_chunk = 0;
  std::int64_t in_shard = 0;
  std::int64_t size = 0;

  /// Where an element of the parameter lies in the shard.
  [[nodiscard]] std::int64_t to_shard(std::int64_t element) const { return in_shard + element - in_param; }

  /// The stretch of it that lies in [begin, end) of its parameter, which may be empty or start anywhere.
  [[nodiscard]] Piece within(std::int64_t begin, std::int64_t end) const {
    const std::int64_t skipped = std::max<std::int64_t>(begin - in_param, 0);
    const std::int64_t kept = std::min(size, end - in_param) - skipped;
    return kept > 0 ? Piece{param, in_param + skipped, in_chunk + skipped, in_shard + skipped, kept} : Piece{param};
  }
};

}  // namespace zerocore::detail
