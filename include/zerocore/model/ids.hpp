#pragma once

#include <compare>
#include <cstddef>
#include <functional>

namespace zerocore {
// In a namespace with no functions, so that argument-dependent lookup brings none into a user's calls.
namespace detail::ids {

template <class Tag>
class Id {
 public:
  /// Names nothing. Using it is a UsageError.
  constexpr Id() = default;
  constexpr explicit Id(std::size_t index) : index_(index) {}

  /// The order of registration, from 0.
  [[nodiscard]] constexpr std::size_t index() const { return index_; }

  friend constexpr bool operator==(Id a, Id b) { return a.index_ == b.index_; }
  friend constexpr std::strong_ordering operator<=>(Id a, Id b) { return a.index_ <=> b.index_; }

 private:
  std::size_t index_ = static_cast<std::size_t>(-1);
};

struct ParamTag;
struct UnitTag;

}  // namespace detail::ids

/// Names a parameter: one tensor of the model.
using ParamId = detail::ids::Id<detail::ids::ParamTag>;

/// Names a unit: the parameters that are gathered together.
using UnitId = detail::ids::Id<detail::ids::UnitTag>;

}  // namespace zerocore

template <class Tag>
struct std::hash<zerocore::detail::ids::Id<Tag>> {
  std::size_t operator()(zerocore::detail::ids::Id<Tag> id) const noexcept { return id.index(); }
};
