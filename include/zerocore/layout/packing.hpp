#pragma once

#include <cstdint>

#include <zerocore/numeric/attributes.hpp>
#include <zerocore/numeric/scalars.hpp>

namespace zerocore::detail {

/// How a quantised array lies in memory and on the wire. Each value is a signed code of 8 or 4 bits, times the bf16
/// scale of its block. A *frame* is the codes of four blocks and then their scales, which keeps all codes aligned for a
/// GPU. With 4 bits, byte `i` of a block has element `i` in its low half and element `32 + i` in its high half, so
/// that no vector instruction has to move a value between lanes.
struct Packing {
  static constexpr int block = 64;
  static constexpr int frame = 4 * block;

  int bits = 0;  ///< 0 where nothing is quantised.

  /// Codes run from one below minus this up to this, and are stored with one more than it added. A scale may be
  /// negative.
  [[nodiscard]] ZEROCORE_KERNEL int largest_code() const { return (1 << (bits - 1)) - 1; }

  /// The elements from one array to the next, where several lie end to end.
  [[nodiscard]] static std::int64_t stride(std::int64_t elements) { return round_up(elements, frame); }
  [[nodiscard]] std::int64_t bytes(std::int64_t elements) const { return frame_of(stride(elements)); }

  /// In bytes, as the next is.
  [[nodiscard]] ZEROCORE_KERNEL std::int64_t code_of(std::int64_t element) const {
    return frame_of(element) + (bits == 8 ? element & 255 : (element >> 1 & 96) | (element & 31));
  }
  [[nodiscard]] ZEROCORE_KERNEL std::int64_t scale_of(std::int64_t element) const {
    return frame_of(element) + std::int64_t{frame / 8} * bits + (element >> 5 & 6);
  }

 private:
  [[nodiscard]] ZEROCORE_KERNEL std::int64_t frame_of(std::int64_t element) const {
    static_assert(block == 64 && frame == 256, "The shifts and masks here are for these.");
    return (element >> 8) * (frame / 8 * bits + 8);
  }
};

}  // namespace zerocore::detail
