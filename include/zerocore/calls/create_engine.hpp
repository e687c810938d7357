#pragma once

#include <algorithm>
#include <memory>
#include <utility>

#include <zerocore/calls/engine_calls.hpp>
#include <zerocore/device/host_threads.hpp>
#include <zerocore/engine/flow/first_values.hpp>
#include <zerocore/engine/flow/warm_up.hpp>
#include <zerocore/engine/ranks/seating.hpp>
#include <zerocore/optimizer_base.hpp>

namespace zerocore::detail {

// NOLINTNEXTLINE(misc-definitions-in-headers): see linkage.hpp
__attribute__((cold)) ZEROCORE_DETAIL_ENTRY std::shared_ptr<Calls> create_engine(std::shared_ptr<Composition> policies,
                                                                                 const Settings& settings,
                                                                                 ModelHooks model) {
  const auto connection = std::make_shared<Connection>(std::move(policies), settings.timeout);
  Peers& peers = connection->peers;
  Cores cores = Cores::of_this_thread();
  if (const CoreSet near = cores.allowed & connection->policies->hardware->nearest_cores(); near.any())
    cores.allowed = near;
  const int share = share_of_cores(cores, peers.all_gather_one(cores, {"construct its optimizer"}));

  constexpr const char* remedy = "Build every rank's optimizer from the same model, policies and options";
  Manifest manifest;
  peers.together("construct its optimizer", [&] {
    settings.check();
    check_step_settings(*connection->policies);
    model.describe(manifest);
    check_groups(manifest, connection->policies->update->group_count());
  });
  peers.require_same([&](Facts& facts) { state_manifest(facts, manifest); }, remedy);
  const Seating seating = find_seating(peers, manifest);

  std::shared_ptr<Engine> engine;
  peers.together("construct its optimizer", [&] {
    engine = std::make_shared<EngineCalls>(connection, settings, std::move(manifest), seating,
                                           settings.threads > 0 ? settings.threads : std::min(share, most_threads()));
  });
  engine->run([&] {
    peers.require_same(
        [&](Facts& facts) {
          state_construction(facts, engine->context);
          state_step_settings(facts, engine->context.policies, engine->context.manifest, engine->progress.frozen);
        },
        remedy);
    engine->agreement.rounds().join_family();
    engine->context.groups.connect();
    warm_up_links(engine->context);
    peers.together("construct its optimizer", [&] { engine->mover.settle(); });
    engine->homes.connect();
    FirstValues(engine->context, engine->shards, engine->windows, model.initialize).fill(engine->weights);
    engine->homes.require_sound();
  });
  engine->model = std::move(model);
  return engine;
}

}  // namespace zerocore::detail
