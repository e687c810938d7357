// Shows that the stand-in bites on the real engine.
#include <set>
#include <utility>

#include <zerocore/optimizer_base.hpp>

#include "cuda/workloads.hpp"

namespace gpus {
namespace {

/// A few steps in which no value is checked, so that only the stand-in can object. Each gradient is its weight, which
/// makes the model read weights without waiting for them.
void use_every_queue() {
  for (const harness::Setup& setup : {harness::Setup{1, {.stage = 3}}, harness::Setup{2, {.stage = 2}}}) {
    harness::run(composition({Placement::restless}), tower(4, 300), setup, [](harness::Rig& rig) {
      for (int step = 0; step < 4; ++step) {
        const auto pass = rig.begin_pass();
        for (std::size_t turn = 0; turn < 8; ++turn) {
          const zc::ParamId param(turn % 4);
          const auto gradients = pass.open(turn % 4);
          gradients.handle->add(param, rig.gather(turn % 4).handle->view<zc::bf16>(param));
          gradients.commit();
        }
        pass.finish();
        rig.step();
        rig.write(0, rig.read(1));
        static_cast<void>(rig.read(0));
      }
    });
  }
}

TEST_CASE("the stand-in notices when any one stream stops waiting for any other") {
  std::set<std::pair<int, int>> pairs;
  {
    stand_in::Machine machine({.schedule = stand_in::Schedule::stubborn});
    machine.lose_waits([&](stand_in::Wait wait) {
      pairs.emplace(wait.waiting_stream, wait.awaited_stream);
      return false;
    });
    use_every_queue();
  }
  CHECK(pairs.size() >= 10);  // of the twelve that four streams make
  for (const auto& pair : pairs) {
    stand_in::Machine machine({.schedule = stand_in::Schedule::stubborn});
    machine.lose_waits(
        [&](stand_in::Wait wait) { return std::pair(wait.waiting_stream, wait.awaited_stream) == pair; });
    use_every_queue();
    CHECK_MESSAGE(!machine.take_violations().empty(), "stream ", pair.first, " need not wait for ", pair.second);
  }
}

}  // namespace
}  // namespace gpus
