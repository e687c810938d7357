#pragma once

#include <compare>
#include <cstddef>
#include <functional>

namespace zerocore {
namespace detail {

template <class Tag>
class Id {
 public:
  /// Names nothing. Using it is a UsageError.
  constexpr Id() = default;
  constexpr explicit Id(std::size_t index) : index_(index) {}

  /// The order of registration, from 0.
  [[nodiscard]] constexpr std::size_t index() const { return index_; }

  friend constexpr auto operator<=>(const Id&, const Id&) = default;

 private:
  std::size_t index_ = static_cast<std::size_t>(-1);
};

struct ParamTag;
struct UnitTag;

}  // namespace detail

/// Names a parameter: one tensor of the model.
using ParamId = detail::Id<detail::ParamTag>;

/// Names a unit: the parameters that are gathered together.
using UnitId = detail::Id<detail::UnitTag>;

}  // namespace zerocore

template <class Tag>
struct std::hash<zerocore::detail::Id<Tag>> {
  std::size_t operator()(zerocore::detail::Id<Tag> id) const noexcept { return id.index(); }
};
