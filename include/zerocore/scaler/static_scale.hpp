#pragma once

#include <zerocore/model/fields.hpp>
#include <zerocore/scaler/loss_scaler.hpp>

namespace zerocore {

/// Multiplies the loss by a constant. A step with non-finite gradients is still skipped.
class StaticScale {
 public:
  explicit StaticScale(float scale) : scale_(detail::positive("the loss scale", scale)) {}

  [[nodiscard]] float scale() const { return scale_; }
  static void update(const ScaleFeedback&) {}
  void fields(Fields& fields) { fields.add("scale", scale_, {.min = 0}); }

 private:
  float scale_;
};

static_assert(LossScaler<StaticScale>);

}  // namespace zerocore
