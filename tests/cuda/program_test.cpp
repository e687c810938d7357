// The default optimizer in a program that makes CUDA calls of its own. It runs on the stand-in and on real GPUs, where
// it is also the proof that a user's file compiles at -O2 without a warning.
#include <algorithm>
#include <memory>
#include <thread>
#include <vector>

#include <zerocore/cuda.cuh>
#include <zerocore/nccl.hpp>

#include "cuda/gpus.hpp"
#include "support/doctest.hpp"

namespace program {

using zc::detail::check_cuda;

constexpr std::size_t size = 4096;

struct Net {
  static void describe(zc::Manifest& manifest) { manifest.add(manifest.add_unit("layer"), {"weight", {size}}); }
  static void initialize(zc::ParamId, std::int64_t, std::span<float> out) { std::ranges::fill(out, 1.0F); }
};

using Optimizer = zc::ShardedOptimizer<Net, zc::Policies<zc::Device<zc::CudaDevice>>>;

/// Every element's gradient is 0x3f3f in bf16.
void backward(Optimizer& optimizer, cudaStream_t stream) {
  zc::Pass pass = optimizer.begin_pass();
  zc::Gradients gradients = pass.open(zc::UnitId(0));
  const std::span<zc::bf16> view = gradients.view<zc::bf16>(zc::ParamId(0));
  check_cuda(cudaMemsetAsync(view.data(), 0x3f, view.size_bytes(), stream), "writing a gradient");
  gradients.commit();
  pass.finish();
}
constexpr double norm_of_a_pass = 64 * 0x1.7ep-1;

float last_weight(Optimizer& optimizer, cudaStream_t stream) {
  const zc::Weights weights = optimizer.gather(zc::UnitId(0));
  zc::bf16 weight{};
  check_cuda(cudaMemcpyAsync(&weight, &weights.view<zc::bf16>(zc::ParamId(0)).back(), sizeof weight, cudaMemcpyDefault,
                             stream),
             "reading a weight");
  check_cuda(cudaStreamSynchronize(stream), "reading a weight");
  return static_cast<float>(weight);
}

/// With a constant gradient, each step of AdamW takes the rate off a weight.
const Optimizer::Options quarter_steps{.groups = {{.lr = 0.25, .weight_decay = 0}}};

TEST_CASE("an error that the user's own call left does not stop the optimizer, and is still there for the user") {
  gpus::launch(1, [](const zc::ThreadComm&) {
    Net net;
    void* too_much = nullptr;
    REQUIRE(cudaMalloc(&too_much, std::size_t{1} << 60) == cudaErrorMemoryAllocation);
    Optimizer optimizer(net, quarter_steps);
    backward(optimizer, cudaStreamLegacy);
    CHECK(optimizer.step().applied());
    CHECK(last_weight(optimizer, cudaStreamLegacy) == 0.75F);
    CHECK(cudaGetLastError() == cudaErrorMemoryAllocation);
  });
}

TEST_CASE("with cudaStreamPerThread, passes, steps and gathers may each come from a thread of their own") {
  for (int schedule = 0; schedule < 8; ++schedule) {
    gpus::launch(1, [](const zc::ThreadComm&) {
      Net net;
      Optimizer optimizer(net, quarter_steps, zc::CudaDevice({.stream = cudaStreamPerThread}));
      for (const float expected : {0.75F, 0.5F}) {
        for (int pass = 0; pass < 2; ++pass) std::thread([&] { backward(optimizer, cudaStreamPerThread); }).join();
        std::thread([&] { CHECK(optimizer.step().grad_norm() == 2 * norm_of_a_pass); }).join();
        std::thread([&] { CHECK(last_weight(optimizer, cudaStreamPerThread) == expected); }).join();
      }
    });
  }
}

}  // namespace program
