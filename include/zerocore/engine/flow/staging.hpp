#pragma once

#include <array>
#include <cstdint>

#include <zerocore/engine/memory/allocator.hpp>
#include <zerocore/engine/ranks/transfers.hpp>
#include <zerocore/layout/reserves.hpp>

namespace zerocore::detail {

/// Two buffers that transfers use in turn. Taking one may wait, but cannot fail.
class Staging {
 public:
  ZEROCORE_DETAIL_RARE Staging(Allocator& allocator, Transfers& transfers, Memory memory, const SlotSizes& sizes,
                               const char* purpose)
      : transfers_(transfers),
        slots_{allocator.allocate(memory, MemoryKind::buffers, sizes.bytes[0], purpose),
               allocator.allocate(memory, MemoryKind::buffers, sizes.bytes[1], purpose)} {}

  [[nodiscard]] const std::array<Buffer, 2>& slots() const { return slots_; }

  Buffer take(std::int64_t bytes) {
    last_ = last_ == 0 && bytes <= slots_[1]->bytes ? 1 : 0;
    transfers_.finish(*slots_[last_]);
    return slots_[last_];
  }

 private:
  Transfers& transfers_;
  std::array<Buffer, 2> slots_;
  std::size_t last_ = 0;
};

}  // namespace zerocore::detail
