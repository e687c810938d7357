// Core's construction, and its plain queries.
#pragma once

#include <algorithm>
#include <memory>
#include <utility>

#include <zerocore/core/adapter_calls.ipp>
#include <zerocore/core/state_calls.ipp>
#include <zerocore/core/step_calls.ipp>
#include <zerocore/core/weight_calls.ipp>
#include <zerocore/device/host_threads.hpp>
#include <zerocore/engine/flow/first_values.hpp>
#include <zerocore/engine/flow/warm_up.hpp>
#include <zerocore/engine/ranks/coordinates.hpp>
#include <zerocore/option_checks.hpp>

namespace zerocore::detail {

/// On all ranks.
ZEROCORE_DETAIL_RARE inline std::vector<Cores> cores_of_all_ranks(Connection& connection) {
  Cores cores = Cores::of_this_thread();
  if (const CoreSet near = cores.allowed & connection.policies.hardware->nearest_cores(); near.any())
    cores.allowed = near;
  return connection.peers.all_gather_one(cores, {"construct its optimizer"});
}

ZEROCORE_DETAIL_RARE_CORE Core::Core(Composition&& policies, const Settings& settings, const ModelHooks& hooks) {
  constexpr const char* constructing = "construct its optimizer";
  constexpr const char* remedy = "Build every rank's optimizer from the same model, policies and options";
  connection_ = std::make_unique<Connection>(std::move(policies), settings.timeout);
  Peers& ranks = connection_->peers;
  const std::vector<Cores> cores = cores_of_all_ranks(*connection_);
  const int own_cores = cores_for_rank(cores[to_size(ranks.rank())], cores);
  const int threads = settings.threads > 0 ? settings.threads : std::min(own_cores, most_threads());

  Manifest described;
  ranks.together(constructing, [&] {
    check_settings(settings);
    check_step_settings(connection_->policies);
    hooks.describe(hooks.model, described);
    check_groups(described, connection_->policies.update->group_count());
  });
  ranks.require_same([&](Fingerprint& fingerprint) { add_manifest(fingerprint, described); }, remedy);
  check_pipeline(described, ranks.size());
  RankCoordinates coordinates = find_coordinates(ranks, described);
  coordinates.ranks_per_node = settings.ranks_per_node > 0 ? settings.ranks_per_node : find_ranks_per_node(cores);
  ranks.together(constructing, [&] {
    engine_ = std::make_unique<Engine>(*connection_, settings, std::move(described), coordinates, threads);
  });

  Engine& e = *engine_;
  e.run(allowed::work, "the constructor", [&] {
    ranks.require_same(
        [&](Fingerprint& fingerprint) {
          add_construction(fingerprint, e.context);
          add_step_settings(fingerprint, e.context.policies, e.context.manifest, e.progress.frozen);
        },
        remedy);
    e.agreement.rounds().join_family();
    e.context.splits.connect();
    if (e.context.streams.accelerated() && ranks.size() > 1) LinkWarmUp(e.context).run();
    ranks.together(constructing, [&] {
      if (StreamControl* control = e.context.streams.control()) e.queue = control->make_queue(e);
      e.mover.settle();
    });
    e.homes.connect();
    FirstValues(e.context, e.shards, e.windows, hooks).fill(e.weights);
    e.homes.require_sound();
  });
  e.hooks = hooks;
}

ZEROCORE_DETAIL_RARE_CORE Core::~Core() = default;

ZEROCORE_DETAIL_RARE_CORE std::shared_ptr<Core> Core::create(Composition&& policies, const Settings& settings,
                                                             const ModelHooks& hooks) {
  return std::make_shared<Core>(std::move(policies), settings, hooks);
}

ZEROCORE_DETAIL_CORE const Manifest& Core::manifest() const { return engine_->context.manifest; }
ZEROCORE_DETAIL_CORE Composition& Core::policies() const { return engine_->context.policies; }
ZEROCORE_DETAIL_CORE ThreadGate& Core::gate() const { return engine_->context.gate; }
ZEROCORE_DETAIL_CORE Peers& Core::peers() const { return engine_->context.peers; }
ZEROCORE_DETAIL_CORE int Core::rank() const { return peers().rank(); }
ZEROCORE_DETAIL_CORE int Core::ranks() const { return peers().size(); }
ZEROCORE_DETAIL_CORE MemoryUsage Core::memory() const { return engine_->context.allocator.usage(); }
ZEROCORE_DETAIL_CORE Memory Core::device_memory() const { return engine_->context.streams.device_memory(); }

ZEROCORE_DETAIL_RARE_CORE void Core::forget_model() noexcept {
  const ThreadGate::Call inside(gate(), {});
  if (engine_->hooks.detaching) engine_->hooks.detaching(engine_->hooks.model);
  for (const UnitId unit : std::exchange(engine_->kept, {})) unpin(unit);
  engine_->hooks = {};
  engine_->context.adapter = {};
}

}  // namespace zerocore::detail
