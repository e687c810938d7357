#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include <zerocore/model/fields.hpp>
#include <zerocore/scaler/loss_scaler.hpp>

namespace zerocore {

/// Keeps the scale as high as the gradients allow. Between `min` and `max` it follows PyTorch's GradScaler.
class DynamicScale {
 public:
  struct Options {
    double initial = 65536;
    double growth = 2;
    double backoff = 0.5;
    std::int64_t interval = 2000;  ///< Clean steps in a row before the scale grows.
    std::int64_t hysteresis = 1;   ///< Since the last growth, this overflow is the first to back off.
    double min = 1;
    double max = 0x1p32;
  };

  DynamicScale() : DynamicScale(Options{}) {}
  explicit DynamicScale(const Options& options) : options_(checked(options)), scale_(within_bounds(options.initial)) {}

  [[nodiscard]] float scale() const { return scale_; }
  [[nodiscard]] bool can_back_off() const { return within_bounds(scale_ * options_.backoff) < scale_; }

  void update(const ScaleFeedback& feedback) {
    if (feedback.overflowed()) {
      clean_steps_ = 0;
      if (++overflows_ >= options_.hysteresis) scale_ = within_bounds(scale_ * options_.backoff);
    } else if (++clean_steps_ >= options_.interval) {
      clean_steps_ = overflows_ = 0;
      scale_ = within_bounds(scale_ * options_.growth);
    }
  }

  void fields(Fields& fields) {
    fields.add("scale", scale_, {.min = 0});
    fields.add("clean_steps", clean_steps_, {.min = 0});
    fields.add("overflows", overflows_, {.min = 0});
  }

  void settings(Fields& fields) {
    fields.add("growth", options_.growth);
    fields.add("backoff", options_.backoff);
    fields.add("interval", options_.interval);
    fields.add("hysteresis", options_.hysteresis);
    fields.add("min", options_.min);
    fields.add("max", options_.max);
  }

 private:
  static Options checked(const Options& options) {
    const auto require = [](bool holds, const char* name, auto value, const char* rule) {
      detail::positive(detail::text("DynamicScale's ", name), value);
      if (!holds) detail::fail<UsageError>("DynamicScale's ", name, " is ", value, ", but must be ", rule);
    };
    using Float = std::numeric_limits<float>;
    require(options.growth >= 1, "growth", options.growth, "at least 1");
    require(options.backoff < 1, "backoff", options.backoff, "below 1");
    require(options.interval >= 1, "interval", options.interval, "at least 1");
    require(options.hysteresis >= 1, "hysteresis", options.hysteresis, "at least 1");
    require(options.min >= Float::min(), "min", options.min, "a normal float");
    require(options.max >= options.min && options.max <= Float::max(), "max", options.max, "a float no less than min");
    require(options.initial >= options.min && options.initial <= options.max, "initial", options.initial,
            "between min and max");
    return options;
  }

  [[nodiscard]] float within_bounds(double scale) const {
    return static_cast<float>(std::clamp(scale, options_.min, options_.max));
  }

  Options options_;
  float scale_;
  std::int64_t clean_steps_ = 0;
  std::int64_t overflows_ = 0;
};

static_assert(LossScaler<DynamicScale>);

}  // namespace zerocore
