#pragma once

#include <set>
#include <utility>

#include <zerocore/engine/context.hpp>
#include <zerocore/engine/ranks/division.hpp>

namespace zerocore::detail {

/// Makes one tiny transfer of each kind, with each rank that training will exchange with. NCCL connects two ranks at
/// their first transfer and takes GPU memory for that, which a placement would otherwise have counted as free. Any two
/// ranks of a team may exchange matrices.
ZEROCORE_DETAIL_RARE inline void warm_up_links(Context& context) {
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

  std::set<std::pair<std::size_t, int>> done;
  for (const Chunk& chunk : context.layout.chunks()) {
    if (!chunk.held() || !done.emplace(chunk.team->number, chunk.shards).second) continue;
    Chunk tiny = chunk;
    tiny.shard_size = grain;
    tiny.stripes = {{0, 0, grain}};
    const Division among_shards = context.groups.among_shards(tiny);
    tiny.shard_size = grain * tiny.replicas;
    for (const Division& division : {among_shards, context.groups.among_replicas(tiny)}) {
      run(division.scatter(whole, rest, sizeof(float), {}));
      run(division.gather(whole, rest, sizeof(float), {}));
      if (context.policies.transport->sums())
        run({.collective = division.collective(Collective::Kind::reduce_scatter, whole, rest, sizeof(float))});
    }
    if (!context.formats.has_matrix_rule()) continue;
    tiny.shards = chunk.team->members();
    tiny.shard_size = grain;
    run(Division::among_shards(tiny).scatter(whole, rest, sizeof(float), {}));
  }
  context.queues.order(Queue::host, *scratch);
}

}  // namespace zerocore::detail
