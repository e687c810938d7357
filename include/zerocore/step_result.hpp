#pragma once

#include <atomic>
#include <cmath>
#include <cstdint>
#include <memory>
#include <ostream>
#include <utility>
#include <vector>

#include <zerocore/model/manifest.hpp>

namespace zerocore {

/// How a step ended. It is the same on all ranks.
enum class StepOutcome {
  applied,
  overflowed,  ///< A gradient was not finite, or too large for the moments. Only the scaler has changed.
  vetoed,      ///< A rank called PreparedStep::skip. Nothing has changed.
  discarded,   ///< A rank called discard_gradients, or dropped a pass unfinished. Nothing has changed.
};

constexpr const char* to_string(StepOutcome outcome) {
  constexpr const char* names[] = {"applied", "overflowed", "vetoed", "discarded"};
  return names[static_cast<int>(outcome)];
}

inline std::ostream& operator<<(std::ostream& out, StepOutcome outcome) { return out << to_string(outcome); }

namespace detail {

struct ParamDiagnosis {
  double squares = 0;
  std::int64_t zeros = 0;
  std::int64_t elements = 0;  ///< 0 without a gradient.
};

struct StepRecord {
  std::shared_ptr<const Manifest> manifest;
  float loss_scale = 1;
  StepOutcome outcome = StepOutcome::discarded;
  double grad_norm = 0;
  std::vector<ParamId> non_finite{};
  std::vector<ParamId> without_gradient{};
  bool unfinished = false;  ///< It was discarded without being asked for.
  bool too_large = false;   ///< It overflowed by gradients that were finite.
  bool has_norms = false;
  bool diagnosed = false;  ///< It has the counts of zeros too.
  std::vector<ParamDiagnosis> diagnoses{};
};

/// What the copies of a StepResult share with their optimizer.
class StepReport {
 public:
  StepRecord record;
  std::atomic<bool> was_read = false;

  explicit StepReport(StepRecord found) : record(std::move(found)) {}
  virtual ~StepReport() = default;

  /// Until the record is complete.
  virtual void wait() {}
};

}  // namespace detail

/// What a step found and did. It prints as one line. On a GPU the step may still be in the stream: reading its result
/// then waits for that, on any thread.
class StepResult {
 public:
  explicit StepResult(std::shared_ptr<detail::StepReport> report) : report_(std::move(report)) {}
  // It is never moved from, so it can always be read.
  StepResult(const StepResult&) = default;
  StepResult& operator=(const StepResult&) = default;

  [[nodiscard]] StepOutcome outcome() const { return record().outcome; }
  [[nodiscard]] bool applied() const { return outcome() == StepOutcome::applied; }

  /// Unscaled, and before clipping. It is infinite if the step overflowed, and 0 if it was discarded.
  [[nodiscard]] double grad_norm() const { return record().grad_norm; }

  /// The scale that this step's gradients carried.
  [[nodiscard]] float loss_scale() const { return record().loss_scale; }

  /// The parameters whose gradients held an infinity or a NaN, or would have made a moment infinite.
  [[nodiscard]] const std::vector<ParamId>& non_finite() const& { return record().non_finite; }
  [[nodiscard]] std::vector<ParamId> non_finite() && { return record().non_finite; }

  /// The trainable, unfrozen parameters to which no rank gave a gradient. A discarded step lists none.
  [[nodiscard]] const std::vector<ParamId>& without_gradient() const& { return record().without_gradient; }
  [[nodiscard]] std::vector<ParamId> without_gradient() && { return record().without_gradient; }

  /// The L2 norm of one parameter's gradient. It needs StepOptions::parameter_norms or diagnostics.
  [[nodiscard]] double grad_norm(ParamId param) const {
    return std::sqrt(diagnosis(param, record().has_norms).squares);
  }

  /// The share of a parameter's gradient that is exactly zero, under StepOptions::diagnostics. In f16, a large share
  /// means too low a loss scale.
  [[nodiscard]] double zero_share(ParamId param) const { return share(diagnosis(param, record().diagnosed)); }

  /// The same, over all parameters that have a gradient.
  [[nodiscard]] double zero_share() const {
    detail::ParamDiagnosis total;
    for (const detail::ParamDiagnosis& param : diagnoses(record().diagnosed)) {
      total.zeros += param.zeros;
      total.elements += param.elements;
    }
    return share(total);
  }

  friend std::ostream& operator<<(std::ostream& out, const StepResult& result) {
    const detail::StepRecord& step = result.record();
    std::string line = detail::text(step.outcome, ": grad norm ", step.grad_norm, ", loss scale ", step.loss_scale);
    const auto list = [&](const char* label, const std::vector<ParamId>& params) {
      if (!params.empty()) line += label + detail::list_names(*step.manifest, params, 3);
    };
    list(step.too_large ? "; too large for the moments: " : "; non-finite: ", step.non_finite);
    list("; without gradient: ", step.without_gradient);
    if (step.unfinished) line += "; a rank dropped a Pass without finish(), or Gradients without commit()";
    return out << line;
  }

  friend const std::shared_ptr<detail::StepReport>& report_of(const StepResult& result) { return result.report_; }

 private:
  [[nodiscard]] const detail::StepRecord& record() const {
    report_->was_read.store(true, std::memory_order_relaxed);
    report_->wait();
    return report_->record;
  }

  static double share(const detail::ParamDiagnosis& of) {
    return of.elements == 0 ? 0 : static_cast<double>(of.zeros) / static_cast<double>(of.elements);
  }

  [[nodiscard]] const std::vector<detail::ParamDiagnosis>& diagnoses(bool taken) const {
    if (!taken) throw UsageError("this step has no diagnostics: call step({.diagnostics = true})");
    return record().diagnoses;
  }

  [[nodiscard]] const detail::ParamDiagnosis& diagnosis(ParamId param, bool taken) const {
    static_cast<void>(record().manifest->size(param));  // checks the id
    return diagnoses(taken)[param.index()];
  }

  std::shared_ptr<detail::StepReport> report_;
};

}  // namespace zerocore
