#pragma once

#include <cstdint>

#include <zerocore/storage/chunk_storage.hpp>

namespace zerocore {

/// Keeps each moment in one byte, as a share of the largest in its block of 32. Codes are spaced by the square root of
/// that share, or for squares by the fourth root, so that small values keep some precision.
struct Int8Moments {
  using Element = std::uint8_t;
  using Scale = float;  // A narrower one could not follow a decay of 0.1% a step.
  static constexpr int granule = 32;

  template <class V>
  ZEROCORE_KERNEL static V load(MomentBlock<V, Element, Scale> block) {
    const V code = V::load(block.elements);
    // Both products round to exactly 1 for the last code, so a block's largest value comes back unchanged.
    const V share = block.squared ? code * (1.0F / 255) : (code - 127.0F) * (1.0F / 127);
    const V root = block.squared ? share * share : share;
    return root * abs(root) * *block.scale;
  }

  template <class V>
  ZEROCORE_KERNEL static void store(MomentBlock<V, Element, Scale> block, const V& values) {
    const V magnitude = min(abs(values), 0x1.fffffep127F);
    const V scale = *block.scale = largest_magnitude(magnitude);
    const V root = select(scale > 0.0F, sqrt(magnitude / scale), 0.0F);
    // A rule may divide by a square's root, so none that is positive becomes zero.
    const V code = block.squared ? max(sqrt(root) * 255.0F, select(magnitude > 0.0F, V(1.0F), 0.0F))
                                 : copysign(root, values) * 127.0F + 127.0F;
    code.store(block.elements);
  }
};

static_assert(MomentStorage<Int8Moments>);

}  // namespace zerocore
