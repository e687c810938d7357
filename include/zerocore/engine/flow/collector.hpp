#pragma once

#include <cstdint>

#include <zerocore/engine/flow/staging.hpp>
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

/// Chooses how ranks' gradients reach the owner of each share: as they are, or summed on the way by the communicator.
class Collector {
 public:
  Collector(Context& context, Shards& shards)
      : context_(context),
        staging_(context.allocator, context.transfers, context.queues.device_memory(), staging_sizes(shards),
                 "receiving gradients") {}

  /// `whole` is this rank's array, with no buffer unless it is among `giving`. `own_term` is where rows find its share.
  Collection collect(const Shard& shard, const Division& division, const Place& whole, std::int64_t own_term,
                     bool of_sums, const RankSet& giving) {
    if (summed_on_the_way(shard, division)) return reduce_scatter(shard, division, whole, of_sums);
    const std::int64_t bytes = of_sums ? shard.sum_bytes() : shard.weight_bytes();
    const Buffer received = staging_.take((division.members() - 1) * division.share() * bytes);
    Terms terms{.own = whole.buffer ? whole.buffer->data + own_term : nullptr,
                .received = received->data,
                .stride = division.share(),
                .divisor = division.members()};
    for (int member = 0; member < division.members(); ++member) {
      if (!division.includes(giving, member)) continue;
      if (member == division.own()) terms.own_position = terms.count;
      ++terms.count;
    }
    return {division.scatter(whole.buffer ? whole.data() : nullptr, received->data, bytes, giving), whole.buffer,
            received, terms, of_sums};
  }

 private:
  [[nodiscard]] bool summed_on_the_way(const Shard& shard, const Division& division) const {
    return context_.policies.transport->sums() && shard.chunk.held() && shard.chunk.trainable &&
           shard.format.sum_type == DataType::f32 && division.has_collectives();
  }

  [[nodiscard]] SlotSizes staging_sizes(Shards& shards) const {
    SlotSizes sizes = shards.reserves().received;
    for (std::size_t index = 0; index < shards.size(); ++index) {
      const Shard& shard = shards[index];
      for (const Division* division : {&shard.among_shards, &shard.among_replicas}) {
        if (summed_on_the_way(shard, *division)) sizes.fit(division->members() * division->share() * shard.sum_bytes());
      }
    }
    return sizes;
  }

  /// Each rank widens its gradients and divides them by the number of ranks first, so that the sum cannot overflow.
  Collection reduce_scatter(const Shard& shard, const Division& division, const Place& whole, bool of_sums) {
    const std::int64_t share_bytes = division.share() * shard.sum_bytes();
    const Buffer wide = staging_.take(division.members() * share_bytes);
    if (whole.buffer) {
      context_.queues.submit(Queue::network, {whole.buffer.get(), wide.get()}, [&](Launch launch) {
        const Terms own{.own = whole.data(), .own_position = 0, .count = 1, .divisor = division.members()};
        const Row all{0, division.total()};
        context_.code(shard.chunk).gradients->sum(launch, wide->data, own, of_sums, false, {&all, 1}, nullptr);
      });
    } else {
      context_.queues.zero({wide}, division.members() * share_bytes, Queue::network);
    }
    std::byte* const share = wide->data + division.own() * share_bytes;
    Exchange exchange;
    exchange.collective = division.collective(Collective::Kind::reduce_scatter, wide->data, share, shard.sum_bytes());
    return {exchange, nullptr, wide, {.received = share, .count = 1}, true};
  }

  Context& context_;
  Staging staging_;
};

}  // namespace zerocore::detail
