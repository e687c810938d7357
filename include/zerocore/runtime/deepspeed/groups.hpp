// The groups that DeepSpeed would make of a Config's, and the rate that its file gives each.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <zerocore/model/model_hooks.hpp>
#include <zerocore/option_checks.hpp>
#include <zerocore/runtime/any_update.hpp>
#include <zerocore/runtime/deepspeed/reading.hpp>
#include <zerocore/runtime/deepspeed/spelling.hpp>

namespace zerocore::detail::deepspeed {

class Groups {
 public:
  /// `config` was read from a file.
  explicit Groups(const Config& config) : file_(config.deepspeed.value()), config_(config) {
    const Reading& file = *file_.reading_;
    std::vector<GroupConfig>& groups = config_.options.groups;
    for (std::size_t index = 0; index < config.options.groups.size(); ++index) {
      const Config::Rule rule = groups[index].rule.value_or(config.rule);
      const bool is_split = file.auxiliary && rule == Config::Rule::muon && !groups[index].rule;
      adam_halves_.push_back(is_split ? std::optional(groups.size()) : std::nullopt);
      if (is_split) groups.push_back(take_adam_half(groups[index]));
      if (rule == file.defaults.rule) inherit(groups[index], file.defaults);
      if (file.auxiliary && rule == file.auxiliary->rule) inherit(groups[index], *file.auxiliary);
      groups[index].lr = groups[index].lr.value_or(file.rate());
    }
    order_.resize(adam_halves_.size());
    std::iota(order_.begin(), order_.end(), 0U);
  }

  /// With every group that the optimizer will have, and what those take from the file.
  [[nodiscard]] const Config& config() const { return config_; }

  /// Moves the parameters that DeepSpeed does not give to Muon into the Adam halves of their groups. Those that are
  /// there already stay, since a plan may be asked of an optimizer's own manifest.
  void assign(Manifest& manifest) {
    if (!splits()) return;
    std::vector<bool> is_used(config_.options.groups.size());
    for (std::size_t index = 0; index < manifest.parameter_count(); ++index) {
      // A Manifest derives nothing from the group or the matrices.
      auto& spec = const_cast<ParamSpec&>(manifest.spec(ParamId(index)));
      if (!spec.trainable || to_size(spec.group) >= adam_halves_.size()) continue;
      if (const std::optional<std::size_t> half = adam_halves_[to_size(spec.group)]) {
        is_for_muon(spec) ? declare_matrices(spec) : void(spec.group = static_cast<int>(*half));
      }
      is_used[to_size(spec.group)] = true;
    }
    order_.clear();
    for (std::size_t group = 0; group < adam_halves_.size(); ++group) {
      if (is_used[group]) order_.push_back(group);
      if (const std::optional<std::size_t> half = adam_halves_[group]; half && is_used[*half]) order_.push_back(*half);
    }
  }

  /// For an optimizer's construction. The hooks that it returns lead through this object, to `assign`.
  [[nodiscard]] ModelHooks follow(const ModelHooks& model) {
    static_assert(sizeof(ModelHooks) == 7 * sizeof(void*), "Pass every hook of the model on.");
    file_.reading_->is_followed = true;
    if (!splits()) {
      require_fit(file_);
      return model;
    }
    model_ = model;
    ModelHooks hooks{this};
    hooks.describe = [](void* self, Manifest& manifest) {
      Groups& groups = *static_cast<Groups*>(self);
      groups.model_.describe(groups.model_.model, manifest);
      check_groups(manifest, groups.adam_halves_.size());
      groups.assign(manifest);
      groups.require_fit(groups.file_);
    };
    hooks.initialize = pass_on<&ModelHooks::initialize>;
    if (model.weights_arrived) hooks.weights_arrived = pass_on<&ModelHooks::weights_arrived>;
    if (model.weights_left) hooks.weights_left = pass_on<&ModelHooks::weights_left>;
    if (model.weights_changing) hooks.weights_changing = pass_on<&ModelHooks::weights_changing>;
    if (model.detaching) hooks.detaching = pass_on<&ModelHooks::detaching>;
    return hooks;
  }

  [[nodiscard]] double rate(const DeepSpeedFile& file, std::int64_t applied, std::size_t group) const {
    require_fit(file);
    const auto found = std::ranges::find(order_, group);  // one that is not there has no parameters
    return file.learning_rate(applied, found == order_.end() ? 0 : to_size(found - order_.begin()), first_rate(group));
  }

  /// A group's rate when all groups are given `number`.
  [[nodiscard]] double rate_among_all(std::size_t group, double number) const {
    if (const auto applied = step_of(number)) return rate(file_, *applied, group);
    if (number != 0 && rates_differ() && (file_.has_scheduler() || file_.reading_->asked.any())) {
      fail<UsageError>("set_learning_rate(", number, ") would give every group one rate, but under the DeepSpeed file ",
                       "each has its own. Pass the number that this thread last had from the file's learning_rate(), ",
                       "unchanged, or call set_learning_rates(file, applied_steps), or set each group's rate");
    }
    return number;
  }

  /// The file's number may be meant as the schedule's or as itself, so it is refused where those differ.
  void check_rate_alone(std::size_t group, double number) const {
    const auto applied = step_of(number);
    if (!applied) return;
    const double own = rate(file_, *applied, group);
    if (is_same(number, own)) return;
    fail<UsageError>("group ", group, " was given ", number,
                     ", which is the DeepSpeed file's learning_rate(), but its ", "own rate under that file is ", own,
                     ". Name no group, so that each gets its own; or, if ", number,
                     " is meant, use set_setting(group, \"lr\", rate)");
  }

 private:
  static void inherit(GroupConfig& group, const GroupConfig& defaults) {
    runtime::for_each_setting(group, defaults,
                              [](const char*, auto& own, const auto& usual) { own = own ? own : usual; });
  }

  /// A rate that the caller gave the group holds for both halves.
  [[nodiscard]] GroupConfig take_adam_half(GroupConfig& group) const {
    const Reading& file = *file_.reading_;
    GroupConfig half{.lr = group.lr == file.defaults.lr ? std::nullopt : group.lr,
                     .beta1 = std::exchange(group.beta1, std::nullopt),
                     .beta2 = std::exchange(group.beta2, std::nullopt),
                     .eps = std::exchange(group.eps, std::nullopt),
                     .weight_decay = group.weight_decay,
                     .rule = file.auxiliary->rule};
    inherit(half, *file.auxiliary);
    return half;
  }

  static bool is_for_muon(const ParamSpec& spec) {
    const std::string name = lower_case(spec.name);
    return (spec.shape.size() >= 2 || !spec.matrices.empty()) && name.find("embed") == name.npos &&
           name.find("lm_head") == name.npos;
  }

  /// Four dimensions are a convolution's, and make one matrix. Any others make a stack.
  static void declare_matrices(ParamSpec& spec) {
    const std::vector<std::int64_t>& shape = spec.shape;
    if (!spec.matrices.empty() || shape.size() == 2) return;
    MatrixShape stack{shape[shape.size() - 2], shape.back()};
    for (std::size_t axis = 0; axis + 2 < shape.size(); ++axis) stack.count *= shape[axis];
    spec.matrices = {shape.size() == 4 ? MatrixShape{shape[0], shape[1] * shape[2] * shape[3]} : stack};
  }

  template <auto Hook, class... Arguments>
  static void pass_on(void* self, Arguments... arguments) {
    const ModelHooks& model = static_cast<const Groups*>(self)->model_;
    (model.*Hook)(model.model, arguments...);
  }

  /// A number may have been kept in a float.
  static bool is_same(double number, double rate) {
    return number == rate || number == double{static_cast<float>(rate)};
  }

  [[nodiscard]] bool splits() const { return config_.options.groups.size() > adam_halves_.size(); }
  [[nodiscard]] double first_rate(std::size_t group) const { return config_.options.groups[group].lr.value_or(0); }

  void require_fit(const DeepSpeedFile& file) const {
    file.reading_->schedule.require_groups(
        order_.size(), splits() ? ": under Muon, each half of a group counts if it has parameters" : "");
  }

  [[nodiscard]] bool rates_differ() const {
    const Schedule& schedule = file_.reading_->schedule;
    const auto is_other = [&](std::size_t group) { return first_rate(group) != first_rate(order_.front()); };
    return schedule.lists_differ || (schedule.uses_first_rates && std::ranges::any_of(order_, is_other));
  }

  /// The count of steps for which the file has just given `number`, if it has.
  [[nodiscard]] std::optional<std::int64_t> step_of(double number) const {
    const std::optional<std::int64_t> applied = file_.reading_->asked.last_on_this_thread();
    return applied && is_same(number, file_.reading_->number(*applied)) ? applied : std::nullopt;
  }

  DeepSpeedFile file_;
  Config config_;
  std::vector<std::optional<std::size_t>> adam_halves_;  ///< For each of the caller's groups. They follow those.
  std::vector<std::size_t> order_;                       ///< The groups that DeepSpeed would have, in its order.
  ModelHooks model_;
};

}  // namespace zerocore::detail::deepspeed
