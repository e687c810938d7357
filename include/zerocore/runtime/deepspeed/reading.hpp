// What a DeepSpeed file says of groups, which the caller may still add. The copies of a DeepSpeedFile share it with the
// optimizers that were built from its Config.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <zerocore/runtime/config.hpp>

namespace zerocore::detail::deepspeed {

/// A group, as a scheduler sees it.
struct ScheduledGroup {
  std::size_t position = 0;  ///< In the scheduler's lists.
  double first_rate = 0;
};

struct Schedule {
  std::function<double(std::int64_t applied, const ScheduledGroup&)> rate;
  bool uses_first_rates = false;
  std::string list;           ///< The path of a key that lists a rate for each group, if there is one.
  std::size_t list_size = 0;  ///< Of every such list.
  bool lists_differ = false;  ///< Whether one of them has two different rates.

  void require_groups(std::size_t count, const char* hint = "") const {
    if (list.empty() || count == list_size) return;
    fail<UsageError>(list, " lists a rate for each of ", list_size, " groups, but there are ", count, hint);
  }
};

/// `learning_rate(applied_steps)` gives a plain number, which may stand for a different rate in each group. To know it
/// again, an optimizer needs the step that was last asked about. Each thread has its own, as it may be a rank.
class AskedSteps {
 public:
  void note(std::int64_t applied) {
    const std::scoped_lock lock(mutex_);
    last_[std::this_thread::get_id()] = applied;
  }

  [[nodiscard]] std::optional<std::int64_t> last_on_this_thread() const {
    const std::scoped_lock lock(mutex_);
    const auto found = last_.find(std::this_thread::get_id());
    return found == last_.end() ? std::nullopt : std::optional(found->second);
  }

  [[nodiscard]] bool any() const {
    const std::scoped_lock lock(mutex_);
    return !last_.empty();
  }

 private:
  mutable std::mutex mutex_;
  std::map<std::thread::id, std::int64_t> last_;
};

struct Reading {
  GroupConfig defaults;                  ///< The optimizer's settings. It has a rule if the file names one.
  std::optional<GroupConfig> auxiliary;  ///< Under Muon, those of the Adam for the other parameters.
  Schedule schedule;
  AskedSteps asked;
  std::atomic<bool> is_followed = false;  ///< Whether an optimizer was built from it.

  [[nodiscard]] double rate() const { return defaults.lr.value_or(0); }
  /// What `learning_rate(applied_steps)` gives.
  [[nodiscard]] double number(std::int64_t applied) const { return schedule.rate(applied, {0, rate()}); }
};

}  // namespace zerocore::detail::deepspeed
