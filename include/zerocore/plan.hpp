#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <utility>

#include <zerocore/engine/binding/bound_composition.hpp>
#include <zerocore/engine/binding/instances.hpp>
#include <zerocore/engine/options.hpp>
#include <zerocore/layout/footprint.hpp>
#include <zerocore/policies.hpp>

namespace zerocore {

/// What one rank will hold and send. Its state is exact. Its buffers suppose that one unit at a time is gathered and
/// open, besides those prefetched and those still being reduced.
class Plan : public MemoryUsage {
 public:
  Plan(const MemoryUsage& memory, std::int64_t sent) : MemoryUsage(memory), sent_(sent) {}

  /// Weights and gradients sent to other ranks in a step of one pass, which gathers each unit twice.
  [[nodiscard]] std::int64_t sent_bytes() const { return sent_; }

 private:
  std::int64_t sent_;
};

namespace detail {

inline std::int64_t sent_per_step(const Chunk& chunk, const ChunkFormat& format) {
  const std::int64_t others = (chunk.shards - 1) * chunk.shard_size;
  const std::int64_t gathers = !chunk.weights_resident() ? 2 : chunk.trainable ? 1 : 0;
  const std::int64_t weights = gathers * others * bytes_of(chunk.type);
  if (!chunk.trainable) return weights;
  const std::int64_t own = std::min(chunk.replica_slice(), chunk.shard_size);
  const std::int64_t among_replicas = chunk.shard_size - own + (chunk.replicas - 1) * own;
  return weights + others * bytes_of(chunk.reduces_at_commit() ? chunk.type : format.sum_type) +
         among_replicas * bytes_of(format.sum_type);
}

/// `place` is empty without an accelerator.
inline Plan make_plan(const Manifest& manifest, const Layout& layout, const Formats& formats, const Settings& settings,
                      const std::function<Memory(const ChunkInfo&)>& place) {
  const Memory device = place ? Memory::device : Memory::host;
  Ledger ledger;
  StagingSizes staging;
  std::int64_t sent = 0;
  for (std::size_t u = 0; u < manifest.unit_count(); ++u) {
    std::size_t index = layout.first_chunk(UnitId(u));
    for (const Chunk& chunk : layout.chunks(UnitId(u))) {
      const ChunkFormat& format = formats.of(chunk);
      const Memory home = place ? place({index++, chunk.unit, Footprint(chunk, format, false).at_home()}) : device;
      const Footprint bytes(chunk, format, home != device);
      ledger.add(MemoryKind::weights, device, bytes.whole);
      ledger.add(MemoryKind::weights, home, bytes.weights);
      ledger.add(MemoryKind::gradients, home, bytes.sum);
      ledger.add(MemoryKind::masters, home, bytes.master);
      ledger.add(MemoryKind::moments, home, bytes.moments);
      staging.fit(StagingNeeds(chunk, format, home != device));
      sent += sent_per_step(chunk, format);
    }
  }
  ledger.add(MemoryKind::buffers, device,
             usual_loans(layout, settings.prefetch_depth) + staging.received.total() + staging.sum.total() +
                 staging.weights.total());
  ledger.add(MemoryKind::buffers, Memory::host, staging.cast_on_host.total());
  return {ledger.usage(), sent};
}

}  // namespace detail

/// What each of `ranks` ranks would hold and send, with these policies. It allocates no model memory, and needs neither
/// the device nor the communicator. Instances of the shard strategy and the placement may follow the options.
template <class P = Policies<>, class... Instances>
Plan plan(const Manifest& manifest, int ranks, const Options<typename P::Update::Hyper>& options = {},
          const Instances&... instances) {
  detail::check_instances<P, Instances...>();
  detail::positive("the number of ranks", ranks);
  const detail::Settings settings(options);
  settings.check();
  const auto sharding = detail::instance<typename P::Sharding>(instances...);
  auto placement = detail::instance<typename P::Placement>(instances...);
  constexpr detail::Formats formats = detail::FormatsOf<P>::value;
  const detail::Layout layout(manifest, formats.precision, ranks, settings.chunk_bytes,
                              [&](const ShardContext& chunk) { return sharding.plan(chunk); });
  std::function<Memory(const ChunkInfo&)> place;
  if (detail::HasOwnMemory<typename P::Device>) place = [&](const ChunkInfo& chunk) { return placement.place(chunk); };
  return detail::make_plan(manifest, layout, formats, settings, place);
}

}  // namespace zerocore
