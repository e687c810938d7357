#include "gpt2/optimizer.hpp"

#include <stdexcept>
#include <zerocore/mpi.hpp>

#if defined(GPT2_WITH_CUDA)
#include <zerocore/cuda.cuh>
#include <zerocore/nccl.hpp>

#include "common/gpu.cuh"
#endif

namespace gpt2 {
namespace {

namespace zc = zerocore;
using example::AnyModel;
using example::Flags;

template <class T, class Moments, class Comm, class... Slots>
Optimizer make(AnyModel& model, const Flags& flags) {
  using Master = typename zc::Policies<zc::Precision<T>>::Master;
  using Policies = zc::Policies<zc::Precision<T>, zc::Storage<Master, Moments>, zc::Sharding<zc::ZeroStage>,
                                zc::Comm<Comm>, zc::Observer<zc::ChromeTrace>, Slots...>;
  const zc::Options<zc::AdamW::Hyper> options{.groups = {{.weight_decay = 0.1}, {.weight_decay = 0}},
                                              .max_grad_norm = 1.0};
  const auto optimizer = std::make_shared<zc::ShardedOptimizer<AnyModel, Policies>>(
      model, options, Comm(zc::MpiComm(MPI_COMM_WORLD)), zc::ZeroStage(flags.stage),
      zc::ChromeTrace(flags.trace ? 200'000 : 0));
  return {optimizer, example::AnyOptimizer(*optimizer),
          zc::plan<Policies>(optimizer->manifest(), optimizer->ranks(), options, zc::ZeroStage(0)).state_bytes()};
}

template <class T, class Moments>
Optimizer place(AnyModel& model, const Flags& flags, [[maybe_unused]] const Task& task) {
#if defined(GPT2_WITH_CUDA)
  // LibTorch works on the default stream, which is CudaDevice's default too.
  const auto on_gpu = [&]<class Where>(Where) {
    return make<T, Moments, zc::NcclComm, zc::Device<zc::CudaDevice>, zc::Placement<Where>>(model, flags);
  };
  if (task.on_gpu) {
    if (task.placement == "cuda") return on_gpu(zc::CudaPlacement());
    return task.placement == "cpu" ? on_gpu(zc::CpuPlacement()) : on_gpu(zc::AutoPlacement());
  }
#endif
  return make<T, Moments, zc::MpiComm>(model, flags);
}

template <class T>
Optimizer store(AnyModel& model, const Flags& flags, const Task& task) {
  return flags.moments == "int8" ? place<T, zc::Int8Moments>(model, flags, task)
                                 : place<T, zc::Fp32Moments>(model, flags, task);
}

}  // namespace

void choose_device([[maybe_unused]] const example::Job& job, const Task& task) {
#if defined(GPT2_WITH_CUDA)
  if (task.on_gpu) example::choose_gpu(job);
#else
  if (task.on_gpu) throw std::invalid_argument("this program was built without CUDA");
#endif
}

Optimizer make_optimizer(AnyModel& model, const Flags& flags, const Task& task) {
  if (flags.precision == "bf16") return store<zc::bf16>(model, flags, task);
  return flags.precision == "f16" ? store<zc::f16>(model, flags, task) : store<float>(model, flags, task);
}

}  // namespace gpt2
