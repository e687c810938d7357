#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include <zerocore/checkpoint/elements.hpp>
#include <zerocore/checkpoint/options.hpp>
#include <zerocore/checkpoint/own_state.hpp>
#include <zerocore/checkpoint/results.hpp>
#include <zerocore/checkpoint/settings.hpp>

namespace zerocore::detail::checkpoint {

/// How a checkpoint's index maps onto an optimizer. Construction refuses one that does not fit, and changes nothing.
class Fit {
 public:
  LoadRecord record;

  Fit(Core& core, Index& index, Path path, const LoadOptions& options)
      : core_(core), index_(index), path_(std::move(path)), options_(options) {
    match_parameters();
    choose_groups();
  }

  /// Null if the checkpoint lacks the parameter.
  [[nodiscard]] const SavedParameter* source(std::size_t param) const { return sources_[param]; }

  /// All but the tensors.
  void restore_rest() {
    restore_progress();
    restore_history();
    restore_settings();
  }

 private:
  /// Who trains in a group, and what becomes of its settings.
  struct Group {
    bool resumes = false;  ///< Some of its parameters go on from their saved state.
    bool starts = false;   ///< Some begin to train.
    bool changes_rule = false;
    bool is_restored = false;
  };

  void match_parameters() {
    const Manifest& manifest = core_.manifest();
    sources_.resize(manifest.parameter_count());
    for (const SavedParameter& saved : index_.parameters) {
      const auto param = manifest.find(saved.name);
      if (!param) {
        record.unmatched.extra.push_back(saved.name);
        continue;
      }
      if (const SavedParameter* other = std::exchange(sources_[param->index()], &saved)) {
        refuse(path_, "holds ", in_quotes(other->name), " and ", in_quotes(saved.name),
               " apart, but the model ties them");
      }
      const ParamSpec& spec = manifest.spec(*param);
      if (saved.trainable && spec.trainable) match_state(saved, *param);
      match_shape(saved, spec);
      if (saved.group != spec.group && saved.trainable && spec.trainable && !options_.keep_group_settings) {
        refuse(path_, "has ", in_quotes(saved.name), " in group ", saved.group, ", but the model has it in group ",
               spec.group, " (see keep_group_settings)");
      }
    }
    for (std::size_t p = 0; p < sources_.size(); ++p) {
      if (sources_[p] == nullptr) record.unmatched.missing.push_back(manifest.name(ParamId(p)));
    }
    record.unmatched.require_allowed(path_, options_.allow_missing, options_.allow_extra);
    for (const auto* partial : {&record.unmatched.missing, &record.grown}) {
      if (core_.partly_loaded_by().empty() || partial->empty()) continue;
      refuse(path_, "cannot repair what ", core_.partly_loaded_by(), " left: it lacks all or part of ",
             some_names(*partial));
    }
  }

  void match_shape(const SavedParameter& saved, const ParamSpec& spec) {
    const bool grown = !spec.shape.empty() && spec.shape.size() == saved.shape.size() &&
                       spec.shape[0] > saved.shape[0] &&
                       std::equal(spec.shape.begin() + 1, spec.shape.end(), saved.shape.begin() + 1);
    if (grown && options_.allow_grown) return record.grown.push_back(spec.name);
    try {
      require_shape(path_, saved.name, saved.shape, spec.shape);
    } catch (const CheckpointError& error) {
      fail<CheckpointError>(error.what(), grown ? " (see allow_grown)" : "");
    }
  }

  void match_state(const SavedParameter& saved, ParamId param) {
    const auto group = to_size(core_.manifest().spec(param).group);
    const std::string was = saved.group < std::ssize(index_.rules) ? index_.rules[to_size(saved.group)] : "";
    const std::string now = rule_name(core_.policies(), group);
    const std::vector<std::string>& found = saved.moments ? *saved.moments : index_.moments;
    const std::vector<std::string> wanted = names_of(core_.moments(core_.layout().chunk_of(param)));
    if (!std::ranges::is_permutation(found, wanted)) {
      refuse(path_, "is of another update rule", was.empty() ? "" : ", " + was, ": its moments for ",
             Quoted{saved.name}, " are ", some_names(found), ", and those of ", now, " are ", some_names(wanted),
             ". To change rules, export the weights and import them");
    }
    if (index_.has_average && !core_.formats().averages && !options_.allow_lost_average) {
      refuse(path_,
             "has a moving average of the weights, which this optimizer would lose: set Options::average_decay, or "
             "allow_lost_average");
    }
    if (was.empty() || was == now) return;
    groups_[group].changes_rule = true;
    const auto is_adam = [](const std::string& rule) { return rule == "Adam" || rule == "AdamW"; };
    if (options_.allow_other_rule || (is_adam(was) && is_adam(now))) return;
    refuse(path_, "is of another update rule: ", Quoted{saved.name}, " was trained by ", was,
           ", and would go on under ", now, " (see allow_other_rule)");
  }

  /// Saved settings belong to the parameters that were trained with them. A group that has only new ones keeps the
  /// program's, and so does one whose new ones would inherit the rate 0 at which a schedule ended.
  void choose_groups() {
    for (std::size_t p = 0; p < sources_.size(); ++p) {
      const ParamSpec& spec = core_.manifest().spec(ParamId(p));
      if (!spec.trainable) continue;
      const bool resumes = sources_[p] != nullptr && sources_[p]->trainable;
      groups_[to_size(spec.group)].resumes |= resumes;
      groups_[to_size(spec.group)].starts |= !resumes || sources_[p]->shape != spec.shape;
    }
    for (std::size_t g = 0; g < std::min(groups_.size(), index_.groups.size()) && !options_.keep_group_settings; ++g) {
      Group& group = groups_[g];
      Scalars& saved = index_.groups[g];
      const auto rate = saved.find("lr");
      const bool has_ended = rate != saved.end() && rate->second == Scalar(0.0);
      if ((group.starts && (!group.resumes || has_ended)) || (group.changes_rule && options_.allow_other_rule))
        continue;
      if (group.changes_rule) saved.erase("weight_decay");  // which means another thing to Adam than to AdamW
      const auto misfit = find_misfit(saved, core_.policies().update->group_fields(g));
      if (misfit && group.resumes)
        refuse(path_, "is of another update rule: this one has no setting like ", Quoted{*misfit},
               " (see keep_group_settings)");
      group.is_restored = !misfit;
    }
  }

  void restore_progress() {
    Progress& progress = core_.progress();
    progress.futile_skips = index_.futile_skips;
    progress.applied_steps = index_.applied_steps;
    progress.expected_passes = index_.expected_passes;
    progress.seed = index_.seed.value_or(progress.seed);
    for (std::size_t p = 0; p < sources_.size(); ++p) {
      const ParamSpec& spec = core_.manifest().spec(ParamId(p));
      if (sources_[p] != nullptr && sources_[p]->checksums.empty()) progress.own_weights.insert(p);
      if (sources_[p] == nullptr || !spec.trainable) continue;
      const SavedParameter& saved = *sources_[p];
      const bool has_grown = saved.shape != spec.shape;
      progress.steps[p] = has_grown && saved.shape[0] == 0 ? 0 : saved.steps;
      std::vector<LateRows>& late = progress.late[p] = saved.late;
      if (has_grown && progress.steps[p] > (late.empty() ? 0 : late.back().lag))
        late.push_back({saved.shape[0], saved.steps});
      saved.frozen ? progress.frozen.insert(p) : progress.frozen.erase(p);
    }
  }

  /// A run that takes only part of a checkpoint does not replace it, and so may never prune it.
  void restore_history() {
    constexpr std::ptrdiff_t most_runs = 1000;
    RunHistory& history = core_.progress().history;
    history.stamps.push_back(history.resumed_from = index_.stamp);
    const bool whole = record.unmatched.missing.empty() && record.unmatched.extra.empty() &&
                       (!index_.has_average || core_.formats().averages);
    if (whole && index_.lineage.back().run == history.run) return;  // It has gone back to one of its own.
    history.run = new_run();
    Lineage& runs = history.earlier_runs = index_.lineage;
    if (!whole && runs.back().stamp > 0) --runs.back().stamp;
    if (std::ssize(runs) > most_runs) runs.erase(runs.begin() + 1, runs.end() - most_runs);
  }

  /// Another precision has another scaler, so a policy that does not fit is no error.
  void restore_settings() {
    for (std::size_t group = 0; group < groups_.size(); ++group) {
      if (groups_[group].is_restored) restore(index_.groups[group], core_.policies().update->group_fields(group));
    }
    for (const PolicyState& policy : core_.policies().states()) {
      const Scalars& values = index_.policies[std::string(policy.slot)];
      if (values.empty() != policy.fields.empty() || find_misfit(values, policy.fields)) {
        record.unrestored_policies.emplace_back(policy.slot);
      } else {
        restore(values, policy.fields);
      }
    }
    if (index_.has_average != core_.formats().averages) record.unrestored_policies.emplace_back("average");
  }

  Core& core_;
  Index& index_;
  Path path_;
  LoadOptions options_;
  std::vector<const SavedParameter*> sources_;  ///< For each of the model's parameters.
  std::vector<Group> groups_ = std::vector<Group>(core_.policies().update->group_count());
};

}  // namespace zerocore::detail::checkpoint
