#pragma once

#include <algorithm>

#include <zerocore/model/fields.hpp>
#include <zerocore/scaler/loss_scaler.hpp>

/// A loss scaler that steers by the largest gradient, and keeps it far below f16's limit of 65504. It need not
/// overflow to find the limit, so it seldom loses a step.
class HeadroomScale {
 public:
  [[nodiscard]] float scale() const { return scale_; }

  void update(const zerocore::ScaleFeedback& step) {
    const float factor = step.overflowed()                ? 0.25F
                         : step.largest_gradient() > 4096 ? 0.5F
                         : step.largest_gradient() < 512  ? 2.0F
                                                          : 1.0F;
    scale_ = std::clamp(scale_ * factor, 1.0F, 0x1p24F);
  }

  void fields(zerocore::Fields& fields) { fields.add("scale", scale_, {.min = 1}); }

 private:
  float scale_ = 128;
};

static_assert(zerocore::LossScaler<HeadroomScale>);
