#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <iosfwd>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace zerocore {
namespace detail::deepspeed {
struct Reading;
class Groups;
}  // namespace detail::deepspeed

/// What "auto" stands for in a DeepSpeed file. The names and defaults are those of Hugging Face's TrainingArguments.
/// A value that the file spells out wins.
struct DeepSpeedAuto {
  double learning_rate = 5e-5;
  double adam_beta1 = 0.9;
  double adam_beta2 = 0.999;
  double adam_epsilon = 1e-8;
  double weight_decay = 0;
  double max_grad_norm = 1;  ///< 0 does not clip.
  std::int64_t per_device_train_batch_size = 8;
  std::int64_t gradient_accumulation_steps = 1;
  double warmup_steps = 0;                  ///< Below 1, a share of all the steps.
  std::optional<std::int64_t> max_steps{};  ///< The optimizer steps in the whole run.
  bool fp16 = false;
  bool bf16 = false;
};

/// The part of a DeepSpeed file that is the training loop's to act on, and an account of every key.
class DeepSpeedFile {
 public:
  struct Batch {
    std::int64_t size = 1;                ///< Samples in one step, over all ranks.
    std::int64_t micro_size = 1;          ///< Samples in one pass, on one rank.
    std::int64_t accumulation_steps = 1;  ///< Passes in one step.
    double gradient_factor = 1;           ///< For `step`, when each pass's loss is the mean over its samples.
  };

  enum class Treatment {
    honoured,    ///< The Config holds it.
    for_caller,  ///< It takes effect only if the caller acts on it.
    needless,    ///< It has no use here.
  };

  struct Key {
    std::string path{};   ///< Such as "zero_optimization.stage".
    std::string value{};  ///< As JSON. For "auto", what that stood for, if it is known.
    bool was_auto = false;
    Treatment treatment = Treatment::honoured;
    std::string note{};
  };

  /// The batch sizes on that many ranks. It is a UsageError if the file gives none, or if they do not fit together.
  [[nodiscard]] Batch batch(int ranks) const;

  /// The rate for the next step, after that many applied ones: as in DeepSpeed, skipped steps do not count. Without a
  /// scheduler it is the optimizer's rate. It is a UsageError if an "auto" needs `max_steps`, and that was not given.
  ///
  /// Pass it unchanged to `set_learning_rate` of an AnyOptimizer that was built from this file's Config, and each group
  /// gets its own rate. The number itself is for a first group that has the rate of the file's optimizer.
  [[nodiscard]] double learning_rate(std::int64_t applied_steps) const;

  /// One group's rate, for any other optimizer. `first_rate` is what the group had before any schedule changed it.
  [[nodiscard]] double learning_rate(std::int64_t applied_steps, std::size_t group, double first_rate) const;

  /// If false, the Config holds AdamW, with DeepSpeedAuto's values.
  [[nodiscard]] bool has_optimizer() const { return has_optimizer_; }
  [[nodiscard]] bool has_scheduler() const { return has_scheduler_; }

  /// Every key that holds a value, in the file's order.
  [[nodiscard]] const std::vector<Key>& keys() const { return keys_; }
  /// Null if the file has no such key.
  [[nodiscard]] const Key* find(std::string_view path) const;

  /// Prints the keys, one on each line, grouped by their treatment.
  friend std::ostream& operator<<(std::ostream& out, const DeepSpeedFile& file);

 private:
  friend struct Config;
  friend detail::deepspeed::Groups;

  DeepSpeedFile() = default;

  std::function<Batch(int)> batch_;
  std::shared_ptr<detail::deepspeed::Reading> reading_;
  bool has_optimizer_ = false;
  bool has_scheduler_ = false;
  std::vector<Key> keys_;
};

}  // namespace zerocore
