#include "cuda/stand_in/machine.hpp"
#include "cuda/trainer.cuh"
#include "support/doctest.hpp"

namespace {

namespace zc = zerocore;

constexpr mlp::Sizes tiny{.context = 2, .width = 8, .hidden = 12, .blocks = 2, .batch = 10};

TEST_CASE("the cuBLAS example learns a text on two GPUs") {
  const stand_in::Machine machine;
  int bits = 0;
  SUBCASE("with exact transfers") {}
  SUBCASE("with quantised ones") { bits = 8; }
  zc::run_on_threads(2, [&](zc::ThreadComm comm) {
    cudaSetDevice(comm.rank());
    mlp::Trainer trainer(tiny, 3, zc::NcclComm(comm), bits, bits);
    const char* const text = comm.rank() == 0 ? "hello, world" : "ZeRO SHARDS!";
    CHECK(trainer.step(text, 0.03).loss == doctest::Approx(std::log(256)).epsilon(0.02));
    for (int step = 0; step < 25; ++step) trainer.step(text, 0.03);
    CHECK(trainer.step(text, 0.03).loss < 0.5);
  });
}

TEST_CASE("in the cuBLAS example, each parameter's gradient alone predicts how far the loss falls") {
  const stand_in::Machine machine;
  mlp::Trainer trainer(tiny, 0, zc::NcclComm(zc::SingleRank()));
  auto& optimizer = trainer.optimizer();
  constexpr const char* text = "hello, world";
  for (int step = 0; step < 5; ++step) trainer.step(text, 0.03);

  // Without momentum, and with an eps that dwarfs the gradient, AdamW is gradient descent at the rate lr / eps.
  constexpr double eps = 1e4;
  optimizer.group(0) = {.beta1 = 0, .eps = eps, .weight_decay = 0};
  const std::size_t count = optimizer.manifest().parameter_count();
  for (std::size_t moving = 0; moving < count; ++moving) {
    for (std::size_t p = 0; p < count; ++p)
      p == moving ? optimizer.unfreeze(zc::ParamId(p)) : optimizer.freeze(zc::ParamId(p));
    const double norm = trainer.step(text, 0).result.grad_norm();
    constexpr double fall = 0.03;
    const double before = trainer.step(text, eps * fall / (norm * std::min(norm, 1.0))).loss;  // clipped at 1
    CHECK((before - trainer.step(text, 0).loss) / fall == doctest::Approx(1).epsilon(0.1));
  }
}

}  // namespace
