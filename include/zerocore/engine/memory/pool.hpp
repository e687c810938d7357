#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <numeric>
#include <utility>
#include <vector>

#include <zerocore/engine/memory/allocator.hpp>
#include <zerocore/layout/footprint.hpp>

namespace zerocore::detail {

/// Lends device memory to gathered weights and open gradients. It cuts slabs that each fit the largest chunk, so what
/// it holds follows what is lent at once, however many sizes of chunk there are.
class Pool {
 public:
  Pool(Allocator& allocator, Memory memory, std::int64_t slab_bytes)
      : allocator_(allocator), memory_(memory), slab_bytes_(slab_bytes) {}

  /// Null when there is no room.
  Buffer try_lend(std::int64_t bytes) {
    if (bytes == 0) return allocator_.try_allocate(memory_, MemoryKind::buffers, 0);
    if (const std::size_t most = free_.size() + lent_ + 2; most > free_.capacity()) free_.reserve(2 * most);
    auto range = std::ranges::find_if(free_, [&](const Range& free) { return free.bytes >= bytes; });
    if (range == free_.end()) {
      Buffer slab = allocator_.try_allocate(memory_, MemoryKind::buffers, slab_bytes_);
      if (!slab) {
        release_idle_slabs();
        slab = allocator_.try_allocate(memory_, MemoryKind::buffers, bytes);
      }
      if (!slab) return nullptr;
      range = free_.insert(free_.end(), {++slabs_made_, slab, 0, slab->bytes, {}});
    }

    auto block = std::make_unique<Block>(
        Block{range->slab->data + range->offset, bytes, memory_, MemoryKind::buffers, range->marks});
    Range loan{range->slab_number, range->slab, range->offset, bytes, {}};
    range->offset += bytes;
    range->bytes -= bytes;
    if (range->bytes == 0) free_.erase(range);
    ++lent_;
    lent_bytes_ += bytes;
    return {block.release(), [this, loan = std::move(loan)](Block* returned) mutable {
              loan.marks = returned->marks;
              delete returned;
              take_back(std::move(loan));
            }};
  }

  /// Its slabs, lent or not.
  [[nodiscard]] std::int64_t bytes() const {
    return std::accumulate(free_.begin(), free_.end(), lent_bytes_,
                           [](std::int64_t sum, const Range& free) { return sum + free.bytes; });
  }

  void release_idle_slabs() {
    std::erase_if(free_, [](const Range& range) { return range.bytes == range.slab->bytes; });
  }

 private:
  struct Range {
    std::uint64_t slab_number;
    Buffer slab;
    std::int64_t offset;
    std::int64_t bytes;
    Marks marks;

    [[nodiscard]] auto position() const { return std::pair(slab_number, offset); }
  };

  /// Cannot throw: try_lend has reserved the room.
  void take_back(Range loan) noexcept {
    --lent_;
    lent_bytes_ -= loan.bytes;
    loan.slab->marks.merge(loan.marks);
    const auto after = std::ranges::upper_bound(free_, loan.position(), {}, &Range::position);
    const auto index = static_cast<std::size_t>(after - free_.begin());
    free_.insert(after, std::move(loan));
    join_with_next(index);
    if (index > 0) join_with_next(index - 1);
  }

  void join_with_next(std::size_t index) {
    if (index + 1 == free_.size()) return;
    Range& range = free_[index];
    const Range& next = free_[index + 1];
    if (next.slab != range.slab || next.offset != range.offset + range.bytes) return;
    range.bytes += next.bytes;
    range.marks.merge(next.marks);
    free_.erase(free_.begin() + static_cast<std::ptrdiff_t>(index) + 1);
  }

  Allocator& allocator_;
  Memory memory_;
  std::int64_t slab_bytes_;
  std::vector<Range> free_;  ///< In order of position.
  std::size_t lent_ = 0;
  std::int64_t lent_bytes_ = 0;
  std::uint64_t slabs_made_ = 0;
};

}  // namespace zerocore::detail
