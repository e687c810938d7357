#pragma once

#include <zerocore/storage/chunk_storage.hpp>

namespace zerocore {

/// Keeps only the bf16 weight. Updates round to it stochastically, so those far below its last bit count on average.
struct NoMaster {
  using Element = void;

  template <class V>
  ZEROCORE_KERNEL static V load(MasterBlock<V, bf16, Element> block) {
    return V::load(block.weights);
  }

  template <class V>
  ZEROCORE_KERNEL static typename V::Bits store(MasterBlock<V, bf16, Element> block, const V& master) {
    return (with_plain_nan(master).bits() + (block.random >> 16)) >> 16;
  }
};

template <>
inline constexpr bool splits_across_threads<NoMaster> = true;
static_assert(MasterStorage<NoMaster>);

}  // namespace zerocore
