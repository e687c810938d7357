#pragma once

#include <zerocore/storage/chunk_storage.hpp>

/// A chunk storage that halves the moments. It suits Lion and Sgd. Under AdamW, use a beta2 of 0.99 or less: bf16 has
/// 8 bits of precision, and loses a slower change.
struct Bf16Moments {
  using Element = zerocore::bf16;

  template <class V>
  ZEROCORE_KERNEL static V load(zerocore::MomentBlock<V, Element> block) {
    return V::load(block.elements);
  }

  template <class V>
  ZEROCORE_KERNEL static void store(zerocore::MomentBlock<V, Element> block, const V& values) {
    values.store(block.elements);
  }
};

static_assert(zerocore::MomentStorage<Bf16Moments>);
