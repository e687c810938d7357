#pragma once

// Checkpoints, and weights in Hugging Face's format: see checkpoint/calls.hpp. This header needs nlohmann-json and
// xxHash, and links to nothing.

#include <zerocore/checkpoint/calls.hpp>
#include <zerocore/zerocore.hpp>

#if defined(ZEROCORE_DETAIL_DEFINES_CHECKPOINTS)
#include <zerocore/checkpoint/calls.ipp>
#endif

namespace zerocore {
namespace detail::checkpoint {

template <class U>
inline constexpr bool rules_can_be_saved = can_be_saved<U>;
template <class... Rules>
inline constexpr bool rules_can_be_saved<PerGroup<Rules...>> = (can_be_saved<Rules> && ...);

/// These are the policies whose state can change a result.
template <class P>
constexpr void require_hooks() {
  static_assert(can_be_saved<typename P::Scaler>,
                "This scaler has state that a checkpoint would lose: name it in a member `void fields(Fields&)`.");
  static_assert(can_be_saved<typename P::Norm>,
                "This norm has state that a checkpoint would lose: name it in a member `void fields(Fields&)`.");
  static_assert(rules_can_be_saved<typename P::Update>,
                "This update rule has state that a checkpoint would lose: name it in a member `void fields(Fields&)`.");
}

}  // namespace detail::checkpoint

// Where the policies are known, one that cannot be saved is a compile error. Otherwise it is a UsageError.

template <class M, class P>
void save(ShardedOptimizer<M, P>& optimizer, const std::filesystem::path& folder, const SaveOptions& options = {}) {
  detail::checkpoint::require_hooks<P>();
  zerocore::save(static_cast<OptimizerBase&>(optimizer), folder, options);
}

template <class M, class P>
BackgroundSave save_in_background(ShardedOptimizer<M, P>& optimizer, const std::filesystem::path& folder,
                                  const SaveOptions& options = {}) {
  detail::checkpoint::require_hooks<P>();
  return zerocore::save_in_background(static_cast<OptimizerBase&>(optimizer), folder, options);
}

}  // namespace zerocore
