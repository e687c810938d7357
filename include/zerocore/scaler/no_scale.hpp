#pragma once

#include <zerocore/scaler/loss_scaler.hpp>

namespace zerocore {

/// Leaves the loss alone. A step with non-finite gradients is still skipped.
struct NoScale {
  [[nodiscard]] static float scale() { return 1; }
  static void update(const ScaleFeedback&) {}
};

static_assert(LossScaler<NoScale>);

}  // namespace zerocore
