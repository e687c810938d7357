#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <set>
#include <vector>

#include <zerocore/placement/placement_policy.hpp>
#include <zerocore/testing/non_conforming.hpp>

namespace zerocore::testing {

/// Plays a device with more and less room. The policy may only name chunks that it was offered, evict what is on the
/// device, and ask for what fits. When nothing changes, it must stop moving chunks.
template <PlacementPolicy P>
requires std::copy_constructible<P>
void check_placement(const P& fresh) {
  using detail::promise;
  for (const std::int64_t capacity : {1LL << 22, 1LL << 27, 1LL << 40}) {
    P placement = fresh;
    P twin = fresh;  // NOLINT(performance-unnecessary-copy-initialization): `place` need not be const
    std::vector<ChunkInfo> chunks;
    // Chunks that cannot move are left out of a context, so an index is not a position in it.
    for (std::size_t i = 0; i < 24; ++i) {
      ChunkInfo chunk{3 * i + 1, UnitId(i / 2), std::int64_t{1 << 18} << i * 5 % 7, Memory::host,
                      std::ssize(chunks) / 2};
      const Memory twins = twin.place(chunk);
      chunk.home = placement.place(chunk);
      promise(chunk.home == twins, "two copies of the policy place chunk ", chunk.index,
              " differently, so plan() would be wrong");
      chunks.push_back(chunk);
    }
    const auto context = [&] {
      PlacementContext now{chunks};
      for (const ChunkInfo& chunk : chunks) now.held_bytes += chunk.home == Memory::device ? chunk.bytes : 0;
      now.spare_bytes = capacity > now.held_bytes ? capacity - now.held_bytes : 0;
      return now;
    };
    [[maybe_unused]] const auto offered = [&](std::size_t index) -> ChunkInfo& {
      promise(index % 3 == 1 && index / 3 < chunks.size(), "the policy named chunk ", index, ", which was not offered");
      return chunks[index / 3];
    };

    if constexpr (requires { placement.first_homes(context()); }) {
      const std::int64_t held = context().held_bytes;
      for (const ChunkMove& move : placement.first_homes(context())) offered(move.index).home = move.to;
      promise(context().held_bytes <= (held > capacity ? held : capacity), "first_homes() asked for ",
              context().held_bytes, " bytes on a device of ", capacity);
    }
    if constexpr (requires { placement.give_way(context()); }) {
      for (const ChunkMove& move : placement.give_way(context())) {
        promise(move.to == Memory::host, "give_way() asked for chunk ", move.index,
                " to go elsewhere than to the host");
        offered(move.index).home = move.to;
      }
    }
    if constexpr (requires { placement.rebalance(context()); }) {
      for (int step = 0; step < 40; ++step) {
        const std::int64_t held = context().held_bytes;
        std::set<std::size_t> named;
        for (const ChunkMove& move : placement.rebalance(context())) {
          promise(named.insert(move.index).second, "rebalance() named chunk ", move.index, " twice");
          promise(step < 30 || offered(move.index).home == move.to,
                  "chunks still move after 30 steps in which nothing changed");
          offered(move.index).home = move.to;
        }
        promise(context().held_bytes <= (held > capacity ? held : capacity), "rebalance() asked for ",
                context().held_bytes, " bytes on a device of ", capacity);
      }
    }
    if constexpr (requires { placement.evict(context()); }) {
      while (const auto victim = placement.evict(context())) {
        promise(offered(*victim).home == Memory::device, "evict() named chunk ", *victim,
                ", which is not on the device");
        offered(*victim).home = Memory::host;
      }
    }
  }
}

}  // namespace zerocore::testing
