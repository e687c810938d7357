#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include <zerocore/runtime/any_optimizer.hpp>

#include <zerocore/runtime/choices.hpp>

namespace zerocore::detail::runtime {

/// Calls `visit(name, a's setting, b's setting)` for each setting of an AnyHyper that `a` has too.
template <class A, class B, class Visit>
void for_each_setting(A& a, B& b, const Visit& visit) {
  visit("lr", a.lr, b.lr);
  visit("weight_decay", a.weight_decay, b.weight_decay);
  if constexpr (requires { a.beta1; }) visit("beta1", a.beta1, b.beta1);
  if constexpr (requires { a.beta2; }) visit("beta2", a.beta2, b.beta2);
  if constexpr (requires { a.eps; }) visit("eps", a.eps, b.eps);
  if constexpr (requires { a.momentum; }) visit("momentum", a.momentum, b.momentum);
  if constexpr (requires { a.dampening; }) visit("dampening", a.dampening, b.dampening);
  if constexpr (requires { a.nesterov; }) visit("nesterov", a.nesterov, b.nesterov);
  if constexpr (requires { a.ns_steps; }) {
    visit("ns_a", a.ns_a, b.ns_a);
    visit("ns_b", a.ns_b, b.ns_b);
    visit("ns_c", a.ns_c, b.ns_c);
    visit("ns_steps", a.ns_steps, b.ns_steps);
    visit("match_rms_adamw", a.match_rms_adamw, b.match_rms_adamw);
    visit("polar_express", a.polar_express, b.polar_express);
  }
  if constexpr (requires { a.max_coeff; }) {
    visit("min_coeff", a.min_coeff, b.min_coeff);
    visit("max_coeff", a.max_coeff, b.max_coeff);
    visit("debias_moments", a.debias_moments, b.debias_moments);
    visit("debias_rate", a.debias_rate, b.debias_rate);
    visit("eps_inside_sqrt", a.eps_inside_sqrt, b.eps_inside_sqrt);
  }
}

/// Groups of any built-in rules, kept as AnyHyper. To the ranks and to checkpoints they look like the rules' own.
class UpdateOfAnyHyper final : public AnyUpdate {
 public:
  explicit UpdateOfAnyHyper(const Config& config)
      : groups_(config.options.groups.size()), rules_(config.options.groups.size()) {
    for (std::size_t group = 0; group < groups_.size(); ++group) {
      const GroupConfig& given = config.options.groups[group];
      Rules::visit(given.rule.value_or(config.rule), [&]<class R>(R) { take_defaults<R>(group); });
      for_each_setting(given, groups_[group], [&](const char* name, const auto& from, auto& to) {
        if (from) require_own(group, name);
        to = from.value_or(to);
      });
    }
  }

  PolicyState state() override {
    const bool one = !rules_.empty() && std::ranges::count(rules_, rules_[0].type, &OfRule::type) == std::ssize(rules_);
    return {"Update", one ? rules_[0].type : "a rule for each group"};
  }
  [[nodiscard]] std::size_t group_count() const override { return groups_.size(); }
  void* groups() override { return groups_.data(); }
  [[nodiscard]] std::string_view rule_name(std::size_t group) const override { return rules_[group].type; }

  /// A setting that is not the rule's is listed once it is not 0, so that all ranks hear of it.
  std::vector<Field> group_fields(std::size_t group) override {
    std::vector<Field> fields = rules_[group].fields;
    for_each_setting(groups_[group], groups_[group], [&](const char* name, auto& value, auto&) {
      if (value != 0 && !is_own(group, name)) fields.push_back({name, &value, {}});
    });
    return fields;
  }

  void try_group(std::size_t group, std::int64_t) const override {
    for_each_setting(groups_[group], groups_[group], [&](const char* name, auto value, auto) {
      if (value != 0) require_own(group, name);
    });
  }

  template <class Rule>
  [[nodiscard]] static typename Rule::Hyper settings(const AnyUpdate& self, std::size_t group) {
    typename Rule::Hyper hyper;
    for_each_setting(hyper, static_cast<const UpdateOfAnyHyper&>(self).groups_[group],
                     [](const char*, auto& to, auto from) { to = from; });
    return hyper;
  }

 private:
  struct OfRule {
    const char* name = nullptr;
    std::string_view type;
    std::vector<Field> fields;  ///< The rule's own, within the group's AnyHyper.
  };

  template <class Chosen>
  void take_defaults(std::size_t group) {
    typename Chosen::Type::Hyper defaults;
    OfRule& rule = rules_[group] = {name_of(Chosen::value), type_name<typename Chosen::Type>(), fields_of(defaults)};
    for_each_setting(defaults, groups_[group], [&](const char* name, auto from, auto& to) {
      to = from;
      std::ranges::find(rule.fields, name, &Field::name)->target = &to;
    });
  }

  [[nodiscard]] bool is_own(std::size_t group, std::string_view setting) const {
    return std::ranges::count(rules_[group].fields, setting, &Field::name) > 0;
  }

  void require_own(std::size_t group, const char* setting) const {
    if (is_own(group, setting)) return;
    fail<UsageError>("group ", group, " sets ", setting, ", which the rule '", rules_[group].name, "' does not have");
  }

  std::vector<AnyHyper> groups_;
  std::vector<OfRule> rules_;  ///< For each group.
};

}  // namespace zerocore::detail::runtime
