#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include <zerocore/engine/binding/formats.hpp>
#include <zerocore/engine/binding/instances.hpp>
#include <zerocore/engine/binding/policy_bindings.hpp>
#include <zerocore/engine/options.hpp>
#include <zerocore/layout/footprint.hpp>
#include <zerocore/layout/matrix_schedule.hpp>
#include <zerocore/layout/plan_result.hpp>
#include <zerocore/policies.hpp>

namespace zerocore {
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

/// `placement` is null without an accelerator.
inline Plan make_plan(const Manifest& manifest, int ranks, const Formats& policies, const Settings& settings,
                      const AnySharding& sharding, AnyPlacement* placement) {
  positive("the number of ranks", ranks);
  settings.check();
  if (policies.rules.size() != 1) check_groups(manifest, policies.rule_of_group.size());
  const Formats formats = policies.with_average(settings.average_decay.has_value());
  const Layout layout(
      manifest, formats.precision, ranks, settings.chunk_bytes,
      [&](const ShardContext& chunk) { return sharding.plan(chunk); }, formats.rule_of_group);
  const Memory device = placement != nullptr ? Memory::device : Memory::host;
  Ledger ledger;
  StagingSizes staging;
  std::int64_t sent = 0;
  bool matrices_offloaded = false;
  for (std::size_t u = 0; u < manifest.unit_count(); ++u) {
    std::size_t index = layout.first_chunk(UnitId(u));
    for (const Chunk& chunk : layout.chunks(UnitId(u))) {
      const ChunkFormat format = formats.of(chunk);
      const Memory home = placement != nullptr
                              ? placement->place({index++, chunk.unit, Footprint(chunk, format, false).at_home()})
                              : device;
      const Footprint bytes(chunk, format, home != device);
      ledger.add(MemoryKind::weights, device, bytes.whole);
      ledger.add(MemoryKind::weights, home, bytes.weights);
      ledger.add(MemoryKind::gradients, home, bytes.sum);
      ledger.add(MemoryKind::masters, home, bytes.master);
      ledger.add(MemoryKind::moments, home, bytes.moments);
      staging.fit(StagingNeeds(chunk, format, home != device));
      sent += sent_per_step(chunk, format);
      matrices_offloaded |= home != device && chunk.trainable && formats.rule_of(chunk).on_matrices;
    }
  }
  ledger.add(MemoryKind::buffers, device,
             usual_loans(layout, settings.prefetch_depth) + staging.received.total() + staging.sum.total() +
                 staging.weights.total());
  ledger.add(MemoryKind::buffers, Memory::host, staging.cast_on_host.total());

  const MatrixSchedule matrices(
      manifest, layout, formats, 0, ranks,
      MatrixSchedule::Sizes::of(placement != nullptr, settings.fp32_matrices, settings.chunk_bytes));
  const MatrixSchedule::Needs& needs = matrices.needs();
  const auto slots = static_cast<std::int64_t>(matrices.slots());
  ledger.add(MemoryKind::buffers, device, slots * (needs.pieces + needs.matrices) + needs.scratch + needs.stats);
  if (matrices_offloaded) ledger.add(MemoryKind::buffers, Memory::host, slots * needs.pieces);
  return {ledger.usage(), sent + matrices.sent_bytes()};
}

}  // namespace detail

/// What each of `ranks` ranks would hold and send, with these policies. It allocates no model memory, and needs neither
/// the device nor the communicator. Instances of the shard strategy and the placement may follow the options.
template <class P = Policies<>, class... Instances>
Plan plan(const Manifest& manifest, int ranks, const Options<typename P::Update::Hyper>& options = {},
          const Instances&... instances) {
  detail::check_instances<P, Instances...>();
  const auto sharding = detail::instance<typename P::Sharding>(instances...);
  auto placement = detail::instance<typename P::Placement>(instances...);
  detail::BoundPlacement bound(placement);
  return detail::make_plan(manifest, ranks, detail::formats_of<P>(options.groups), detail::Settings(options),
                           detail::BoundSharding(sharding),
                           detail::HasOwnMemory<typename P::Device> ? &bound : nullptr);
}

}  // namespace zerocore
