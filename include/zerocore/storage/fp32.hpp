#pragma once

#include <zerocore/storage/chunk_storage.hpp>

namespace zerocore {

/// Keeps an fp32 copy beside each 16-bit weight.
struct Fp32Master {
  using Element = float;

  template <class V, class Weight>
  ZEROCORE_KERNEL static V load(MasterBlock<V, Weight, Element> block) {
    return V::load(block.elements);
  }
  template <class V, class Weight>
  ZEROCORE_KERNEL static V store(MasterBlock<V, Weight, Element> block, const V& master) {
    master.store(block.elements);
    return master;
  }
};

/// Keeps moments in fp32.
struct Fp32Moments {
  using Element = float;

  template <class V>
  ZEROCORE_KERNEL static V load(MomentBlock<V, Element> block) {
    return V::load(block.elements);
  }
  template <class V>
  ZEROCORE_KERNEL static void store(MomentBlock<V, Element> block, const V& values) {
    values.store(block.elements);
  }
};

template <>
inline constexpr bool splits_across_threads<Fp32Master> = true;
static_assert(MasterStorage<Fp32Master> && MomentStorage<Fp32Moments>);

}  // namespace zerocore
