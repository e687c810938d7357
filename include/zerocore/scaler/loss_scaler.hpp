#pragma once

#include <concepts>

namespace zerocore {

/// What a scaler learns from a step that was applied or overflowed. It hears nothing of vetoes and discards.
class ScaleFeedback {
 public:
  explicit ScaleFeedback(bool overflowed, double largest_gradient = 0)
      : overflowed_(overflowed), largest_gradient_(largest_gradient) {}

  [[nodiscard]] bool overflowed() const { return overflowed_; }

  /// The largest magnitude in the step's gradient, still scaled. It is 0 after an overflow.
  [[nodiscard]] double largest_gradient() const { return largest_gradient_; }

 private:
  bool overflowed_;
  double largest_gradient_;
};

/// Chooses the factor for the loss. Every rank gives its scaler the same feedback.
///
/// Optional members:
/// - `bool can_back_off() const` says whether more overflows would lower the scale. Without it, each overflow that
///   leaves the scale where it was counts towards TrainingStalled.
/// - `void fields(Fields&)` names its state, for checkpoints.
/// - `void settings(Fields&)` names what it was built with, which must then be the same on all ranks.
template <class L>
concept LossScaler = requires(L& scaler, const L& fixed, const ScaleFeedback& feedback) {
  { fixed.scale() } -> std::convertible_to<float>;
  scaler.update(feedback);
};

}  // namespace zerocore
