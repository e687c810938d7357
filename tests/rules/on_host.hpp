#pragma once

#include <cstring>
#include <functional>

#include <zerocore/checkpoint.hpp>
#include <zerocore/muon.hpp>

#include "rules/reference.hpp"
#include "support/runtime_rig.hpp"

namespace rules {

template <class... Slots>
using OnThreads = zc::Policies<zc::Comm<zc::ThreadComm>, zc::Sharding<Cut>, zc::Device<harness::PoisonedHost>,
                               zc::Placement<harness::ChosenHomes>, Slots...>;
using Usual = OnThreads<zc::Update<Rules>>;
using UsualOptimizer = zc::ShardedOptimizer<Problem, Usual>;

struct Ranks {
  int count = 1;
  zc::ShardPlan plan{.stage = 2};
  bool on_disk = false;
};

inline doctest::String toString(const Ranks& ranks) {  // NOLINT(readability-identifier-naming)
  return zc::detail::text(ranks.count, " ranks at stage ", ranks.plan.stage, ", shards ", ranks.plan.shards,
                          ranks.on_disk ? ", on disk" : "")
      .c_str();
}

inline const std::vector<Ranks> every_sharding{{1, {.stage = 2}},
                                               {1, {.stage = 3}},
                                               {1, {.stage = 3}, true},
                                               {2, {.stage = 1}, true},
                                               {2, {.stage = 0}},
                                               {3, {.stage = 1}},
                                               {2, {.stage = 2}},
                                               {3, {.stage = 3}},
                                               {4, {.stage = 2, .shards = 2}},
                                               {4, {.stage = 3, .shards = 2, .parameters_per_cut = 1}}};

template <class P = Usual>
void on_ranks(const Ranks& ranks, const Problem& whole, const zc::Options<typename P::Update::Hyper>& options,
              const std::type_identity_t<std::function<void(zc::ShardedOptimizer<Problem, P>&)>>& body) {
  zc::run_on_threads(ranks.count, [&](const zc::ThreadComm& comm) {
    CAPTURE(ranks);
    Problem problem = whole;
    for (zc::ParamSpec& spec : problem.specs) spec.part.index = comm.rank() % spec.part.parts;
    zc::ShardedOptimizer<Problem, P> opt(problem, options, comm, Cut{ranks.plan},
                                         harness::ChosenHomes{{ranks.on_disk ? 1 : 0}});
    body(opt);
  });
}

#define CHECK_REFUSED(call, words) \
  CHECK_THROWS_WITH_AS(static_cast<void>(call), doctest::Contains(words), zc::UsageError)

}  // namespace rules
