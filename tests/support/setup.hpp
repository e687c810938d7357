#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <ostream>
#include <string>
#include <vector>

#include <zerocore/comm/thread_comm.hpp>
#include <zerocore/layout/memory_usage.hpp>
#include <zerocore/layout/shard_plan.hpp>
#include <zerocore/observer/event_observer.hpp>
#include <zerocore/options.hpp>

#include "support/chosen_homes.hpp"
#include "support/description.hpp"

namespace zc = zerocore;

namespace harness {

class Rig;

/// All that is chosen at run time. The hooks may be empty, and are called on the ranks' threads.
struct Setup {
  /// A short timeout, so that a hang fails its test. One thread, as ranks outnumber cores.
  static zc::Options<Group> defaults() { return {.threads = 1, .timeout = zc::Seconds(60)}; }

  int ranks = 1;
  zc::ShardPlan plan{.stage = 2};
  zc::Options<Group> options = defaults();
  Scaling scaling{};
  std::vector<zc::ShardPlan> unit_plans{};  ///< For the first units, in place of `plan`.
  std::function<void(const zc::Event&, bool beginning)> on_event{};
  /// Asked before each of the optimizer's buffers is allocated. Only the host's compositions are bound to ask.
  std::function<bool(int rank, std::int64_t bytes)> may_allocate{};
  std::function<void(int rank, std::int64_t bytes)> on_free{};  ///< Told by those that ask.
  Offload offload{};
};

std::ostream& operator<<(std::ostream& out, const Setup& setup);

/// The policies that a Setup leaves open. See composition_of in runtime_rig.hpp and rig_of.hpp.
struct Composition : Arithmetic {
  std::string name{};
  /// How far a master may lie from the reference's, as a share of 1 + its magnitude. A lossy storage needs more.
  double tolerance = 2e-6;
  bool on_host = true;  ///< The model computes in the host's memory.

  /// Constructs one rank's optimizer. It ignores Setup::ranks.
  std::function<std::unique_ptr<Rig>(const Composition&, const Description&, const Setup&, zc::ThreadComm)> make{};
  std::function<zc::MemoryUsage(const Description&, const Setup&)> plan{};
  /// Starts the ranks and waits for them.
  std::function<void(int ranks, const std::function<void(zc::ThreadComm)>&)> launch = zc::run_on_threads;
};

/// Those that this program tests. The library `host_compositions` defines it, or else the program does.
const std::vector<Composition>& compositions();

}  // namespace harness
