// Steps whose results are not read, and steps in a graph. It runs on the stand-in and on real GPUs.
#include <stdexcept>
#include <thread>

#include "cuda/steady_run.hpp"

namespace gpus {
namespace {

using harness::check_throws;
using harness::Setup;

TEST_CASE("steps whose results are read late train as the reference does, through overflows and changing rates") {
  for (Setup setup : steady_setups()) {
    setup.scaling = {.initial = 4, .min = 4};
    run_steadily(harness::mixed_model(), setup, [&](SteadyRun& run) {
      for (int step = 0; step < 12; ++step) {
        run.set_rate(0.01 * (1 + step % 3));
        const auto unused = [step](int, std::size_t unit) { return step != 9 || unit != 1; };
        run.step(unused, step % 5 == 3 ? harness::poison(setup.ranks - 1, 1, harness::not_a_number) : nullptr);
        if (step == 6 && run.comm.rank() == 0) run.check_results();  // One rank alone makes all take an ordinary step.
      }
      run.check();
    });
  }
}

TEST_CASE("a rank may leave the order that all have kept to, anywhere, and all may evaluate between steps") {
  for (const Setup& setup : steady_setups()) {
    if (setup.ranks == 1 || setup.plan.stage < 2) continue;
    run_steadily(harness::mixed_model(), setup, [](SteadyRun& run) {
      for (const std::size_t skipped : {0U, 1U, 3U}) {
        for (int step = 0; step < 3; ++step) run.step();
        run.step([=](int rank, std::size_t unit) { return rank != 1 || unit != skipped; });
      }
      for (const bool alone : {false, true}) {
        for (int step = 0; step < 3; ++step) run.step();
        run.forward();
        if (!alone || run.comm.rank() == 0) run.forward();
        run.optimizer().barrier();
      }
      run.check();
    });
  }
}

TEST_CASE("a queued step's result can be read on another thread, and after its optimizer has gone") {
  run_steadily(harness::mixed_model(), harness::busy_setup(1, {.stage = 2}), [](SteadyRun& run) {
    for (int step = 0; step < 3; ++step) run.step();
    std::thread([&] { run.check_results(); }).join();
    for (int step = 0; step < 3; ++step) run.step();
    run.destroy();
    run.check_results();
  });
}

TEST_CASE("unread steps still end in an error: at skip_limit itself, and soon after a weight is no longer finite") {
  const harness::Description model = harness::sized_model({300, 200}, true);
  Setup setup{2, {.stage = 2}};
  run_steadily(model, setup, [](SteadyRun& run) {
    const auto overflow = [&] { run.step({}, harness::poison(1, 0, harness::infinity)); };
    for (int step = 0; step < 3; ++step) run.step();
    for (int step = 1; step < 10; ++step) overflow();
    check_throws<zc::TrainingStalled>(overflow, {"10 steps in a row", "'p0'"});
  });
  run_steadily(model, setup, [](SteadyRun& run) {
    for (int step = 0; step < 3; ++step) run.step();
    run.optimizer().set_learning_rate(1e38);
    run.optimizer().set_setting(0, "weight_decay", 1e30);
    const auto go_on = [&] {
      for (int step = 0; step < 11; ++step) run.step();
    };
    check_throws<zc::TrainingStalled>(go_on, {"an earlier step", "'p0'"});
    CHECK(run.optimizer().applied_steps() == 4);
  });
}

TEST_CASE("a whole step is captured and replayed, with an overflow that lowers the scale, between ordinary steps") {
  for (Setup setup : steady_setups()) {
    setup.scaling = {.initial = 8, .interval = 4};
    run_steadily(harness::mixed_model(), setup, [&](SteadyRun& run) {
      const auto seen = zc::detail::gpu::reserve_workspace(zc::Memory::device, sizeof(float));
      zc::CapturedStep step = run.capture([&](const float* loss_scale) {
        CHECK(cudaMemcpyAsync(seen.get(), loss_scale, sizeof(float), cudaMemcpyDefault, run.stream.get()) ==
              cudaSuccess);
      });
      CHECK(run.optimizer().applied_steps() == 0);
      for (int turn = 0; turn < 12; ++turn) {
        run.set_rate(0.01 * (1 + turn % 3));
        run.feed({}, turn == 2 ? harness::poison(0, 1, harness::infinity) : nullptr);
        run.expect(step.replay(turn % 2 == 0 ? 1 : 0.5), turn % 2 == 0 ? 1 : 0.5);
        if (turn == 9) run.step();
        if (turn != 4) continue;
        float scale = 0;
        run.stream.download(std::as_writable_bytes(std::span(&scale, 1)), seen.get());
        CHECK(scale == 4);
      }
      run.check();
    });
  }
}

TEST_CASE("a graph may have launches with more rows than fit in their arguments") {
  run_steadily(harness::sized_model(std::vector<std::int64_t>(60, 3)), harness::busy_setup(1, {}), [](SteadyRun& run) {
    zc::CapturedStep step = run.capture();
    for (int turn = 0; turn < 3; ++turn) {
      run.feed();
      run.expect(step.replay());
    }
    run.check();
  });
}

TEST_CASE("replays that stall, or whose ranks have different rates, end in an error on all ranks") {
  const harness::Description model = harness::sized_model({300, 200}, true);
  const auto replay = [](SteadyRun& run, zc::CapturedStep& step, int times, const harness::Twin::Edit& edit) {
    for (int turn = 0; turn < times; ++turn) {
      run.feed({}, edit);
      step.replay();
    }
  };
  run_steadily(model, {2, {.stage = 3}}, [&](SteadyRun& run) {
    zc::CapturedStep step = run.capture();
    check_throws<zc::TrainingStalled>([&] { replay(run, step, 18, harness::poison(1, 1, harness::not_a_number)); },
                                      {"in a row", "'p1'", "NaN"});
    run.optimizer().set_learning_rate(0.01 * (1 + run.comm.rank()));
    check_throws([&] { replay(run, step, 9, {}); }, {"was discarded", "rank 1 had other settings"});
    CHECK(run.optimizer().applied_steps() == 0);
    run.optimizer().set_learning_rate(0.01);
    CHECK(step.replay().applied());
  });
}

TEST_CASE("what a graph could not repeat is refused on all ranks, and training goes on") {
  Setup setup = harness::busy_setup(2, {.stage = 3});
  setup.scaling = {.initial = 8};
  run_steadily(harness::mixed_model(), setup, [](SteadyRun& run) {
    zc::OptimizerBase& optimizer = run.optimizer();
    const auto capture = [&](const std::function<void(const float*)>& also) { static_cast<void>(run.capture(also)); };
    check_throws([&] { capture([&](const float*) { static_cast<void>(optimizer.loss_scale()); }); },
                 {"loss_scale() cannot be captured"});
    check_throws([&] { capture([&](const float*) { static_cast<void>(optimizer.read(zc::ParamId(0))); }); },
                 {"read('embed') cannot be captured"});
    check_throws([&] { static_cast<void>(optimizer.capture_step([&](const float*) { run.backward(); })); },
                 {"must end with step()"});
    const auto read_result = [&](const float*) {
      run.backward();
      static_cast<void>(optimizer.step().applied());
    };
    check_throws([&] { static_cast<void>(optimizer.capture_step(read_result)); }, {"has no result"});
    const auto fail_on_one = [&](const float*) {
      if (run.comm.rank() == 1) throw std::runtime_error("no data");
    };
    check_throws<std::runtime_error>([&] { capture(fail_on_one); }, {"no data"});
    run.step();

    zc::CapturedStep step = run.capture();
    optimizer.freeze(zc::ParamId(0));
    check_throws([&] { step.replay(); }, {"other parameters frozen"});
    optimizer.unfreeze(zc::ParamId(0));
    optimizer.sleep();
    optimizer.wake();
    check_throws([&] { step.replay(); }, {"before sleep()"});
    run.step();
    run.check();
  });
  harness::run(composition({Placement::cpu}), harness::sized_model({8}), {}, [](harness::Rig& rig) {
    check_throws([&] { static_cast<void>(rig.optimizer().capture_step([](const float*) {})); }, {"CudaPlacement"});
  });
}

}  // namespace
}  // namespace gpus
