// The optimizer that the flags ask for. It is built in a file of its own, which is the only one that needs nvcc.
#pragma once

#include <cstdint>
#include <memory>

#include "common/any_model.hpp"
#include "common/any_optimizer.hpp"
#include "common/flags.hpp"
#include "common/job.hpp"
#include "gpt2/task.hpp"

namespace gpt2 {

inline constexpr int decayed_group = 0, undecayed_group = 1;

struct Optimizer {
  std::shared_ptr<void> owner;
  example::AnyOptimizer calls;
  std::int64_t unsharded_bytes;  ///< The state that a rank would hold at stage 0.
};

/// For a task on GPUs, makes the GPU of this rank's number the current one. Call it before LibTorch uses one.
void choose_device(const example::Job& job, const Task& task);

Optimizer make_optimizer(example::AnyModel& model, const example::Flags& flags, const Task& task);

}  // namespace gpt2
