#pragma once

#include <cstdint>

#include <zerocore/storage/chunk_storage.hpp>

namespace zerocore {

/// Keeps 8 more bits beside each bf16 weight, which together are the top 24 bits of an fp32 master. Updates round to
/// those stochastically. The weight is rounded from them as under SplitMaster.
struct Split24Master {
  using Element = std::uint8_t;

  template <class V>
  ZEROCORE_KERNEL static V load(MasterBlock<V, bf16, Element> block) {
    return V::from_bits(V::load(block.weights).bits() + (V::Bits::load(block.elements) << 8) - (half << 8));
  }

  template <class V>
  ZEROCORE_KERNEL static typename V::Bits store(MasterBlock<V, bf16, Element> block, const V& master) {
    const auto bits = with_plain_nan(master).bits() + (block.random >> 24) + (half << 8);
    (bits >> 8 & 0xffU).store(block.elements);
    return bits >> 16;
  }

 private:
  static constexpr std::uint32_t half = 0x80;  ///< Of a weight's last bit. The element includes it.
};

template <>
inline constexpr bool splits_across_threads<Split24Master> = true;
static_assert(MasterStorage<Split24Master>);

}  // namespace zerocore
