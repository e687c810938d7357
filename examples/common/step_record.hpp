#pragma once

#include <cstdint>

namespace example {

/// What one training step did, over all ranks.
struct StepRecord {
  std::int64_t step = 0;  ///< The first is 1.
  std::int64_t tokens = 0;
  double loss = 0;
  double learning_rate = 0;
  double grad_norm = 0;
  double loss_scale = 1;
  bool applied = false;
};

}  // namespace example
