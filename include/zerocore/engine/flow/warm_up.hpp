#pragma once

#include <set>
#include <vector>

#include <zerocore/engine/context.hpp>
#include <zerocore/engine/ranks/division.hpp>

namespace zerocore::detail {

/// Makes one tiny transfer of each kind, with each rank that training will exchange with. NCCL connects two ranks at
/// their first transfer and takes GPU memory for that, which a placement would otherwise have counted as free. Any two
/// ranks may exchange matrices.
ZEROCORE_DETAIL_RARE inline void warm_up_links(Context& context, bool has_matrices) {
  const int ranks = context.peers.size();
  if (!context.queues.accelerated() || ranks == 1) return;
  constexpr std::int64_t share = grain * sizeof(float);
  Buffer scratch;
  context.peers.together("connect its GPU to the others", [&] {
    scratch = context.allocator.allocate(Memory::device, MemoryKind::buffers, 2 * share * ranks, "connecting the GPUs");
  });
  context.queues.zero({scratch}, scratch->bytes, Queue::network);
  std::byte* const whole = scratch->data;
  std::byte* const rest = whole + share * ranks;
  const auto run = [&](Exchange exchange) {
    exchange.memory = Memory::device;
    context.queues.submit(Queue::network, {scratch.get()},
                          [&](Launch) { context.peers.run(exchange, {scratch}, {"connect its GPU to the others"}); });
  };

  std::set<int> shard_counts;
  for (const Chunk& chunk : context.layout.chunks()) shard_counts.insert(chunk.shards);
  if (has_matrices) shard_counts.insert(ranks);
  for (const int shards : shard_counts) {
    Chunk tiny;
    tiny.shards = shards;
    tiny.replicas = ranks / shards;
    tiny.shard_size = grain;
    tiny.stripes = {{0, 0, grain}};
    const Division among_shards = Division::among_shards(tiny, context.peers.rank());
    tiny.shard_size = grain * tiny.replicas;
    for (const Division& division : {among_shards, Division::among_replicas(tiny, context.peers.rank())}) {
      run(division.scatter(whole, rest, sizeof(float), {}));
      run(division.gather(whole, rest, sizeof(float), {}));
    }
  }
  if (context.policies.transport->sums()) run({.collective = {{Collective::Kind::reduce_scatter, whole, rest, share}}});
  context.queues.order(Queue::host, *scratch);
}

}  // namespace zerocore::detail
