// The shapes of the thread blocks. tests/cuda/check_kernels.py checks each kernel's registers and length.
#pragma once

#include <cstddef>
#include <cstdint>

#include <zerocore/kernels/cuda/reduction_order.hpp>
#include <zerocore/kernels/packing_kernels.hpp>
#include <zerocore/kernels/rule_kernels.hpp>

namespace zerocore::detail::gpu {

/// Whether neighbouring threads may share a granule, each holding a few of its values.
template <class Kernel>
inline constexpr bool shares_granules = false;
template <class Weight, class Master, class Moments, class Rule>
inline constexpr bool shares_granules<UpdateKernel<StateView<Weight, Master, Moments>, Rule>> =
    (granule_of<Moments> > 1) &&
    splits_across_threads<Master>&& splits_across_threads<Moments>&& splits_across_threads<Rule>;
template <class View, class Rule>
inline constexpr bool shares_granules<DirectionKernel<View, Rule>> = shares_granules<UpdateKernel<View, Rule>>;
template <class T>
inline constexpr bool shares_granules<PackKernel<T>> = true;

template <class Kernel>
inline constexpr bool is_update = false;
template <class View, class Rule>
inline constexpr bool is_update<UpdateKernel<View, Rule>> = true;
template <class View, class Rule>
inline constexpr bool is_update<DirectionKernel<View, Rule>> = true;
template <class View, class Rule, std::size_t Term>
inline constexpr bool is_update<TermKernel<View, Rule, Term>> = true;

template <class Kernel>
struct Tuning {
  static constexpr bool thread_holds_granule = Kernel::granule > 1 && !shares_granules<Kernel>;

  /// An update reads five arrays at once, so four fp32 values of each keep enough loads in flight, and leave registers
  /// for a user's rule. With 8-bit moments it is bound by instructions, of which about 170 are the same for any number
  /// of values.
  static constexpr int items_per_thread = thread_holds_granule ? Kernel::granule
                                          : is_update<Kernel>  ? (shares_granules<Kernel> ? 8 : 4)
                                                               : gradients_per_thread;
  static constexpr int threads_per_granule = shares_granules<Kernel> ? Kernel::granule / items_per_thread : 1;
  /// Four thread blocks on an SM leave each thread 64 registers. A whole granule would spill from those.
  static constexpr int blocks_per_sm = thread_holds_granule ? 1 : 4;

  /// What a thread block takes in one turn.
  static constexpr std::int64_t items_per_block = std::int64_t{threads_per_block} * items_per_thread;
};

}  // namespace zerocore::detail::gpu
