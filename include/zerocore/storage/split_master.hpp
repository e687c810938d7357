#pragma once

#include <cstdint>

#include <zerocore/storage/chunk_storage.hpp>

namespace zerocore {

/// Keeps 16 more bits beside each bf16 weight, which together are the exact fp32 master. The weight is rounded to
/// nearest with ties away from zero: then the top bit of the rest alone tells whether it was rounded up.
struct SplitMaster {
  using Element = std::uint16_t;

  template <class V>
  ZEROCORE_KERNEL static V load(MasterBlock<V, bf16, Element> block) {
    const auto rest = V::Bits::load(block.elements);
    return V::from_bits(V::load(block.weights).bits() + (rest ^ half) - half);
  }

  template <class V>
  ZEROCORE_KERNEL static typename V::Bits store(MasterBlock<V, bf16, Element> block, const V& master) {
    const auto bits = with_plain_nan(master).bits();
    (bits & 0xffffU).store(block.elements);
    return (bits + half) >> 16;
  }

 private:
  static constexpr std::uint32_t half = 0x8000;
};

template <>
inline constexpr bool splits_across_threads<SplitMaster> = true;
static_assert(MasterStorage<SplitMaster>);

}  // namespace zerocore
