#pragma once

#include <cstdint>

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
/// the way by the communicator.
class Collector {
 public:
  Collector(Context& context, Shards& shards)
      : context_(context),
        staging_(context.allocator, context.transfers, context.streams.device_memory(), staging_sizes(shards),
                 "receiving gradients") {}

  /// `whole` is this rank's array, with no buffer unless it is among `giving`. `own_term` is where rows find its share.
  Collection collect(const Shard& shard, const Partition& partition, const Place& whole, std::int64_t own_term,
                     bool of_sums, const RankSet& giving) {
    if (summed_on_the_way(shard, partition)) return reduce_scatter(shard, partition, whole, of_sums);
    if (partition.nodes() > 1) return in_two_levels(shard, partition, whole, of_sums, giving);
    const std::int64_t bytes = of_sums ? shard.sum_bytes() : shard.weight_bytes();
    const Buffer received = staging_.take((partition.members() - 1) * partition.share() * bytes);
    Terms terms{.own = whole.buffer ? whole.buffer->data + own_term : nullptr,
                .received = received->data,
                .stride = partition.share(),
                .divisor = partition.members()};
    for (int member = 0; member < partition.members(); ++member) {
      if (!partition.includes(giving, member)) continue;
      if (member == partition.own()) terms.own_position = terms.count;
      ++terms.count;
    }
    Exchange exchange = partition.scatter(whole.buffer ? whole.data() : nullptr, received->data, bytes, giving);
    if (const std::int64_t unpadded = of_sums ? 0 : unpadded_bytes(context_, shard.chunk); unpadded > 0) {
      const int last = partition.members() - 1;
      const std::int64_t padding = partition.total() * bytes - unpadded;
      for (Message& out : exchange.sends) out.bytes -= out.peer == partition.rank_of(last) ? padding : 0;
      for (Message& in : exchange.receives) in.bytes -= partition.own() == last ? padding : 0;
    }
    return {std::move(exchange), whole.buffer, received, terms, of_sums};
  }

 private:
  [[nodiscard]] bool summed_on_the_way(const Shard& shard, const Partition& partition) const {
    return context_.policies.transport->sums() && shard.chunk.held() && shard.chunk.trainable &&
           shard.format.sum_type == DataType::f32 && partition.has_collectives();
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
                           const RankSet& giving) {
    const TwoLevels levels(partition, giving);
    const std::int64_t bytes = of_sums ? shard.sum_bytes() : shard.weight_bytes();
    const std::int64_t share_bytes = partition.share() * shard.sum_bytes();
    const std::int64_t inside_bytes = levels.most_received_inside_node() * bytes;
    const Buffer slot = staging_.take(inside_bytes + (2 * partition.nodes() - 1) * share_bytes);
    std::byte* const to_send = slot->data + inside_bytes;
    std::byte* const means = to_send + (partition.nodes() - 1) * share_bytes;
    std::byte* const own = whole.buffer ? whole.data() : nullptr;

    if (const Terms terms = levels.node_terms(own, slot->data); terms.count > 0) {
      const Transfers::Ticket ticket =
          context_.transfers.start({Activity::reduce, context_.unit_name(shard.chunk),
                                    levels.inside_node(own, slot->data, bytes), whole.buffer, slot});
      // All ranks must start their transfers in one order, so the next cannot be left until this one happens to end.
      if (!context_.streams.accelerated()) context_.transfers.finish(ticket);
      // The rows of the own slot start as far from `to_send` as `means` does.
      std::byte* const into_means = to_send + levels.giving_nodes(levels.own_node()) * share_bytes;
      context_.streams.submit(StreamRole::network, {whole.buffer.get(), slot.get()}, [&](Launch launch) {
        GradientKernels& kernels = *context_.code(shard.chunk).gradients;
        kernels.sum(launch, to_send, terms, of_sums, false, levels.rows(false), nullptr);
        kernels.sum(launch, into_means, terms, of_sums, false, levels.rows(true), nullptr);
      });
    }
    const Terms terms{.received = means,
                      .stride = partition.share(),
                      .count = levels.giving_nodes(partition.nodes()),
                      .divisor = partition.nodes()};
    return {levels.between_nodes(to_send, means, shard.sum_bytes()), nullptr, slot, terms, true};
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
};

}  // namespace zerocore::detail
