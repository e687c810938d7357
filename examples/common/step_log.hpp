#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>

#include "common/step_record.hpp"

namespace example {

/// A JSON Lines file with a line for each step, flushed at once so that it can be followed and survives a kill.
class StepLog {
 public:
  /// Replaces the file, but for its lines up to `steps_done`. This and `write` throw if it can't be written.
  explicit StepLog(std::filesystem::path path, std::int64_t steps_done = 0);

  void write(const StepRecord& record);

 private:
  void check() const;

  std::filesystem::path path_;
  std::ofstream file_;
};

}  // namespace example
