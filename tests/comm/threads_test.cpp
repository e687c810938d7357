#include <latch>
#include <vector>

#include "comm/scenarios.hpp"

namespace harness {
namespace {

using namespace std::chrono_literals;

const Composition& usual_composition() { return compositions().front(); }

MakeRig maker(const zc::ThreadComm& comm) {
  return [comm](const Description& model, const Setup& setup) {
    return usual_composition().make(usual_composition(), model, setup, comm);
  };
}

/// The victim calls `fail` at a point, with a latch that opens when the others have ended.
void run_with_fault(const Point& point, const std::function<void(std::latch&)>& fail) {
  std::latch others_ended(2);
  zc::run_on_threads(3, [&](zc::ThreadComm comm) {
    if (comm.rank() == victim) {
      return walk_through_a_step(maker(comm), 60s, [&](std::string_view name) {
        if (name == point.name) fail(others_ended);
      });
    }
    const std::exception_ptr error = outlive_the_victim(maker(comm), point, true);
    others_ended.count_down();
    if (error) std::rethrow_exception(error);
  });
}

TEST_CASE("a thread that throws at any point ends the others, and its exception is the one rethrown") {
  for (const Point& point : points) {
    INFO(std::string(point.name));
    CHECK_THROWS_AS(run_with_fault(point, [](std::latch&) { throw Fault(); }), Fault);
  }
}

TEST_CASE("a thread that stalls at any point ends the others, and their timeout is the error rethrown") {
  std::vector<std::jthread> runs;  // side by side, so that they wait out one timeout together
  runs.reserve(points.size());
  for (const Point& point : points) {
    runs.emplace_back([&point] {
      check_throws<zc::CommError>([&] { run_with_fault(point, [](std::latch& others_ended) { others_ended.wait(); }); },
                                  {"timed out after 3 s, waiting for rank 1", point.awaited});
    });
  }
}

TEST_CASE("the cause is rethrown even when the rank that has it ends last") {
  std::latch other_ended(1);
  const auto body = [&](zc::ThreadComm comm) {
    Setup setup{.ranks = 2};
    setup.may_allocate = [](int rank, std::int64_t) { return rank == victim ? throw Fault() : true; };
    try {
      maker(comm)(sized_model({4}), setup);
    } catch (...) {
      comm.rank() == victim ? other_ended.wait() : other_ended.count_down();
      if (comm.rank() == victim) std::this_thread::sleep_for(50ms);
      throw;
    }
  };
  CHECK_THROWS_AS(zc::run_on_threads(2, body), Fault);
}

TEST_CASE("a rank that comes late blames the one that left first, not one that followed it") {
  std::latch follower_ended(1);
  const auto body = [&](zc::ThreadComm comm) {
    std::unique_ptr<Rig> rig = maker(comm)(sized_model({4}), {.ranks = 3});
    if (comm.rank() == 2) return;
    if (comm.rank() == 0) follower_ended.wait();
    check_throws<zc::CommError>([&] { rig->barrier(); }, {"rank 2 has left", "to arrive at barrier()"});
    rig.reset();
    if (comm.rank() == 1) follower_ended.count_down();
  };
  zc::run_on_threads(3, body);
}

TEST_CASE("a rank that returns too early is an error") {
  const auto body = [](Rig& rig) {
    if (rig.rank() != victim) rig.step();
  };
  check_throws<zc::CommError>([&] { run(usual_composition(), sized_model({4}), {.ranks = 2}, body); },
                              {"rank 1 has left", "to arrive at step()"});
}

TEST_CASE("threads that leave normally cause no error") {
  for (int stage = 0; stage <= 3; ++stage) {
    zc::run_on_threads(3, [&](zc::ThreadComm comm) {
      leave_while_others_lag(maker(comm), usual_composition(), busy_setup(3, {.stage = stage}));
    });
  }
}

TEST_CASE("two optimizers on the same threads keep their messages apart") {
  zc::run_on_threads(3, [](zc::ThreadComm comm) { train_two_at_once(maker(comm), usual_composition(), 3); });
}

TEST_CASE("after a CommError every call throws it again, and handles can still be dropped") {
  run(usual_composition(), sized_model({4, 4}, true), {.ranks = 2, .plan = {.stage = 3}}, [](Rig& rig) {
    const Rig::Weights weights = rig.gather(0);
    if (rig.rank() == victim) return;
    const Rig::Pass pass = rig.begin_pass();
    const Rig::Gradients gradients = pass.open(0);
    CHECK_THROWS_AS(rig.barrier(), zc::CommError);

    const Values values(4, 1);
    const std::vector<std::function<void()>> calls{[&] { static_cast<void>(rig.gather(0)); },
                                                   [&] { static_cast<void>(rig.begin_pass()); },
                                                   [&] { static_cast<void>(pass.open(1)); },
                                                   [&] { gradients.give(0, values, By::add); },
                                                   [&] { gradients.give(0, values, By::view); },
                                                   [&] { gradients.mark_unused(0); },
                                                   [&] { gradients.commit(); },
                                                   [&] { pass.finish(); },
                                                   [&] { rig.step(); },
                                                   [&] { static_cast<void>(rig.prepare_step()); },
                                                   [&] { rig.discard_gradients(); },
                                                   [&] { rig.set_frozen(0, true); },
                                                   [&] { static_cast<void>(rig.read(0)); },
                                                   [&] { rig.write(0, values); },
                                                   [&] { rig.barrier(); }};
    for (std::size_t call = 0; call < calls.size(); ++call) {
      CAPTURE(call);
      check_throws<zc::CommError>(calls[call], {"must be destroyed", "rank 1 has left"});
    }
  });
}

Setup impatient_setup() {
  Setup setup{.ranks = 2, .plan = {.stage = 3}};
  setup.options.timeout = 1s;
  return setup;
}

TEST_CASE("the timeout starts again at each request served") {
  run(usual_composition(), sized_model({300}), impatient_setup(), [](Rig& rig) {
    for (int token = 0; token < 15 && rig.rank() == 0; ++token) {
      std::this_thread::sleep_for(100ms);
      static_cast<void>(rig.gather(0));
    }
    CHECK_NOTHROW(rig.step());
  });
}

TEST_CASE("a barrier's longer timeout covers all that it serves, and ends with it") {
  Setup setup = impatient_setup();
  setup.on_event = [](const zc::Event& event, bool beginning) {
    if (event.rank == 0 && beginning) std::this_thread::sleep_for(1200ms);
  };
  setup.options.overlap = false;
  std::latch timed_out(1);
  run(usual_composition(), sized_model({300}), setup, [&](Rig& rig) {
    if (rig.rank() == 0) {
      std::this_thread::sleep_for(1200ms);
      static_cast<void>(rig.gather(0));
    }
    CHECK_NOTHROW(rig.barrier(60s));
    if (rig.rank() == 0) return timed_out.wait();
    check_throws<zc::CommError>([&] { rig.barrier(); }, {"timed out after 1 s"});
    timed_out.count_down();
  });
}

TEST_CASE("a barrier's shorter timeout holds too") {
  std::latch timed_out(1);
  run(usual_composition(), sized_model({4}), {.ranks = 2}, [&](Rig& rig) {
    if (rig.rank() == victim) return timed_out.wait();
    check_throws([&] { rig.barrier(0s); }, {"the timeout is 0 s"});
    check_throws<zc::CommError>([&] { rig.barrier(50ms); },
                                {"timed out after 0.05 s, waiting for rank 1 to arrive at barrier()"});
    timed_out.count_down();
  });
}

}  // namespace
}  // namespace harness
