#pragma once

#include <array>
#include <chrono>
#include <exception>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <thread>
#include <utility>

#include "engine/fixtures.hpp"
#include "support/doctest.hpp"

// What ranks do, and must see, whether they are threads or processes.

namespace harness {

/// Constructs this rank's optimizer.
using MakeRig = std::function<std::unique_ptr<Rig>(const Description&, const Setup&)>;

/// Its first tensor's shards are too long for MPI to send before they are asked for.
inline Description model_with_long_messages() {
  Description model = mixed_model();
  model.tensors.front().shape = {160, 101};
  return model;
}

/// A place where a rank may fail, and what the others then wait for.
struct Point {
  std::string_view name;
  std::string_view awaited;
};

inline constexpr std::array points{
    Point{"before construction", "to construct"},
    Point{"while allocating", "to construct its optimizer"},
    Point{"while sharing the first weights", "to exchange the weights of unit 'unit1'"},
    Point{"before a gather", "to join the gather of unit 'unit0'"},
    Point{"within a gather", "to exchange the weights of unit 'unit0'"},
    Point{"before a commit", "to join the reduction of unit 'unit0'"},
    Point{"within a commit", "to exchange the gradients of unit 'unit0'"},
    Point{"before the step", "to arrive at step()"},
    Point{"within the step's reduction", "to exchange the gradients of unit 'unit2'"},
    Point{"between the step's halves", "to arrive at the end of the step"},
    Point{"within the update", "to exchange the weights of unit 'unit1'"},
};

/// The rank that fails. One of the other two would ask it first and one last, so neither names it by luck alone.
inline constexpr int victim = 1;

/// No healthy wait comes near this, even on a busy machine.
inline constexpr zc::Seconds fault_timeout{3};

struct Fault : std::runtime_error {
  Fault() : std::runtime_error("the model has a fault") {}
};

/// Is told the name of each point, as a rank gets there, and empty names in between.
using Reach = std::function<void(std::string_view)>;

/// Constructs an optimizer with a unit at each of the stages 3, 2 and 1, and takes one step.
inline void walk_through_a_step(const MakeRig& make, zc::Seconds timeout, const Reach& reach) {
  constexpr std::size_t size = 12000;
  std::string_view at_next_event = "while sharing the first weights";
  Setup setup{.ranks = 3, .unit_plans = {{.stage = 3}, {.stage = 2}, {.stage = 1}}};
  setup.options.timeout = timeout;
  setup.on_event = [&](const zc::Event& event, bool beginning) {
    if (beginning && event.activity != zc::Activity::step) reach(std::exchange(at_next_event, ""));
  };
  bool allocated = false;
  setup.may_allocate = [&](int, std::int64_t) {
    if (!std::exchange(allocated, true)) reach("while allocating");
    return true;
  };

  reach("before construction");
  const std::unique_ptr<Rig> rig = make(sized_model({size, size, size}, true), setup);
  reach("before a gather");
  at_next_event = "within a gather";
  static_cast<void>(rig->gather(0));
  rig->give(2, Values(size, 1));
  rig->give(1, Values(size, 1));
  reach("before a commit");
  at_next_event = "within a commit";
  rig->give(0, Values(size, 1));
  reach("before the step");
  at_next_event = "within the step's reduction";
  const Rig::PreparedStep step = rig->prepare_step();
  reach("between the step's halves");
  at_next_event = "within the update";
  step.apply();
}

/// Walks as a rank that does not fail. Checks the CommError that ends the walk, and returns it.
inline std::exception_ptr outlive_the_victim(const MakeRig& make, const Point& point, bool victim_is_known,
                                             const Reach& reach = {}) {
  using Clock = std::chrono::steady_clock;
  INFO("the victim fails ", std::string(point.name));
  Clock::time_point last_progress;
  try {
    walk_through_a_step(make, fault_timeout, [&](std::string_view name) {
      last_progress = Clock::now();
      if (reach) reach(name);
    });
  } catch (const zc::CommError& error) {
    const std::string message = error.what();
    INFO(message);
    CHECK(message.find(point.awaited) != std::string::npos);
    CHECK((message.find("rank " + std::to_string(victim)) != std::string::npos) == victim_is_known);
    // The optimizer has been destroyed by now, and that must not have taken a second timeout.
    CHECK(zc::Seconds(Clock::now() - last_progress).count() < 2 * fault_timeout.count());
    return std::current_exception();
  }
  FAIL_CHECK("the step was taken");
  return nullptr;
}

/// Rank 0 makes its last call, with a prefetch in flight, and leaves before the others have started their part.
inline void leave_while_others_lag(const MakeRig& make, const Composition& composition, Setup setup) {
  bool lagging = false;
  setup.on_event = [&](const zc::Event&, bool beginning) {
    if (lagging && beginning) std::this_thread::sleep_for(std::chrono::milliseconds(20));
  };
  const std::unique_ptr<Rig> rig = make(model_with_long_messages(), setup);
  Twin twin(*rig, composition, setup);
  twin.pass();
  lagging = rig->rank() != 0;
  twin.step();
  CHECK(weight_difference(rig->weights(0), twin.reference, 0, composition.tolerance) == "");
}

/// Trains two optimizers of the same ranks on two threads, so that their messages mix in another order on each rank.
inline void train_two_at_once(const MakeRig& make, const Composition& composition, int ranks) {
  const Setup first_setup = busy_setup(ranks, {.stage = 3});
  const Setup second_setup = busy_setup(ranks, {.stage = 2});
  const std::unique_ptr<Rig> first = make(model_with_long_messages(), first_setup);
  const std::unique_ptr<Rig> second = make(mixed_model(), second_setup);
  const auto train = [&](Rig& rig, const Setup& setup) {
    Twin twin(rig, composition, setup);
    for (int step = 0; step < 3; ++step) {
      twin.pass();
      CHECK(twin.step().applied());
    }
    twin.check_state();
  };
  const std::jthread other([&] { train(*second, second_setup); });
  train(*first, first_setup);
}

}  // namespace harness
