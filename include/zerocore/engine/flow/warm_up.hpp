#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include <zerocore/engine/context.hpp>
#include <zerocore/engine/ranks/two_levels.hpp>

namespace zerocore::detail {

/// Makes transfers of each kind, with each rank that training will exchange with. NCCL takes GPU memory for an
/// algorithm or a channel at its first use, which a placement would otherwise have counted as free. It chooses those by
/// the size of a transfer, so the sizes run from the largest that training has down to the smallest.
class LinkWarmUp {
 public:
  explicit LinkWarmUp(Context& context) : context_(context) {
    Numbering numbers;
    for (const Chunk& chunk : context.layout.chunks()) {
      if (!chunk.held()) continue;
      const std::size_t number = number_of(numbers, chunk.holders->number, chunk.shards);
      if (number == kinds_.size()) kinds_.push_back(&chunk);
      if (chunk.shard_size > kinds_[number]->shard_size) kinds_[number] = &chunk;
    }
  }

  /// On all ranks.
  ZEROCORE_DETAIL_RARE void run() {
    allocate();
    context_.streams.zero({scratch_}, scratch_->bytes, StreamRole::network);
    for (const Chunk* chunk : kinds_) {
      for (std::int64_t share = largest_share(*chunk);; share = round_up(share / step, element_alignment)) {
        transfer(*chunk, share);
        if (share == element_alignment) break;
      }
    }
    context_.streams.order(StreamRole::host, *scratch_);
  }

 private:
  static constexpr const char* action = "connect its GPU to the others";
  static constexpr std::int64_t step = 16;  ///< From one size to the next.

  /// In floats, as all the transfers are.
  [[nodiscard]] std::int64_t largest_share(const Chunk& chunk) const {
    const std::int64_t share = std::min(chunk.shard_size, most_elements_ / std::ssize(chunk.holders->ranks));
    return round_up(std::max<std::int64_t>(share, 1), element_alignment);
  }

  /// If any rank has no room, all take smaller sizes.
  void allocate() {
    for (;; most_elements_ /= step) {
      std::int64_t elements = 0;
      for (const Chunk* chunk : kinds_)
        elements = std::max(elements, largest_share(*chunk) * std::ssize(chunk->holders->ranks));
      try {
        return context_.peers.together(action, [&] {
          scratch_ = nullptr;
          scratch_ = context_.allocator.allocate(Memory::device, MemoryKind::buffers,
                                                 2 * elements * std::int64_t{sizeof(float)}, "connecting the GPUs");
        });
      } catch (const OutOfMemory&) {
        if (most_elements_ <= element_alignment) throw;
      }
    }
  }

  void send(Exchange exchange) {
    exchange.memory = Memory::device;
    context_.streams.submit(StreamRole::network, {scratch_.get()},
                            [&](Launch) { context_.peers.run(exchange, {scratch_}, {action}); });
  }

  void transfer(Chunk chunk, std::int64_t share) {
    std::byte* const whole = scratch_->data;
    std::byte* const rest = whole + scratch_->bytes / 2;
    const RankSet everyone;
    chunk.shard_size = share;
    chunk.stripes = {{0, 0, share}};
    const Partition among_shards = context_.splits.among_shards(chunk);
    chunk.shard_size = share * chunk.replicas;
    for (const Partition& partition : {among_shards, context_.splits.among_replicas(chunk)}) {
      send(partition.scatter(whole, rest, sizeof(float), {}));
      if (partition.nodes() > 1) send(TwoLevels(partition, everyone).inside_node(whole, rest, sizeof(float)));
      send(partition.gather(whole, rest, sizeof(float), {}));
      if (context_.policies.transport->sums())
        send({.collective = partition.collective(Collective::Kind::reduce_scatter, whole, rest, sizeof(float))});
    }
    if (!context_.formats.has_matrix_rule()) return;
    RankGroup all_parts = *chunk.holders;  // Any two of its ranks may exchange matrices.
    all_parts.parts = 1;
    chunk.holders = &all_parts;
    chunk.shards = all_parts.members();
    chunk.shard_size = share;
    send(Partition::among_shards(chunk).scatter(whole, rest, sizeof(float), {}));
  }

  Context& context_;
  std::vector<const Chunk*> kinds_;  ///< The largest of each rank group and number of shards.
  /// For all ranks together. With 8 on a node each gets 16 MiB, which fills 32 channels.
  std::int64_t most_elements_ = 1 << 25;
  Buffer scratch_;
};

}  // namespace zerocore::detail
