#pragma once

#include <cstdint>
#include <vector>

#include <zerocore/engine/flow/packed_gather.hpp>
#include <zerocore/engine/flow/staging.hpp>
#include <zerocore/engine/ranks/two_levels.hpp>
#include <zerocore/engine/state/shards.hpp>

namespace zerocore::detail {

/// An exchange after which this rank has all that makes up its share of a mean.
struct Collection {
  Exchange exchange;
  Buffer source;
  Buffer received;
  Terms terms;
  bool of_sums;  ///< The terms have the sum's type, not the weights'.
};

/// If a chunk is one large parameter, whose gradient may be reduced from memory that lacks the chunk's padding, the
/// size of that memory. Otherwise 0. It is the same on all ranks.
inline std::int64_t unpadded_bytes(const Context& context, const Chunk& chunk) {
  constexpr std::int64_t large = 1 << 20;
  if (chunk.params.size() != 1 || !chunk.reduces_at_commit() || chunk.shard_nodes > 1 || context.streams.accelerated())
    return 0;
  const std::int64_t size = context.layout.size(chunk.params.front());
  const bool fits = size >= large && size % element_alignment == 0 && chunk.size() - size < chunk.shard_size;
  return fits && !context.policies.transport->sums() ? size * bytes_of(chunk.type) : 0;
}

/// Chooses how ranks' gradients reach the owner of each share: as they are, summed inside each node first, or summed on
/// the way by the communicator. What crosses the outer link may be quantised; a rank's own term never is.
class Collector {
 public:
  Collector(Context& context, Shards& shards)
      : context_(context),
        staging_(context.allocator, context.transfers, context.streams.device_memory(), staging_sizes(shards),
                 "receiving gradients"),
        packed_staging_(context.allocator, context.transfers, context.streams.device_memory(),
                        shards.reserves().packed_received, "quantising gradients") {}

  /// `whole` is this rank's array, with no buffer unless it is among `giving`. `own_term` is where rows find its share.
  /// `counter` is for the random bits of quantising.
  Collection collect(const Shard& shard, const Partition& partition, const Place& whole, std::int64_t own_term,
                     bool of_sums, const RankSet& giving, std::uint32_t counter) {
    if (summed_on_the_way(shard, partition)) return reduce_scatter(shard, partition, whole, of_sums);
    const Reduction sizes = sizes_of(shard, partition);
    const Buffer received = (sizes.packing.bits > 0 ? packed_staging_ : staging_).take(sizes.staged());
    if (sizes.nodes > 1) return in_two_levels(shard, partition, whole, of_sums, giving, received, counter);
    Terms terms =
        terms_of(partition.members(), partition.own(), [&](int member) { return partition.includes(giving, member); });
    terms.own = whole.buffer ? whole.buffer->data + own_term : nullptr;
    terms.received = received->data;
    terms.stride = partition.share();
    if (sizes.packing.bits > 0) {
      std::byte* const to_send = received->data + (sizes.members - 1) * sizes.packed;
      std::vector<Row> rows;
      for (int member = 0; member < sizes.members && whole.buffer; ++member) {
        if (member == partition.own()) continue;
        for (const Piece& piece : shard.pieces_of(context_.layout, partition, member))
          rows.push_back({member * Packing::stride(partition.share()) + piece.in_shard, piece.size, piece.in_chunk});
      }
      pack(shard, {sizes.packing, to_send, nullptr, nullptr, true, counter}, whole, received, of_sums, rows);
      return {partition.packed(sizes.packing).scatter(to_send, received->data, 1, giving), whole.buffer, received,
              packed(terms, sizes.packing), of_sums};
    }
    const std::int64_t bytes = of_sums ? shard.sum_bytes() : shard.weight_bytes();
    Exchange exchange = partition.scatter(whole.buffer ? whole.data() : nullptr, received->data, bytes, giving);
    if (const std::int64_t unpadded = of_sums ? 0 : unpadded_bytes(context_, shard.chunk); unpadded > 0) {
      const int last = partition.members() - 1;
      const std::int64_t padding = partition.total() * bytes - unpadded;
      for (Message& out : exchange.sends) out.bytes -= out.peer == partition.rank_of(last) ? padding : 0;
      for (Message& in : exchange.receives) in.bytes -= partition.own() == last ? padding : 0;
    }
    return {std::move(exchange), whole.buffer, received, terms, of_sums};
  }

  void start(const PackedGather& gather, std::function<void()> then) {
    gather.start(context_, packed_staging_, std::move(then));
  }

 private:
  static Reduction sizes_of(const Shard& shard, const Partition& partition) {
    return &partition == &shard.among_shards ? Reduction::among_shards(shard) : Reduction::among_replicas(shard);
  }

  static Terms packed(Terms terms, Packing packing) {
    terms.packing = packing;
    terms.stride = Packing::stride(terms.stride);
    return terms;
  }

  void pack(const Shard& shard, PackJob job, const Place& values, const Buffer& slot, bool of_sums,
            std::span<const Row> rows) {
    if (rows.empty()) return;
    job.values = values.data();
    context_.streams.submit(StreamRole::network, {values.buffer.get(), slot.get()}, [&](Launch launch) {
      context_.code(shard.chunk).gradients->pack(launch, job, of_sums, rows);
    });
  }

  [[nodiscard]] bool summed_on_the_way(const Shard& shard, const Partition& partition) const {
    return context_.policies.transport->sums() && shard.chunk.held() && shard.chunk.trainable &&
           shard.format.sum_type == DataType::f32 && partition.has_collectives() &&
           sizes_of(shard, partition).packing.bits == 0;
  }

  [[nodiscard]] SlotSizes staging_sizes(Shards& shards) const {
    SlotSizes sizes = shards.reserves().received;
    for (const Shard& shard : shards) {
      for (const Partition* partition : {&shard.among_shards, &shard.among_replicas}) {
        if (summed_on_the_way(shard, *partition))
          sizes.fit(partition->members() * partition->share() * shard.sum_bytes());
      }
    }
    return sizes;
  }

  /// Takes the mean over this node, and leaves the exchange between the nodes.
  Collection in_two_levels(const Shard& shard, const Partition& partition, const Place& whole, bool of_sums,
                           const RankSet& giving, const Buffer& slot, std::uint32_t counter) {
    const TwoLevels levels(partition, giving);
    const Reduction sizes = sizes_of(shard, partition);
    const Place means{slot, sizes.inside_node()};
    std::byte* const received = means.data() + sizes.nodes * sizes.mean;
    std::byte* const own = whole.buffer ? whole.data() : nullptr;

    const Terms inside = levels.node_terms(own, slot->data);
    if (inside.count > 0) {
      const std::int64_t bytes = of_sums ? shard.sum_bytes() : shard.weight_bytes();
      const Transfers::Ticket ticket =
          context_.transfers.start({Activity::reduce, context_.unit_name(shard.chunk),
                                    levels.inside_node(own, slot->data, bytes), whole.buffer, slot});
      // All ranks must start their transfers in one order, so the next cannot be left until this one happens to end.
      if (!context_.streams.accelerated()) context_.transfers.finish(ticket);
      context_.streams.submit(StreamRole::network, {whole.buffer.get(), slot.get()}, [&](Launch launch) {
        context_.code(shard.chunk).gradients->sum(launch, means.data(), inside, of_sums, false, levels.rows(), nullptr);
      });
    }
    const Terms terms = levels.all_terms(means.data(), received, shard.sum_bytes());
    if (sizes.packing.bits == 0)
      return {levels.between_nodes(means.data(), received, shard.sum_bytes()), nullptr, slot, terms, true};

    std::byte* const to_send = received + (sizes.nodes - 1) * sizes.packed;
    std::vector<Row> rows;
    for (int other = 0; other + 1 < sizes.nodes && inside.count > 0; ++other) {
      for (const Piece& piece : shard.pieces_of(context_.layout, partition, levels.owner_of(other))) {
        rows.push_back({other * Packing::stride(partition.share()) + piece.in_shard, piece.size,
                        other * partition.share() + piece.in_shard});
      }
    }
    pack(shard, {sizes.packing, to_send, nullptr, nullptr, true, counter}, means, slot, true, rows);
    const Partition between = partition.packed(sizes.packing);
    return {TwoLevels(between, giving).between_nodes(to_send, received, 1), nullptr, slot, packed(terms, sizes.packing),
            true};
  }

  /// Each rank widens its gradients and divides them by the number of ranks first, so that the sum cannot overflow.
  Collection reduce_scatter(const Shard& shard, const Partition& partition, const Place& whole, bool of_sums) {
    const std::int64_t share_bytes = partition.share() * shard.sum_bytes();
    const Buffer wide = staging_.take(partition.members() * share_bytes);
    if (whole.buffer) {
      context_.streams.submit(StreamRole::network, {whole.buffer.get(), wide.get()}, [&](Launch launch) {
        const Terms own{.own = whole.data(), .own_position = 0, .count = 1, .divisor = partition.members()};
        const Row all{0, partition.total()};
        context_.code(shard.chunk).gradients->sum(launch, wide->data, own, of_sums, false, {&all, 1}, nullptr);
      });
    } else {
      context_.streams.zero({wide}, partition.members() * share_bytes, StreamRole::network);
    }
    std::byte* const share = wide->data + partition.own() * share_bytes;
    Exchange exchange;
    exchange.collective = partition.collective(Collective::Kind::reduce_scatter, wide->data, share, shard.sum_bytes());
    return {exchange, nullptr, wide, {.received = share, .count = 1}, true};
  }

  Context& context_;
  Staging staging_;
  Staging packed_staging_;
};

}  // namespace zerocore::detail
