#pragma once

#include <algorithm>
#include <memory>
#include <span>
#include <string>
#include <utility>

#include <zerocore/engine/binding/arithmetic.hpp>
#include <zerocore/engine/binding/composition.hpp>
#include <zerocore/engine/interfaces/adapter_access.hpp>
#include <zerocore/engine/memory/allocator.hpp>
#include <zerocore/engine/memory/pool.hpp>
#include <zerocore/engine/options.hpp>
#include <zerocore/engine/ranks/connected_ranks.hpp>
#include <zerocore/engine/ranks/splits.hpp>
#include <zerocore/engine/ranks/transfers.hpp>
#include <zerocore/engine/thread_gate.hpp>
#include <zerocore/layout/layout.hpp>

namespace zerocore::detail {

/// The policies, connected to their ranks. This much must exist before ranks can tell each other of a failure.
struct Connection {
  std::shared_ptr<Composition> policies;
  Peers peers;
  std::unique_ptr<Peers> norm_peers;

  ZEROCORE_DETAIL_RARE Connection(std::shared_ptr<Composition> composition, Seconds timeout)
      : policies(std::move(composition)), peers(*policies->transport, timeout, network_of(*policies->hardware)) {
    if (Transport* second = policies->norm->transport()) norm_peers = std::make_unique<Peers>(*second, timeout);
  }

 private:
  static std::optional<DeviceQueue> network_of(Hardware& hardware) {
    return hardware.accelerator() != nullptr ? std::optional(hardware.accelerator()->network()) : std::nullopt;
  }
};

/// In order of how much the optimizer can do.
enum class SleepState { asleep, asleep_with_weights, awake };

/// What every part of the engine works with. None of it knows of passes or steps.
struct Context {
  const std::shared_ptr<Connection> connection;
  Composition& policies = *connection->policies;
  Peers& peers = connection->peers;
  const Settings settings;
  const std::shared_ptr<const Manifest> shared_manifest;
  const Manifest& manifest = *shared_manifest;
  const Formats formats = policies.arithmetic->formats.with_average(settings.average_decay.has_value());
  const Layout layout;
  Splits splits{layout, *policies.transport};
  ConnectedRanks connected{peers, *policies.transport, manifest, layout, settings.defer_update};
  Reporter reporter{policies.listener.get(), peers.rank()};
  Streams streams;
  Allocator allocator{*policies.hardware, streams, policies.placement->budget(), peers.rank()};
  Pool pool{allocator, streams.device_memory(), SlabSizes::of(layout)};
  Transfers transfers{peers, streams, reporter, settings.overlap&& policies.transport->progresses_in_background()};
  ThreadGate gate;
  AdapterHooks adapter;
  SleepState sleep_state = SleepState::awake;
  std::string failure;  ///< Why the optimizer can no longer be used, if so.

  ZEROCORE_DETAIL_RARE Context(std::shared_ptr<Connection> ranks, const Settings& options, Manifest model,
                               const RankCoordinates& coordinates, int threads)
      : connection(std::move(ranks)),
        settings(options),
        shared_manifest(std::make_shared<const Manifest>(std::move(model))),
        layout(
            manifest, formats.precision, peers.size(), settings.chunk_bytes,
            [this](const ShardContext& chunk) { return policies.sharding->plan(chunk); }, formats.rule_of_group,
            coordinates),
        streams(policies.hardware->accelerator(),
                HostLoops(*settings.instruction_set, threads, policies.hardware->nearest_cores()), settings.timeout) {}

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
