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
