#pragma once

#include <algorithm>
#include <memory>
#include <utility>

#include <zerocore/calls/engine_calls.hpp>
#include <zerocore/device/host_threads.hpp>
#include <zerocore/engine/ranks/coordinates.hpp>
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
    check_settings(settings);
    check_step_settings(*connection->policies);
    model.describe(manifest);
    check_groups(manifest, connection->policies->update->group_count());
  });
  peers.require_same([&](Fingerprint& fingerprint) { add_manifest(fingerprint, manifest); }, remedy);
  const RankCoordinates coordinates = find_coordinates(peers, manifest);

  std::shared_ptr<EngineCalls> engine;
  peers.together("construct its optimizer", [&] {
    engine = std::make_shared<EngineCalls>(connection, settings, std::move(manifest), coordinates,
                                           settings.threads > 0 ? settings.threads : std::min(share, most_threads()));
  });
  engine->start(std::move(model), remedy);
  return engine;
}

}  // namespace zerocore::detail
