#include <atomic>
#include <chrono>
#include <thread>

#include "engine/fixtures.hpp"

namespace harness {
namespace {

bool own_expert(int rank, std::size_t param) { return static_cast<std::size_t>(rank) == param; }

TEST_CASE("two ranks that use different experts of one size each give theirs half a gradient") {
  for_each_stage({2}, [](const Composition& composition, Setup& setup) {
    run_twins(composition, sized_model({256, 256}, true), setup, [](Twin& twin) {
      for (int step = 0; step < 2; ++step) {
        twin.pass(own_expert,
                  [](int rank, std::size_t, Values& gradient) { gradient.assign(256, rank == 0 ? 2 : -6); });
        const zc::StepResult result = twin.step({.diagnostics = true});
        CHECK(result.grad_norm(zc::ParamId(0)) == 16 * 1);
        CHECK(result.grad_norm(zc::ParamId(1)) == 16 * 3);
      }
    });
  });
}

TEST_CASE("ranks may make different numbers of passes, or none") {
  for_each_stage({3}, [](const Composition& composition, Setup& setup) {
    run(composition, sized_model({1, 1}, true), setup, [](Rig& rig) {
      for (int pass = 0; pass < 2 * rig.rank(); ++pass) rig.give(static_cast<std::size_t>(rig.rank() - 1), Values{3});
      const zc::StepResult result = rig.step({.diagnostics = true});
      CHECK(result.grad_norm(zc::ParamId(0)) == 2);
      CHECK(result.grad_norm(zc::ParamId(1)) == 4);
    });
  });
}

TEST_CASE("one rank generates text while the others wait in a barrier") {
  for_each_stage({3}, [](const Composition& composition, Setup& setup) {
    run_twins(composition, mixed_model(), setup, [&](Twin& twin) {
      twin.pass();
      twin.step();
      for (std::size_t token = 0; token < 20 && twin.rig.rank() == 0; ++token) {
        const std::size_t p = token % 8;
        CHECK(weight_difference(twin.rig.weights(p), twin.reference, p, composition.tolerance) == "");
      }
      twin.rig.barrier();
      twin.pass();
      twin.step();
    });
  });
}

TEST_CASE("the wait in a barrier starts again with each request that it serves") {
  run(compositions().front(), sized_model({300}), busy_setup(2, {.stage = 3}), [](Rig& rig) {
    for (int token = 0; token < 25 && rig.rank() == 0; ++token) {
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
      static_cast<void>(rig.gather(0));
    }
    CHECK_NOTHROW(rig.barrier(zc::Seconds(2)));
  });
}

/// A collective of the user's own, which serves no one.
class OwnCollective {
 public:
  bool join(int ranks) {
    const int everyone = (arrivals_++ / ranks + 1) * ranks;
    return zc::detail::poll_until(zc::Seconds(30), [&] { return arrivals_ >= everyone; });
  }

 private:
  std::atomic<int> arrivals_ = 0;
};

TEST_CASE("ranks that make the same calls can run their own collectives between any two") {
  for_each_stage({3}, [](const Composition& composition, Setup& setup) {
    OwnCollective all_reduce;
    run(composition, sized_model({400, 400, 400}, true), setup, [&](Rig& rig) {
      for (int step = 0; step < 2; ++step) {  // the second one prefetches
        const Rig::Pass pass = rig.begin_pass();
        for (std::size_t unit = 0; unit < 3; ++unit) {
          const Rig::Weights weights = rig.gather(unit);
          REQUIRE(all_reduce.join(3));
          const Rig::Gradients gradients = pass.open(unit);
          gradients.give(unit, Values(400, 1));
          gradients.commit();
          REQUIRE(all_reduce.join(3));
        }
        pass.finish();
        REQUIRE(all_reduce.join(3));
        CHECK(rig.step().applied());
      }
    });
  });
}

TEST_CASE("ranks that made different calls can run their own collective after a barrier") {
  for_each_stage({2}, [](const Composition& composition, Setup& setup) {
    OwnCollective all_reduce;
    run_twins(composition, sized_model({256, 256}, true), setup, [&](Twin& twin) {
      for (int layer = 0; layer < 3 * twin.rig.rank(); ++layer) static_cast<void>(twin.rig.gather(1));
      twin.rig.barrier();
      REQUIRE(all_reduce.join(2));
      twin.pass(own_expert);
      CHECK(twin.step().applied());
    });
  });
}

TEST_CASE("ranks at different meetings are all told where each is, and lose no gradient") {
  run_twins(compositions().front(), sized_model({200, 200}), busy_setup(3, {.stage = 3}), [](Twin& twin) {
    Rig& rig = twin.rig;
    const bool odd = rig.rank() == 2;
    check_throws([&] { rig.write(odd ? 1 : 0, Values(200)); },
                 {"rank 0 is at write('p0')", "rank 2 is at write('p1')"});
    check_throws([&] { rig.write(0, Values(200, odd ? 1 : 0)); }, {"the values for write('p0')", "rank 2"});
    twin.pass();
    check_throws([&] { odd ? rig.barrier() : void(rig.step()); }, {"rank 0 is at step()", "rank 2 is at barrier()"});
    check_throws([&] { static_cast<void>(rig.read(odd ? 1 : 0)); }, {"read('p0')", "read('p1')"});
    CHECK(twin.step().applied());
  });
}

void check_refused(const std::function<void(Description&, Setup&)>& alter_rank_2,
                   std::initializer_list<std::string_view> words) {
  const Composition& composition = compositions().front();
  composition.launch(3, [&](zc::ThreadComm comm) {
    Description model = mixed_model();
    Setup setup = busy_setup(3, {.stage = 3, .parameters_per_cut = 2});
    model.tensors.push_back({.name = "extra", .shape = {9}, .unit = 3});
    setup.scaling.max = 64;
    if (comm.rank() == 2) alter_rank_2(model, setup);
    check_throws([&] { composition.make(composition, model, setup, comm); }, words);
  });
}

TEST_CASE("ranks that are built differently are all told the first difference") {
  check_refused([](Description& m, Setup&) { m.tensors[0].shape = {19, 37}; }, {"rank 2", "'embed'", "37", "19"});
  check_refused([](Description& m, Setup&) { m.tensors[1].name = m.tensors[4].name + "2"; }, {"'weight'", "'bias2'"});
  check_refused([](Description& m, Setup&) { m.tensors.pop_back(); }, {"'extra'", "8 parameters"});
  check_refused([](Description& m, Setup&) { m.tensors[0].aliases.clear(); }, {"alias 'head'"});
  check_refused([](Description& m, Setup&) { m.tensors[4].trainable = false; }, {"'bias'", "trainable"});
  check_refused([](Description& m, Setup&) { m.tensors[4].unit = 2; }, {"'bias'", "'unit2'"});
  check_refused([](Description&, Setup& s) { s.options.groups[1].lr = 0.5; }, {"lr of group 1 is 0.05", "is 0.5"});
  check_refused([](Description&, Setup& s) { s.options.max_grad_norm = 1; }, {"max_grad_norm is unset", "is 1"});
  check_refused([](Description&, Setup& s) { s.options.chunk_bytes = 512; }, {"chunk_bytes is 512"});
  check_refused([](Description&, Setup& s) { s.options.skip_limit = 3; }, {"skip_limit is 3"});
  check_refused([](Description&, Setup& s) { s.scaling.initial = 4; }, {"loss scale is 4"});
  check_refused([](Description&, Setup& s) { s.scaling.interval = 7; }, {"interval is 7"});
  check_refused([](Description&, Setup& s) { s.plan = {.stage = 2}; }, {"stage 3", "stage 2"});
  check_refused([](Description&, Setup& s) { s.plan.parameters_per_cut = 3; }, {"'last' is in slice 1", "slice 0"});
  check_refused([](Description& m, Setup&) { m.tensors[1].name = "embed"; }, {"duplicate parameter name 'embed'"});
}

TEST_CASE("ranks that step with different settings are all told, and nothing is applied") {
  for_each_stage({2}, [](const Composition& composition, Setup& setup) {
    run_twins(composition, mixed_model(), setup, [&](Twin& twin) {
      Rig& rig = twin.rig;
      const bool odd = rig.rank() == 1;
      const auto refused = [&](const std::function<void()>& step, std::string_view words) {
        twin.pass();
        check_throws(step, {"the ranks disagree", words});
        twin.reference.step(Reference::Ending::discard);
        rig.set_group(0, setup.options.groups[0]);
      };
      if (odd) rig.set_group(0, {.lr = 0.5});
      refused([&] { rig.step(); }, "on rank 1 lr of group 0 is 0.5");
      refused([&] { rig.step({.gradient_factor = odd ? 2.0 : 1.0}); }, "gradient factor is 2");
      refused(
          [&] {
            const Rig::PreparedStep prepared = rig.prepare_step();
            if (odd) rig.set_group(0, {.lr = 0.25});
            prepared.apply();
          },
          "lr of group 0 is 0.25");
      rig.set_frozen(1, odd);
      refused([&] { rig.step(); }, "'weight' is frozen");
      rig.set_frozen(1, false);

      twin.pass();
      CHECK(twin.step().applied());
    });
  });
}

}  // namespace
}  // namespace harness
