#pragma once

#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

#include <zerocore/engine/flow/staging.hpp>
#include <zerocore/engine/state/shards.hpp>

namespace zerocore::detail {

/// An all-gather whose shares travel quantised. Each rank unpacks its own share like the others, so all end with the
/// same bits.
struct PackedGather {
  const Shard& shard;
  const Partition& partition;  ///< One of the shard's two.
  Packing packing;
  Place own;                  ///< This rank's share.
  Place whole;                ///< It has no buffer if this rank does not want the result.
  bool of_sums = false;       ///< They are gradient sums, which round stochastically, and not weights.
  std::uint32_t counter = 0;  ///< For that rounding.
  /// If it is given, these parameters alone travel, as their difference from what `whole` holds.
  const BitSet* changed = nullptr;
  RankSet wanting{};

  /// `then` is as in a Transfers::Job.
  void start(Context& context, Staging& staging, std::function<void()> then = {}) const {
    const Partition packed = partition.packed(packing);
    const Buffer slot = staging.take(packed.total());
    GradientKernels& kernels = *context.code(shard.chunk).gradients;
    std::vector<Row> own_rows, all_rows;
    for (int member = 0; member < partition.members(); ++member) {
      const std::int64_t first = member * Packing::stride(partition.share());
      for (const Piece& piece : shard.pieces_of(context.layout, partition, member)) {
        if (changed != nullptr && !changed->contains(piece.param.index())) continue;
        all_rows.push_back({first + piece.in_shard, piece.size, piece.in_chunk});
        if (member == partition.own()) own_rows.push_back({first + piece.in_shard, piece.size, piece.in_shard});
      }
    }
    context.streams.submit(StreamRole::network, {own.buffer.get(), whole.buffer.get(), slot.get()}, [&](Launch launch) {
      const std::byte* const held = changed != nullptr ? shard.in_whole().data() : nullptr;
      kernels.pack(launch, {packing, slot->data, own.data(), held, of_sums, counter}, of_sums, own_rows);
    });
    const auto unpack = [&context, &kernels, slot, job = *this, rows = std::move(all_rows), then = std::move(then)] {
      if (!job.whole.buffer) return;
      context.streams.submit(StreamRole::network, {job.whole.buffer.get(), slot.get()}, [&](Launch launch) {
        kernels.unpack(launch, job.packing, slot->data, job.whole.data(), job.of_sums, job.changed != nullptr, rows);
      });
      if (then) then();
    };
    context.transfers.start({of_sums ? Activity::reduce : Activity::gather, context.unit_name(shard.chunk),
                             packed.gather(slot->data, slot->data + packed.own_offset(), 1, wanting), slot,
                             whole.buffer, unpack});
  }
};

}  // namespace zerocore::detail
