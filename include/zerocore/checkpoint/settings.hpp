#pragma once

#include <algorithm>
#include <concepts>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include <zerocore/binding/arithmetic.hpp>
#include <zerocore/binding/composition.hpp>
#include <zerocore/checkpoint/index.hpp>
#include <zerocore/engine/state/state_fields.hpp>
#include <zerocore/kernels/state_kernels.hpp>
#include <zerocore/update/update_rule.hpp>

// Between the fields of groups and policies, and their saved values.

namespace zerocore::detail::checkpoint {

/// The type in which a field of type T is saved.
template <class T>
using SavedAs =
    std::conditional_t<std::same_as<T, bool>, bool, std::conditional_t<std::integral<T>, std::int64_t, double>>;

inline Scalars values_of(const std::vector<Field>& fields) {
  Scalars values;
  for (const Field& field : fields) {
    const Scalar value = std::visit([]<class T>(const T* target) { return Scalar(SavedAs<T>(*target)); }, field.target);
    if (!values.emplace(field.name, value).second) {
      throw UsageError("a policy or a Hyper has two fields named " + in_quotes(field.name) + ", so it cannot be saved");
    }
  }
  return values;
}

/// Of the policies that are alike on all ranks, or of the others.
inline PolicyValues values_of(Composition& policies, bool same_on_all_ranks) {
  PolicyValues values;
  for (const PolicyState& policy : policies.states()) {
    if (policy.same_on_all_ranks != same_on_all_ranks || policy.fields.empty()) continue;
    values.emplace(policy.slot, values_of(policy.fields));
  }
  return values;
}

/// The name of a value that no field can take, which shows that another type saved it. A field with no value is no
/// misfit, since a type may gain fields.
inline std::optional<std::string> find_misfit(const Scalars& values, const std::vector<Field>& fields) {
  for (const auto& entry : values) {
    const auto takes = [&]<class T>(const T*) {
      const auto* value = std::get_if<SavedAs<T>>(&entry.second);
      if constexpr (std::same_as<T, int>) return value != nullptr && std::in_range<int>(*value);
      return value != nullptr;
    };
    const auto field = std::ranges::find(fields, entry.first, &Field::name);
    if (field == fields.end() || !std::visit(takes, field->target)) return entry.first;
  }
  return std::nullopt;
}

/// `values` has no misfit.
inline void restore(const Scalars& values, const std::vector<Field>& fields) {
  for (const Field& field : fields) {
    const auto value = values.find(std::string(field.name));
    if (value == values.end()) continue;
    std::visit([&]<class T>(T* target) { *target = static_cast<T>(std::get<SavedAs<T>>(value->second)); },
               field.target);
  }
}

inline std::vector<std::string> names_of(std::span<const Moment> moments) {
  std::vector<std::string> names;
  for (const Moment& moment : moments) names.emplace_back(moment.name);
  return names;
}

/// Those of all the groups' rules, each once.
inline std::vector<std::string> all_moment_names(const Arithmetic& arithmetic) {
  const std::vector<std::size_t>& used = arithmetic.formats.rule_of_group;
  std::vector<std::string> names;
  for (std::size_t rule = 0; rule < arithmetic.rules.size(); ++rule) {
    if (!used.empty() && std::ranges::count(used, rule) == 0) continue;
    for (const Moment& moment : arithmetic.rules[rule].rule->moments()) {
      if (std::ranges::count(names, moment.name) == 0) names.emplace_back(moment.name);
    }
  }
  return names;
}

/// A group's rule, as its type is named without namespaces and template arguments, which compilers spell differently.
inline std::string rule_name(const Composition& policies, std::size_t group) {
  std::string_view name = policies.update->rule_name(group);
  while (name.ends_with('>')) {
    int depth = 0;
    do {
      depth += name.back() == '>' ? 1 : name.back() == '<' ? -1 : 0;
      name.remove_suffix(1);
    } while (depth > 0 && !name.empty());
  }
  return std::string(name.substr(name.rfind(':') + 1));
}

/// The name of the tensor that holds a rank's slice of a parameter's field.
inline std::string tensor_name(std::span<const Moment> moments, StateField field, const std::string& parameter) {
  const std::string_view prefix = field.is_master()    ? "weight"
                                  : field.is_average() ? "weight_average"
                                  : field.is_working() ? "weight_working"
                                                       : moments[to_size(field.moment)].name;
  return std::string(prefix) + "/" + parameter;
}

}  // namespace zerocore::detail::checkpoint
