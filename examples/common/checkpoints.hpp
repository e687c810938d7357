#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <iostream>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>
#include <zerocore/checkpoint.hpp>

#include "common/job.hpp"
#include "common/text.hpp"

namespace example {

/// All that a run needs besides the optimizer's state: batches and rates follow from it.
struct Position {
  std::int64_t step = 0;
  std::int64_t steps = 0;
};

/// A run's checkpoints, each in a folder of its own. Every rank makes the same calls.
class Checkpoints {
 public:
  /// Creates `root` now, so that a bad one fails before any training.
  Checkpoints(const Job& job, std::filesystem::path root) : job_(job), root_(std::move(root)) {
    std::filesystem::create_directories(root_);
  }

  static bool is_due(Position now) {
    return now.step == now.steps || now.step % std::clamp<std::int64_t>(now.steps / 10, 1, 1000) == 0;
  }

  void save(zerocore::OptimizerBase& optimizer, const Position& now) const {
    zerocore::save(optimizer, root_ / ("step-" + std::to_string(now.step)),
                   {.user_data = std::as_bytes(std::span(&now, 1))});
    zerocore::keep_last_checkpoints(optimizer, root_, 2);
  }

  /// Loads the newest checkpoint that verifies, if there is one.
  std::optional<Position> resume(zerocore::OptimizerBase& optimizer) const {
    const auto newest = zerocore::load_newest(optimizer, root_);
    if (!newest) return std::nullopt;
    for (const zerocore::CheckpointInfo& skipped : newest->skipped) {
      if (job_.leads()) std::cerr << "Skipped a checkpoint: " << printable(skipped.problem) << '\n';
    }
    const auto bytes = zerocore::read_user_data(newest->folder, 0);  // there may be more ranks now
    Position position;
    if (bytes.size() != sizeof position)
      throw std::runtime_error("'" + newest->folder.string() + "' is not this example's");
    std::memcpy(&position, bytes.data(), sizeof position);
    return position;
  }

 private:
  Job job_;
  std::filesystem::path root_;
};

}  // namespace example
