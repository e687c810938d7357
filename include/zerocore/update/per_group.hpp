#pragma once

#include <concepts>
#include <tuple>
#include <utility>
#include <variant>

#include <zerocore/update/layerwise_rule.hpp>
#include <zerocore/update/matrix_rule.hpp>

namespace zerocore {
namespace detail {

/// Holds a rule to the one concept that it has set out to meet, so that the compiler says what it lacks of that. A
/// LayerwiseRule with a misspelt member would otherwise pass as an UpdateRule, and run without its norms.
template <class U>
struct CheckedRule {
  static_assert(UpdateRule<U>);
};
template <class U>
requires requires { U::norm_count; }
struct CheckedRule<U> {
  static_assert(LayerwiseRule<U>);
};
template <class U>
requires requires { U::scratch_count; }
struct CheckedRule<U> {
  static_assert(MatrixRule<U>);
};

template <class Hyper, class... Rules>
inline constexpr bool picks_one_rule = (0 + ... + int{std::same_as<Hyper, typename Rules::Hyper>}) == 1;

}  // namespace detail

/// Gives each group of parameters a rule of its own, and only that rule's state. The type of a group's Hyper picks its
/// rule, for good: `{.groups = {Muon::Hyper{.lr = 0.02}, AdamW::Hyper{.lr = 3e-4}}}`.
template <class... Rules>
struct PerGroup {
  static_assert((detail::picks_one_rule<typename Rules::Hyper, Rules...> && ...),
                "Each rule of a PerGroup needs a Hyper type of its own, since that type is what picks the rule.");

  using Hyper = std::variant<typename Rules::Hyper...>;

  std::tuple<Rules...> rules{};

  PerGroup() = default;
  explicit PerGroup(Rules... instances) : rules(std::move(instances)...) {}
};

namespace detail {

template <class U>
inline constexpr bool is_per_group = false;
template <class... Rules>
inline constexpr bool is_per_group<PerGroup<Rules...>> = true;

/// Calls `visit(rule)` on each rule of an Update slot's policy.
template <class U, class Visit>
void for_each_rule(U& update, const Visit& visit) {
  if constexpr (is_per_group<U>) {
    std::apply([&](auto&... rule) { (visit(rule), ...); }, update.rules);
  } else {
    visit(update);
  }
}

}  // namespace detail
}  // namespace zerocore
