#include "bench/training/optimizer.hpp"

#include <zerocore/cuda.cuh>

namespace bench {

namespace zc = zerocore;

std::shared_ptr<zc::OptimizerBase> make_optimizer(example::AnyModel& model, bool on_gpu, double rate) {
  using OnGpu = zc::ShardedOptimizer<example::AnyModel, zc::Policies<zc::Device<zc::CudaDevice>>>;
  const zc::Options<zc::AdamW::Hyper> options{.groups = {{.lr = rate, .weight_decay = 0.01}}, .max_grad_norm = 1.0};
  if (on_gpu) return std::make_shared<OnGpu>(model, options);
  return std::make_shared<zc::ShardedOptimizer<example::AnyModel>>(model, options);
}

}  // namespace bench
