#pragma once

#include <zerocore/storage/fp32.hpp>

namespace zerocore {

/// Keeps only the fp32 master at stage 3, and rounds it for each gather. Below stage 3 it is Fp32Master.
struct CastOnGather : Fp32Master {
  static constexpr bool keeps_weights = false;
};

template <>
inline constexpr bool splits_across_threads<CastOnGather> = true;
static_assert(MasterStorage<CastOnGather>);

}  // namespace zerocore
