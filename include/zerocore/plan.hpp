#pragma once

#include <zerocore/binding/formats.hpp>
#include <zerocore/binding/instances.hpp>
#include <zerocore/binding/policy_bindings.hpp>
#include <zerocore/forecast.hpp>
#include <zerocore/layout/plan_result.hpp>
#include <zerocore/options.hpp>
#include <zerocore/policies.hpp>

namespace zerocore {
namespace detail {

ZEROCORE_DETAIL_CORE Plan make_plan(const Manifest& manifest, int ranks, const Formats& policies,
                                    const Settings& settings, const AnySharding& sharding, AnyPlacement& placement,
                                    bool accelerated);

}  // namespace detail

/// What the fullest of `ranks` ranks would hold and send, with these policies. It allocates no model memory, and needs
/// neither the device nor the communicator. Instances of the shard strategy and the placement may follow the options.
template <class P = Policies<>, class... Instances>
Plan plan(const Manifest& manifest, int ranks, const Options<typename P::Update::Hyper>& options = {},
          const Instances&... instances) {
  detail::check_instances<P, Instances...>();
  const auto sharding = detail::instance<typename P::Sharding>(instances...);
  auto placement = detail::instance<typename P::Placement>(instances...);
  detail::BoundPlacement bound(placement);
  return detail::make_plan(manifest, ranks, detail::formats_of<P>(options.groups), detail::settings_of(options),
                           detail::BoundSharding(sharding), bound, detail::HasOwnMemory<typename P::Device>);
}

}  // namespace zerocore

#if defined(ZEROCORE_DETAIL_DEFINES_CORE)
#include <zerocore/plan.ipp>
#endif
