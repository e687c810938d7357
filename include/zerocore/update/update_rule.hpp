#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>

#include <zerocore/model/fields.hpp>
#include <zerocore/numeric/kernel.hpp>

namespace zerocore {

/// Describes a number that a rule keeps for each element. It starts at zero.
struct Moment {
  std::string_view name{};  ///< Its name in checkpoints.
  bool squared = false;     ///< It averages squares: it is never negative, and the rule may divide by its root.
};

/// What a rule knows when it prepares one parameter's step.
template <class Hyper>
struct UpdateContext {
  Hyper hyper{};          ///< Of the parameter's group.
  std::int64_t step = 1;  ///< How many steps this parameter has taken, this one included.
};

/// A block of elements in mid-update. `V` is the value type: it behaves as a float, but holds several.
template <class V, std::size_t Moments>
struct UpdateBlock {
  V weight;    ///< The fp32 master.
  V gradient;  ///< Unscaled and clipped.
  V moment[Moments == 0 ? 1 : Moments];
};

namespace detail {

/// The rule whose kernels a rule takes. Naming another that has the same spares compiling them twice.
template <class Rule>
struct KernelsOf {
  using Type = Rule;
};

/// What every kind of rule has.
template <class U>
concept PreparesSteps = std::default_initializable<typename U::Hyper> && HasFields<typename U::Hyper> &&
    std::is_trivially_copyable_v<typename U::Coefficients> &&
    requires(const U& rule, const UpdateContext<typename U::Hyper>& context) {
  { U::moments } -> std::convertible_to<std::array<Moment, U::moments.size()>>;
  { rule.prepare(context) } -> std::same_as<typename U::Coefficients>;
};

}  // namespace detail

/// An element-wise update, written once for every processor. A rule has:
/// - `Hyper`, a group's settings, with a member `void fields(Fields&)`;
/// - `moments`, a constexpr std::array of Moment;
/// - `Coefficients prepare(const UpdateContext<Hyper>&)`, which runs on the host;
/// - `template <class V> ZEROCORE_KERNEL static void apply(const Coefficients&, UpdateBlock<V, N>&)`.
template <class U>
concept UpdateRule = detail::PreparesSteps<U> &&
    requires(typename U::Coefficients coefficients, UpdateBlock<detail::ProbeLanes, U::moments.size()>& block) {
  U::apply(coefficients, block);
};

}  // namespace zerocore
