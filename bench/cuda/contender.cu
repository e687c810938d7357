// zerocore's entry in the race on a GPU: cuda_contender VARIANT FOLDER. See bench/peers/race.py.
#include <filesystem>
#include <stdexcept>
#include <string>
#include <zerocore/cuda.cuh>

#include "bench/peers/protocol.hpp"
#include "bench/ratio.hpp"

namespace {

namespace zc = zerocore;

struct Net {
  static void describe(zc::Manifest& manifest) { manifest.add(manifest.add_unit("unit"), {"weight", {1 << 27}}); }
  static void initialize(zc::ParamId, std::int64_t, std::span<float> out) { std::ranges::fill(out, 0.02F); }
};

void require(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

template <class Sum>
void compete(const std::filesystem::path& folder) {
  Net net;
  zc::ShardedOptimizer<Net, zc::Policies<zc::Precision<zc::bf16, Sum>, zc::Device<zc::CudaDevice>>> optimizer(
      net, {.max_grad_norm = 1.0});
  bench::serve(folder, 0, [&](const std::string&) {
    zc::Pass pass = optimizer.begin_pass();
    zc::Gradients gradients = pass.open(zc::UnitId(0));
    const std::span<zc::bf16> view = gradients.view<zc::bf16>(zc::ParamId(0));
    require(cudaMemset(view.data(), 0x3a, view.size_bytes()));  // about 0.0007 in each element
    require(cudaDeviceSynchronize());
    return bench::Reply{bench::seconds_of([&] {
      gradients.commit();
      pass.finish();
      if (!optimizer.step().applied()) throw std::runtime_error("a step was skipped, so its time means nothing");
      require(cudaDeviceSynchronize());
    })};
  });
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  std::string(argv[1]) == "16-bit sums" ? compete<zc::bf16>(argv[2]) : compete<float>(argv[2]);
}
