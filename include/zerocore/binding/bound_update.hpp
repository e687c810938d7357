#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include <zerocore/binding/policy_bindings.hpp>
#include <zerocore/update/per_group.hpp>

namespace zerocore::detail {

/// The Update slot's policy, which is one rule or a PerGroup, with the groups' settings.
template <class U>
class BoundUpdate final : public AnyUpdate {
 public:
  BoundUpdate(U& update, const std::vector<typename U::Hyper>& groups)
      : update_(update), groups_(groups), built_with_(groups_) {}

  PolicyState state() override {
    PolicyState state = state_of("Update", update_);
    if constexpr (is_per_group<U>) {
      state.names_its_state = true;
      std::size_t position = 0;
      for_each_rule(update_, [&](auto& rule) {
        PolicyState own = state_of("Update", rule);
        // Two rules may use the same name.
        for (Field& field : own.fields)
          field.name = names_.try_emplace(text(position, ".", field.name), 0).first->first;
        state.fields.insert(state.fields.end(), own.fields.begin(), own.fields.end());
        state.settings.insert(state.settings.end(), own.settings.begin(), own.settings.end());
        state.names_its_state = state.names_its_state && own.names_its_state;
        ++position;
      });
    }
    return state;
  }

  [[nodiscard]] std::size_t group_count() const override { return groups_.size(); }
  void* groups() override { return groups_.data(); }

  std::vector<Field> group_fields(std::size_t group) override {
    if constexpr (is_per_group<U>) {
      return std::visit([](auto& hyper) { return fields_of(hyper); }, groups_[group]);
    } else {
      return fields_of(groups_[group]);
    }
  }

  [[nodiscard]] std::string_view rule_name(std::size_t group) const override {
    std::string_view name;
    with_rule(groups_[group], [&]<class Rule>(const Rule&, const auto&) { name = type_name<Rule>(); });
    return name;
  }

  void try_group(std::size_t group, std::int64_t step) const override {
    if constexpr (is_per_group<U>) {
      if (groups_[group].index() != built_with_[group].index()) {
        fail<UsageError>("group ", group, " was given the settings of ", rule_name(group),
                         ", but a group keeps the rule that it was constructed with");
      }
    }
    with_rule(groups_[group], [&](const auto& rule, const auto& hyper) {
      static_cast<void>(rule.prepare({hyper, step}));
    });
  }

  template <class Rule>
  [[nodiscard]] static typename Rule::Hyper settings(const AnyUpdate& self, std::size_t group) {
    const typename U::Hyper& hyper = static_cast<const BoundUpdate&>(self).groups_[group];
    if constexpr (is_per_group<U>) {
      const auto* own = std::get_if<typename Rule::Hyper>(&hyper);  // If it is not, `try_group` refuses the step.
      return own != nullptr ? *own
                            : std::get<typename Rule::Hyper>(static_cast<const BoundUpdate&>(self).built_with_[group]);
    } else {
      return hyper;
    }
  }

  [[nodiscard]] U& update() const { return update_; }

 private:
  /// Calls `see(rule, its Hyper)`.
  template <class See>
  void with_rule(const typename U::Hyper& group, const See& see) const {
    for_each_rule(update_, [&]<class Rule>(const Rule& rule) {
      if constexpr (!is_per_group<U>) {
        see(rule, group);
      } else if (const auto* hyper = std::get_if<typename Rule::Hyper>(&group)) {
        see(rule, *hyper);
      }
    });
  }

  U& update_;
  std::vector<typename U::Hyper> groups_;
  std::vector<typename U::Hyper> built_with_;
  Numbering names_;  ///< Owns the names of a PerGroup's fields.
};

}  // namespace zerocore::detail
