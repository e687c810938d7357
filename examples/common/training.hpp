#pragma once

#include <cstdint>
#include <functional>
#include <iostream>
#include <optional>
#include <string>
#include <zerocore/trace.hpp>

#include "common/checkpoints.hpp"
#include "common/flags.hpp"
#include "common/progress.hpp"
#include "common/report.hpp"
#include "common/step_log.hpp"
#include "common/stop.hpp"

namespace example {

/// The loop of a run, with its log, progress, trace and checkpoints. Every rank makes the same calls.
class Training {
 public:
  /// Resumes, if there is a checkpoint. A bad path in any flag shows now, and not after the run.
  Training(const Job& job, const Flags& flags, zerocore::OptimizerBase& optimizer)
      : job_(job), flags_(flags), optimizer_(optimizer) {
    write_trace();
    if (flags.checkpoint) resumed_ = checkpoints_.emplace(job, *flags.checkpoint).resume(optimizer_);
    if (job.leads() && flags.log) log_.emplace(*flags.log, steps_done());
  }

  /// Trains for the steps that the flags say, or else the resumed run's, or else `usual_steps()`. Returns false if it
  /// was asked to stop before their end.
  bool run(const std::function<std::int64_t()>& usual_steps, const std::function<StepRecord(Position)>& take_step) {
    if (job_.leads() && resumed_) print_fact("Resumed", "after step " + std::to_string(steps_done()));
    const std::int64_t steps = flags_.steps ? *flags_.steps : resumed_ ? resumed_->steps : usual_steps();
    if (job_.leads() && steps_done() < steps) progress_.emplace(steps);
    if (job_.leads() && !progress_)
      std::cout << "\nNo steps are left. To train on, give a larger --steps." << std::endl;

    bool stopping = false;
    for (Position now{steps_done() + 1, steps}; now.step <= steps && !stopping; ++now.step) {
      const StepRecord record = take_step(now);
      if (log_) log_->write(record);
      if (progress_) progress_->record(record);
      stopping = checkpoints_ && stop_requested(job_);
      if (checkpoints_ && (stopping || Checkpoints::is_due(now))) checkpoints_->save(optimizer_, now);
      if (stopping && job_.leads()) {
        std::cout << "\nSaved step " << now.step << ". Run the same command to resume." << std::endl;
      }
    }
    write_trace();
    return !stopping;
  }

  /// Only the leading rank has it, and only if there were steps to take.
  [[nodiscard]] const std::optional<Progress>& progress() const { return progress_; }

 private:
  [[nodiscard]] std::int64_t steps_done() const { return resumed_ ? resumed_->step : 0; }

  void write_trace() {
    if (flags_.trace) zerocore::write_trace(optimizer_, *flags_.trace);
  }

  Job job_;
  const Flags& flags_;
  zerocore::OptimizerBase& optimizer_;
  std::optional<Checkpoints> checkpoints_;
  std::optional<Position> resumed_;
  std::optional<StepLog> log_;
  std::optional<Progress> progress_;
};

}  // namespace example
