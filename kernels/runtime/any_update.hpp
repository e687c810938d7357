#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include <zerocore/engine/binding/chunk_kernels.hpp>
#include <zerocore/runtime/any_optimizer.hpp>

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
}

/// A built-in rule whose groups are kept as AnyHyper. To the ranks and to checkpoints they look like the rule's own.
template <class Rule>
class UpdateOfAnyHyper final : public UpdateBy<Rule> {
  using Hyper = typename Rule::Hyper;

 public:
  UpdateOfAnyHyper(Rule& rule, const Config& config) : rule_(rule), name_(to_string(config.rule)) {
    for (const GroupConfig& given : config.options.groups) {
      AnyHyper& group = groups_.emplace_back();
      for_each_setting(defaults_, group, [](const char*, auto from, auto& to) { to = from; });
      for_each_setting(given, group, [&](const char* name, const auto& from, auto& to) {
        if (from && find(name) == own_.end()) refuse(groups_.size() - 1, name);
        to = from.value_or(to);
      });
    }
  }

  PolicyState state() override { return state_of("Update", rule_); }
  [[nodiscard]] std::size_t group_count() const override { return groups_.size(); }
  void* groups() override { return groups_.data(); }

  /// A setting that is not the rule's is listed once it is not 0, so that all ranks hear of it.
  std::vector<Field> group_fields(std::size_t group) override {
    std::vector<Field> fields = own_;
    for_each_setting(groups_[group], groups_[group], [&](const char* name, auto& value, auto&) {
      if (const auto own = find(name); own != own_.end()) {
        fields[to_size(own - own_.begin())].target = &value;
      } else if (value != 0) {
        fields.push_back({name, &value, {}});
      }
    });
    return fields;
  }

  void try_group(std::size_t group, std::int64_t) const override {
    for_each_setting(groups_[group], groups_[group], [&](const char* name, auto value, auto) {
      if (value != 0 && find(name) == own_.end()) refuse(group, name);
    });
  }

  [[nodiscard]] typename Rule::Coefficients prepare(std::size_t group, std::int64_t step) const override {
    Hyper hyper;
    for_each_setting(hyper, groups_[group], [](const char*, auto& to, auto from) { to = from; });
    return rule_.prepare({hyper, step});
  }

 private:
  [[nodiscard]] auto find(std::string_view name) const { return std::ranges::find(own_, name, &Field::name); }

  [[noreturn]] void refuse(std::size_t group, const char* setting) const {
    throw UsageError(text("group ", group, " sets ", setting, ", which the rule '", name_, "' does not have"));
  }

  Rule& rule_;
  const char* name_;
  Hyper defaults_;
  std::vector<Field> own_ = fields_of(defaults_);
  std::vector<AnyHyper> groups_;
};

}  // namespace zerocore::detail::runtime
