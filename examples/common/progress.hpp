#pragma once

#include <chrono>
#include <cstdint>
#include <string>

#include "common/step_record.hpp"

namespace example {

/// A table of about twenty rows on standard output, each the mean of its steps. On a terminal, which launch.sh
/// signals with `ZEROCORE_TERMINAL`, the last row is redrawn while it fills.
class Progress {
 public:
  /// Prints the heading and starts the clock.
  explicit Progress(std::int64_t last_step);

  void record(const StepRecord& step);

  /// The loss of the last whole row.
  [[nodiscard]] double loss() const { return loss_; }
  [[nodiscard]] double seconds() const;

 private:
  using Clock = std::chrono::steady_clock;

  struct Row {
    Clock::time_point start = Clock::now();
    std::int64_t steps = 0, skipped = 0, tokens = 0;
    double loss = 0, grad_norm = 0;
  };

  [[nodiscard]] std::string describe(const StepRecord& latest) const;
  void draw(const std::string& line);

  std::int64_t last_step_, steps_per_row_, steps_done_ = 0;
  bool terminal_, overwrite_ = false;
  Clock::time_point start_ = Clock::now(), drawn_ = start_;
  Row row_;
  double loss_ = 0;
};

}  // namespace example
