#pragma once

#include <concepts>
#include <exception>
#include <type_traits>
#include <utility>

// Picking policy instances out of an argument list, where they stand in any order.

namespace zerocore::detail {

template <class Policy, class... Given>
inline constexpr int times_given = (0 + ... + int{std::same_as<std::remove_cvref_t<Given>, Policy>});

template <class Given, class P>
concept InstanceOf = times_given < std::remove_cvref_t<Given>,
typename P::Device, typename P::Comm, typename P::Sharding, typename P::Placement, typename P::Scaler, typename P::Norm,
    typename P::Update, typename P::Observer >> 0;

template <class P, class... Given>
constexpr void check_instances() {
  static_assert((InstanceOf<Given, P> && ...),
                "An instance was passed whose type is in no slot. Name it in Policies too, as in Comm<MpiComm>.");
  static_assert(((times_given<std::remove_cvref_t<Given>, Given...> == 1) && ...),
                "Two instances of one policy were passed.");
}

template <class Policy>
Policy instance() {
  static_assert(std::is_default_constructible_v<Policy>,
                "This policy has no default constructor, so pass an instance of it after the options.");
  if constexpr (std::is_default_constructible_v<Policy>) {
    return Policy();
  } else {
    std::terminate();  // never compiled; it only spares the user a second error
  }
}

/// The argument of this type, or else a default-constructed one.
template <class Policy, class First, class... Rest>
Policy instance([[maybe_unused]] First&& first, [[maybe_unused]] Rest&&... rest) {
  if constexpr (std::same_as<std::remove_cvref_t<First>, Policy>) {
    return std::forward<First>(first);
  } else {
    return instance<Policy>(std::forward<Rest>(rest)...);
  }
}

}  // namespace zerocore::detail
