// The GPUs that the suites run on: the stand-in's, or under nvcc the machine's own.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include <zerocore/comm/thread_comm.hpp>
#include <zerocore/nccl.hpp>
#include <zerocore/placement/auto_placement.hpp>

#include "support/setup.hpp"

namespace zerocore {
class OptimizerBase;
}

namespace harness {
struct DescribedModel;
}

namespace gpus {

/// Runs `body` on a thread and a GPU for each rank. Unless the caller has set up a stand-in machine, each call gets a
/// fresh one with the next seed. A machine with too few GPUs runs nothing, and the program reports that at its end.
void launch(int ranks, const std::function<void(zc::ThreadComm)>& body);

enum class Placement {
  cuda,
  cpu,
  automatic,
  restless,  ///< AutoPlacement, told after each step of some other amount of free memory, which differs between ranks.
};

enum class Arithmetic {
  bf16_adamw,     ///< With float sums and SplitMaster: the defaults.
  f16_sgd,        ///< With f16 sums and CastOnGather.
  compact_adamw,  ///< The defaults, with CompactMoments. Only where ZEROCORE_EVERY_COMPOSITION is on: nvcc is slow over
                  ///< it.
};

struct Choice {
  Placement placement = Placement::cuda;
  Arithmetic arithmetic = Arithmetic::bf16_adamw;
  bool reduce_scatter = false;
  zc::AutoPlacement::Options automatic{};
  /// Gives the ranks, if they are not the harness's threads.
  std::function<zc::NcclComm(const zc::NcclComm::Options&)> connect{};
  std::function<void(int rank)> before_rebalance{};
};

/// CudaDevice and NcclComm, with the model on a stream of its own.
harness::Composition composition(const Choice& choice);

/// The default policies on a GPU, with a StaticScale unless the setup's scale may fall.
std::unique_ptr<zc::OptimizerBase> make_optimizer(harness::DescribedModel& model, const harness::Setup& setup,
                                                  cudaStream_t stream, const zc::NcclComm& comm);

}  // namespace gpus
