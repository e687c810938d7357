// The bindings of the default policies, which zerocore::core holds. See linkage.hpp.
#pragma once

#include <zerocore/binding/bound_rule.hpp>
#include <zerocore/binding/bound_update.hpp>
#include <zerocore/binding/hardware.hpp>
#include <zerocore/policies.hpp>

#if defined(ZEROCORE_DETAIL_COMPILED)
namespace zerocore::detail {
ZEROCORE_DETAIL_IN_CORE class BoundHardware<HostDevice>;
ZEROCORE_DETAIL_IN_CORE class BoundTransport<SingleRank>;
ZEROCORE_DETAIL_IN_CORE class BoundPlacement<CpuPlacement>;
ZEROCORE_DETAIL_IN_CORE class BoundScaler<NoScale>;
ZEROCORE_DETAIL_IN_CORE class BoundNorm<L2Norm>;
ZEROCORE_DETAIL_IN_CORE class BoundUpdate<AdamW>;
ZEROCORE_DETAIL_IN_CORE class BoundRule<AdamW>;
}  // namespace zerocore::detail
#endif
