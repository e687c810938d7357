#pragma once

#include <algorithm>
#include <memory>
#include <span>
#include <string>
#include <utility>

#include <zerocore/binding/arithmetic.hpp>
#include <zerocore/binding/composition.hpp>
#include <zerocore/engine/lifecycle.hpp>
#include <zerocore/engine/memory/allocator.hpp>
#include <zerocore/engine/memory/pool.hpp>
#include <zerocore/engine/ranks/connected_ranks.hpp>
#include <zerocore/engine/ranks/splits.hpp>
#include <zerocore/engine/ranks/transfers.hpp>
#include <zerocore/engine/reporter.hpp>
#include <zerocore/engine/thread_gate.hpp>
#include <zerocore/layout/footprint.hpp>
#include <zerocore/layout/layout.hpp>
#include <zerocore/model/adapter_hooks.hpp>
#include <zerocore/options.hpp>

namespace zerocore::detail {

/// The policies, connected to their ranks. This much must exist before ranks can tell each other of a failure.
struct Connection {
  Composition policies;
  Peers peers;
  std::optional<Peers> norm_peers;

  ZEROCORE_DETAIL_RARE Connection(Composition&& composition, Seconds timeout)
      : policies(std::move(composition)), peers(*policies.transport, timeout, network_of(*policies.hardware)) {
    if (Transport* second = policies.norm->transport()) norm_peers.emplace(*second, timeout);
  }

 private:
  static std::optional<DeviceQueue> network_of(Hardware& hardware) {
    return hardware.accelerator() != nullptr ? std::optional(hardware.accelerator()->network()) : std::nullopt;
  }
};

/// What every component of the engine works with. None of it knows of passes or steps.
struct Context {
  Connection& connection;
  Composition& policies = connection.policies;
  Peers& peers = connection.peers;
  const Settings settings;
  const std::shared_ptr<const Manifest> shared_manifest;
  const Manifest& manifest = *shared_manifest;
  const Formats formats = with_average(policies.arithmetic->formats, settings.average_decay.has_value());
  const Layout layout;
  Splits splits{layout, *policies.transport};
  ConnectedRanks connected{peers, *policies.transport, manifest, layout, settings.defer_update};
  Reporter reporter{policies.is_observed ? policies.listener : nullptr, peers.rank()};
  Streams streams;
  Allocator allocator{*policies.hardware, streams, policies.placement->budget(), peers.rank()};
  Pool pool{allocator, streams.device_memory(), SlabSizes::of(layout)};
  Transfers transfers{peers, streams, reporter, settings.overlap&& policies.transport->progresses_in_background()};
  ThreadGate gate;
  AdapterHooks adapter;
  Lifecycle life;

  ZEROCORE_DETAIL_RARE Context(Connection& ranks, const Settings& options, Manifest model,
                               const RankCoordinates& coordinates, int threads)
      : connection(ranks),
        settings(options),
        shared_manifest(std::make_shared<const Manifest>(std::move(model))),
        layout(manifest, formats.precision, peers.size(),
               most_chunk_bytes(settings, policies.hardware->accelerator() != nullptr, peers.size()),
               [this](const ShardContext& chunk) { return policies.sharding->plan(chunk); }, formats.rule_of_group,
               coordinates, {settings.gradient_bits, settings.weight_bits}),
        streams(policies.hardware->accelerator(),
                HostLoops(settings.instruction_set.value_or(available_instruction_sets().back()), threads,
                          policies.hardware->nearest_cores()),
                settings.timeout) {}

  [[nodiscard]] const ChunkCode& code(const Chunk& chunk) const { return policies.arithmetic->of(chunk); }
  [[nodiscard]] const AnyRule& rule(const Chunk& chunk) const { return *policies.arithmetic->rules[chunk.rule].rule; }
  [[nodiscard]] std::span<const Moment> moments(const Chunk& chunk) const {
    return chunk.trainable ? rule(chunk).moments() : std::span<const Moment>();
  }
  [[nodiscard]] const std::string& unit_name(const Chunk& chunk) const { return manifest.name(chunk.unit); }

  /// A copy that the observer hears of, if it crosses between memories.
  void copy(const Chunk& chunk, const Place& to, const Place& from, std::int64_t bytes) {
    const bool crosses = bytes > 0 && to.buffer->memory != from.buffer->memory;
    const auto scope = crosses ? reporter.begin(Activity::move, unit_name(chunk), bytes) : Reporter::Scope();
    streams.copy(to, from, bytes);
  }
};

}  // namespace zerocore::detail
