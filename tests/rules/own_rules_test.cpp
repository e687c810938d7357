// Rules that users write: the conformance checks, and the examples in training.
#include <zerocore/testing.hpp>

#include "checkpoint/files.hpp"
#include "policies/damped_sign.hpp"
#include "policies/stable_adamw.hpp"
#include "rules/on_host.hpp"

namespace rules {
namespace {

#define CHECK_FAULT(call, words) CHECK_THROWS_WITH_AS(call, doctest::Contains(words), zc::testing::NonConforming)

TEST_CASE("the built-in and the example rules conform") {
  CHECK_NOTHROW(zc::testing::check_layerwise_rule(zc::Lamb{}));
  CHECK_NOTHROW(zc::testing::check_layerwise_rule(StableAdamW{}));
  CHECK_NOTHROW(zc::testing::check_matrix_rule(zc::Muon{}));
  CHECK_NOTHROW(zc::testing::check_matrix_rule(zc::NorMuon{}));
  CHECK_NOTHROW(zc::testing::check_matrix_rule(DampedSign{}));
}

struct DividesByZero : zc::Lamb {
  static void adjust(Coefficients& c, const zc::ParamNorms& norms) {
    c.step_size *= static_cast<float>(norms.l2[0] / norms.l2[1]);
  }
};

struct ForgetsATerm : zc::Lamb {
  static constexpr std::size_t norm_count = 3;
};

struct LooksAtNeighbours : zc::Muon {
  template <class V>
  static V direction(const Coefficients&, zc::UpdateBlock<V, 1>& block) {
    return block.gradient * largest_magnitude(block.gradient);
  }
};

/// Its transform is given at run time.
struct Transforming : zc::Muon {
  std::function<zc::Matrices(zc::MatrixWork&, const zc::Matrices&)> work;

  [[nodiscard]] zc::Matrices transform(const Hyper&, zc::MatrixWork& on, const zc::Matrices& x) const {
    return work(on, x);
  }
};

TEST_CASE("the checks find a layer-wise or matrix rule's faults") {
  using zc::testing::check_layerwise_rule, zc::testing::check_matrix_rule;
  CHECK_FAULT(check_layerwise_rule(DividesByZero{}), "nan");
  CHECK_FAULT(check_layerwise_rule(ForgetsATerm{}), "the rule gives nan");
  CHECK_FAULT(check_matrix_rule(LooksAtNeighbours{}), "depends on its neighbours");
  const auto check = [](const decltype(Transforming::work)& work) {
    check_matrix_rule(Transforming{{}, work}, {.weight_decay = 0});
  };
  CHECK_NOTHROW(check([](auto&, const auto& x) { return x; }));
  CHECK_FAULT(check([](auto&, const auto& x) { return x.transposed(); }), "returned a matrix of 24 x 16");
  CHECK_FAULT(check([](auto& work, const auto& x) { return work.scratch(x.rows(), x.columns()); }), "nan");
  CHECK_FAULT(check([](auto& work, const auto& x) { return static_cast<void>(work.scratch(x.rows(), x.rows())), x; }),
              "48 x 48");
  CHECK_FAULT(check([](auto& work, const auto& x) { return work.normalize_rows(x, {0.5, 0}), x; }), "no row_moment");
  CHECK_FAULT(check([](auto& work, const auto& x) { return work.normalize(x, -1, 0), x; }), "did not descend");
  CHECK_FAULT(check([](auto& work, const auto& x) { return work.multiply(x, x, x, {}), x; }),
              "multiplies 16 x 24 by 16 x 24");
  CHECK_FAULT(
      check([](auto& work, const auto& x) { return work.multiply(x, work.scratch(x.rows(), x.rows()), x, {}), x; }),
      "over one of its factors");
  CHECK_FAULT(check([](auto& work, const auto& x) -> zc::Matrices {
                for (;;) static_cast<void>(work.scratch(1, x.rows()));
              }),
              "more scratch than its scratch_count");
}

/// It counts in a field, as the example does not.
struct CountingSign : DampedSign {
  std::int64_t count = 0;

  void fields(zc::Fields& list) { list.add("count", count); }
};

TEST_CASE("the example rules train together across shards, and a rule's own state is saved") {
  using Own = zc::PerGroup<CountingSign, StableAdamW>;
  using P = OnThreads<zc::Precision<float>, zc::Update<Own>>;
  Problem problem{{{"matrix", {20, 30}}, {"bias", {500}, 1}}};
  const zc::Options<Own::Hyper> options{
      .groups = {DampedSign::Hyper{.lr = 0.1}, StableAdamW::Hyper{{.lr = 0.1, .weight_decay = 0}}},
      .fp32_matrices = true};
  const checkpoint_test::Scratch folder;
  zc::run_on_threads(3, [&](const zc::ThreadComm& comm) {
    zc::ShardedOptimizer<Problem, P> opt(problem, options, comm, Own({{}, 7}, {}));
    const auto root_mean_square_move = [&](std::size_t p, int step, double factor) {
      const Values before = opt.read(zc::ParamId(p));
      hand_over(opt, problem, step);
      opt.step({.gradient_factor = factor});
      Exact change(before.begin(), before.end());
      std::ranges::transform(change, opt.read(zc::ParamId(p)), change.begin(), std::minus());
      return norm_of(change) / std::sqrt(static_cast<double>(change.size()));
    };
    CHECK(root_mean_square_move(0, 1, 1) == doctest::Approx(0.1));
    // A gradient that dwarfs the first has sqrt(1 + beta2) times its root, and a mean of 1 / (1 + beta1) of itself.
    CHECK(root_mean_square_move(1, 2, 1e6) == doctest::Approx(0.1 / 1.9).epsilon(0.01).scale(0));

    zc::save(opt, folder.path());
    zc::ShardedOptimizer<Problem, P> resumed(problem, options, comm);
    zc::load(resumed, folder.path());
    CHECK(std::get<CountingSign>(resumed.policy<Own>().rules).count == 7);
  });
}

}  // namespace
}  // namespace rules
