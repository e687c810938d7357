#pragma once

#include <zerocore/engine/context.hpp>
#include <zerocore/engine/ranks/two_levels.hpp>

namespace zerocore::detail {

/// Makes one tiny transfer of each kind, with each rank that training will exchange with. NCCL connects two ranks at
/// their first transfer and takes GPU memory for that, which a placement would otherwise have counted as free. Any two
/// ranks of a rank group may exchange matrices.
ZEROCORE_DETAIL_RARE inline void warm_up_links(Context& context) {
  const int ranks = context.peers.size();
  if (!context.streams.accelerated() || ranks == 1) return;
  constexpr std::int64_t share = element_alignment * sizeof(float);
  Buffer scratch;
  context.peers.together("connect its GPU to the others", [&] {
    scratch = context.allocator.allocate(Memory::device, MemoryKind::buffers, 2 * share * ranks, "connecting the GPUs");
  });
  context.streams.zero({scratch}, scratch->bytes, StreamRole::network);
  std::byte* const whole = scratch->data;
  std::byte* const rest = whole + share * ranks;
  const auto run = [&](Exchange exchange) {
    exchange.memory = Memory::device;
    context.streams.submit(StreamRole::network, {scratch.get()},
                           [&](Launch) { context.peers.run(exchange, {scratch}, {"connect its GPU to the others"}); });
  };

  const RankSet everyone;
  Numbering kinds;
  std::size_t done = 0;
  for (const Chunk& chunk : context.layout.chunks()) {
    if (!chunk.held() || number_of(kinds, chunk.holders->number, chunk.shards) < done) continue;
    ++done;
    Chunk tiny = chunk;
    tiny.shard_size = element_alignment;
    tiny.stripes = {{0, 0, element_alignment}};
    const Partition among_shards = context.splits.among_shards(tiny);
    tiny.shard_size = element_alignment * tiny.replicas;
    for (const Partition& partition : {among_shards, context.splits.among_replicas(tiny)}) {
      run(partition.scatter(whole, rest, sizeof(float), {}));
      if (partition.nodes() > 1) run(TwoLevels(partition, everyone).inside_node(whole, rest, sizeof(float)));
      run(partition.gather(whole, rest, sizeof(float), {}));
      if (context.policies.transport->sums())
        run({.collective = partition.collective(Collective::Kind::reduce_scatter, whole, rest, sizeof(float))});
    }
    if (!context.formats.has_matrix_rule()) continue;
    RankGroup all_parts = *chunk.holders;
    all_parts.parts = 1;
    tiny.holders = &all_parts;
    tiny.shards = all_parts.members();
    tiny.shard_size = element_alignment;
    run(Partition::among_shards(tiny).scatter(whole, rest, sizeof(float), {}));
  }
  context.streams.order(StreamRole::host, *scratch);
}

}  // namespace zerocore::detail
