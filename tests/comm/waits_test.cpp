#include <zerocore/runtime.hpp>

#include "engine/fixtures.hpp"
#include "support/described.hpp"
#include "support/doctest.hpp"

namespace harness {
namespace {

/// Counts the exchanges that carry neither weights nor gradients.
struct CountingComm : zc::ThreadComm {
  int* small;

  [[nodiscard]] Transfer start(const zc::Exchange& exchange) {
    *small += !exchange.sends.empty() && exchange.sends.front().bytes < 256 ? 1 : 0;
    return ThreadComm::start(exchange);
  }
};

TEST_CASE("a step takes two exchanges of agreement, or three if sums and weights both travel in it") {
  struct Case {
    zc::Config config;
    int exchanges;
  };
  for (const Case& each : {Case{{.stage = 0}, 2}, Case{{.stage = 2}, 2}, Case{{.stage = 3}, 2}, Case{{.stage = 1}, 3},
                           Case{{.stage = 3, .shards = 2}, 3}, Case{{.stage = 1, .options = {.defer_update = true}}, 2},
                           Case{{.stage = 3, .options = {.defer_update = true}}, 1}}) {
    zc::run_on_threads(4, [&](const zc::ThreadComm& comm) {
      const Description description = sized_model({4096, 4096});
      DescribedModel model{description};
      int small = 0;
      zc::AnyOptimizer optimizer(model, each.config, CountingComm{comm, &small});
      zc::Pass pass = optimizer.begin_pass();
      zc::Gradients open = pass.open(zc::UnitId(0));
      if (comm.rank() == 1) open.view<zc::bf16>(zc::ParamId(0))[4095] = zc::bf16(8);  // and no rank uses the other
      open.commit();
      pass.finish();
      small = 0;
      CHECK(optimizer.step().grad_norm() == 2);
      CHECK_MESSAGE(small == each.exchanges, "stage ", each.config.stage);
    });
  }
}

TEST_CASE(
    "with more parameters than a round has room for, or more ranks than hear from each other, all learn which were "
    "used") {
  for (const auto& [ranks, params] : {std::pair(2, 33'000U), {19, 70U}}) {
    Description description = sized_model(std::vector<std::int64_t>(params, 0));
    zc::run_on_threads(ranks, [&, count = params](const zc::ThreadComm& comm) {
      DescribedModel model{description};
      zc::AnyOptimizer optimizer(model, {.options = {.threads = 1}}, comm);
      zc::Pass pass = optimizer.begin_pass();
      zc::Gradients open = pass.open(zc::UnitId(0));
      static_cast<void>(open.view<zc::bf16>(zc::ParamId(count - 1 - static_cast<std::size_t>(comm.rank()))));
      open.commit();
      pass.finish();
      CHECK(std::ssize(optimizer.step().without_gradient()) == std::int64_t{count} - comm.size());
    });
  }
}

}  // namespace
}  // namespace harness
