#pragma once

#include <exception>
#include <functional>
#include <mutex>
#include <string>
#include <utility>

#include <zerocore/deadline.hpp>
#include <zerocore/step_result.hpp>

namespace zerocore::detail {

/// The result of a queued step. Any thread may wait for it, also after the optimizer has gone.
class QueuedReport final : public StepReport {
 public:
  QueuedReport(StepRecord so_far, Seconds timeout) : StepReport(std::move(so_far)), timeout_(timeout) {}

  /// Why there is no record. The decision writes both.
  std::string failure = "this step was never decided, since its optimizer has failed";

  /// See StreamControl::mark. It comes after the decision.
  void follow(std::function<bool()> has_passed) { has_passed_ = std::move(has_passed); }

  void wait() override {
    const std::scoped_lock lock(mutex_);
    if (has_passed_ && !wait_error_) {
      try {
        // The extra second lets a communicator's own deadline come first, which frees the stream.
        if (!poll_until(timeout_ + Seconds(1), has_passed_)) {
          fail<CommError>("timed out after ", timeout_.count(), " s, waiting for the GPU to get to a step: ",
                          "another rank may have failed during a transfer");
        }
      } catch (const Error&) {
        wait_error_ = std::current_exception();
      }
      has_passed_ = nullptr;
    }
    if (wait_error_) std::rethrow_exception(wait_error_);
    if (!failure.empty()) throw CommError(failure);
  }

  /// For an optimizer that is being destroyed.
  void let_go(bool has_passed) {
    const std::scoped_lock lock(mutex_);
    if (std::exchange(has_passed_, nullptr) && !has_passed)
      wait_error_ = std::make_exception_ptr(CommError("the GPU never got to this step"));
  }

 private:
  Seconds timeout_;
  std::mutex mutex_;
  std::function<bool()> has_passed_;
  std::exception_ptr wait_error_;
};

/// What `step()` returns while it is being captured.
class CapturedReport final : public StepReport {
 public:
  using StepReport::StepReport;

  void wait() override { throw UsageError("a step that is being captured has no result: read that of replay()"); }
};

}  // namespace zerocore::detail
