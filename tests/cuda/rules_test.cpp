// Muon, LAMB and the moving average on GPUs: the stand-in's, or under nvcc the machine's own.
#if defined(__CUDACC__)
#include <zerocore/muon.hpp>
#else
#include <zerocore/kernels/cuda/cublas.cuh>
#endif

#include <zerocore/cuda.cuh>

#include "cuda/gpus.hpp"
#include "rules/reference.hpp"

namespace rules {
namespace {

/// Every third chunk starts on the host, and with `moving` each chunk changes its home after each step.
struct Scattered {
  bool all_on_gpu = false;
  bool moving = false;

  [[nodiscard]] zc::Memory place(const zc::ChunkInfo& chunk) const {
    return all_on_gpu || chunk.index % 3 != 0 ? zc::Memory::device : zc::Memory::host;
  }

  [[nodiscard]] bool updated_on_device(const zc::ChunkInfo&) const { return moving; }

  [[nodiscard]] std::vector<zc::ChunkMove> rebalance(const zc::PlacementContext& context) const {
    std::vector<zc::ChunkMove> moves;
    for (const zc::ChunkInfo& chunk : context.chunks) {
      if (moving)
        moves.push_back({chunk.index, chunk.home == zc::Memory::host ? zc::Memory::device : zc::Memory::host});
    }
    return moves;
  }
};

using OnGpus = zc::Policies<zc::Device<zc::CudaDevice>, zc::Comm<zc::NcclComm>, zc::Sharding<Cut>,
                            zc::Placement<Scattered>, zc::Update<Rules>>;

void upload(void* to, const void* from, std::size_t bytes) {
  zc::detail::check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, cudaStreamLegacy), "uploading");
  zc::detail::check_cuda(cudaStreamSynchronize(cudaStreamLegacy), "uploading");
}

struct CutsEarly : zc::detail::Products<zc::CudaDevice> {
  static constexpr std::int64_t least_block = 16;
  using Products::Products;
};

TEST_CASE("a GPU computes a symmetric product in blocks, and mirrors them") {
  gpus::launch(1, [](const zc::ThreadComm&) {
    constexpr std::size_t side = 80, depth = 8, count = 2, factors = count * side * depth;
    std::vector<zc::bf16> values(factors + count * side * side);
    const auto factor = [](std::size_t i) { return static_cast<float>(harness::scramble(0, i) % 7) - 3; };
    for (std::size_t i = 0; i < factors; ++i) values[i] = zc::bf16(factor(i));
    const std::size_t bytes = 2 * values.size();
    const std::unique_ptr<std::byte, zc::detail::CudaFree> memory(
        static_cast<std::byte*>(zc::detail::cuda_allocate(zc::Memory::device, static_cast<std::int64_t>(bytes))),
        {zc::Memory::device});
    upload(memory.get(), values.data(), bytes);

    zc::CudaDevice device;
    static_cast<void>(device.open());
    zc::detail::HostLoops unused(zc::InstructionSet::portable, 1);
    zc::detail::BoundMatrixKernels<zc::CudaDevice, CutsEarly> kernels(&device);
    kernels.multiply({zc::StreamRole::compute, unused},
                     {zc::detail::DataType::bf16,
                      side,
                      side,
                      depth,
                      count,
                      {memory.get() + 2 * factors, side, side * side},
                      {memory.get(), depth, side * depth},
                      {memory.get(), depth, side * depth, true},
                      1,
                      0},
                     true, 100);
    zc::detail::check_cuda(
        cudaMemcpyAsync(values.data(), memory.get(), bytes, cudaMemcpyDeviceToHost, cudaStreamLegacy), "reading");
    zc::detail::check_cuda(cudaStreamSynchronize(cudaStreamLegacy), "reading");
    std::size_t wrong = 0;
    for (std::size_t i = 0; i < count * side * side; ++i) {
      const std::size_t row = i / side, column = row / side * side + i % side;
      float expected = row == column ? 100 : 0;
      for (std::size_t k = 0; k < depth; ++k) expected += factor(row * depth + k) * factor(column * depth + k);
      if (static_cast<float>(values[factors + i]) != expected) ++wrong;
    }
    CHECK(wrong == 0);
  });
}

TEST_CASE("on GPUs each group follows its rule's reference, wherever its chunks live") {
  struct Run {
    int ranks;
    zc::ShardPlan plan;
    Scattered placement;
    bool fp32;
  };
  for (const Run& run :
       {Run{1, {.stage = 2}, {.all_on_gpu = true}, false}, Run{1, {.stage = 3}, {.moving = true}, true},
        Run{2, {.stage = 0}, {}, true}, Run{2, {.stage = 1}, {.moving = true}, false},
        Run{2, {.stage = 3}, {.all_on_gpu = true}, true}, Run{4, {.stage = 2, .shards = 2}, {.moving = true}, true}}) {
    Problem problem{.passes = 2};
    Options options = usual_options();
    options.chunk_bytes = 512;
    options.average_decay = 0.5;
    options.defer_update = run.plan.stage % 2 == 1;
    options.fp32_matrices = run.fp32;
    const Reference reference(problem, options, run.ranks, 3);
    gpus::launch(run.ranks, [&](const zc::ThreadComm& comm) {
      CAPTURE(run.ranks);
      CAPTURE(run.plan.stage);
      zc::ShardedOptimizer<Problem, OnGpus> opt(problem, options, zc::NcclComm(comm), Cut{run.plan}, run.placement);
      train(opt, problem, 1, 2, upload);
      hand_over(opt, problem, 3, upload);
      zc::PreparedStep step = opt.prepare_step();
      CHECK(opt.read_gradient(zc::ParamId(2))[332] == doctest::Approx(reference.params[2].gradient[332]));
      step.apply();
      // Matrices this small have few singular values to average bf16's noise over.
      const double share = run.fp32 ? 1e-4 : 0.08;
      reference.check(masters_of(opt), share);
      opt.use_average(true);
      reference.check(masters_of(opt), share, &Reference::Param::average);
    });
  }
}

}  // namespace
}  // namespace rules
