#pragma once

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <map>
#include <memory>
#include <set>
#include <utility>
#include <vector>

#include <zerocore/engine/memory/allocator.hpp>
#include <zerocore/layout/reserves.hpp>

namespace zerocore::detail {

/// Lends device memory to gathered weights and open gradients. It cuts slabs that fit the large chunks, so what
/// it holds follows what is lent at once, however many sizes of chunk there are. A loan takes the smallest range that
/// fits, in logarithmic time.
///
/// On a GPU the first slab is an *arena* for all that a step usually borrows. It is taken at construction, since a
/// framework's caching allocator soon holds whatever is free.
class Pool {
 public:
  Pool(Allocator& allocator, Memory memory, SlabSizes slabs) : allocator_(allocator), memory_(memory), slabs_(slabs) {}

  /// If there is no room for it, the pool grows as it can.
  ZEROCORE_DETAIL_RARE void take_arena(std::int64_t bytes) {
    if (bytes > 0 && add_slab(allocator_.try_allocate(memory_, MemoryKind::buffers, bytes)) != free_.end())
      arena_ = slabs_made_;
  }

  /// For a graph, which has their addresses.
  void keep_slabs() { keeps_slabs_ = true; }

  /// Null when there is no room. A failed allocation is slow, so only a loan that `insists` tries one again.
  Buffer try_lend(std::int64_t bytes, bool insists = false) {
    if (bytes == 0) return allocator_.try_allocate(memory_, MemoryKind::buffers, 0);
    auto fit = free_.lower_bound({bytes, {}});
    if (fit == free_.end() && (insists || !is_full_)) fit = grow(bytes);
    if (fit == free_.end()) return nullptr;

    const auto lent = ranges_.find(fit->second);
    const auto [number, offset] = lent->first;
    Range& range = lent->second;
    auto allocation = std::make_unique<Allocation>(
        Allocation{range.slab->data + offset, bytes, memory_, MemoryKind::buffers, range.events});
    if (range.bytes > bytes) add_free({number, offset + bytes}, range.slab, range.bytes - bytes, range.events);
    range.bytes = bytes;
    lent_ += bytes;
    range.entry = free_.extract(fit);
    // A loan that a failed transfer may yet write to is never returned, and then keeps its slab after the pool has
    // gone.
    return {allocation.release(), [this, lent, slab = range.slab](Allocation* returned) mutable {
              slab = {};
              lent->second.events = returned->events;
              delete returned;
              take_back(lent);
            }};
  }

  /// Whether a loan would need another slab of the size that only a model's one huge chunk has.
  [[nodiscard]] bool needs_huge_slab(std::int64_t bytes) const {
    return bytes > slabs_.later && free_.lower_bound({bytes, {}}) == free_.end();
  }

  /// Whether the arena would have room for a loan, if what is free were not in pieces.
  [[nodiscard]] bool is_fragmented_for(std::int64_t bytes) const {
    return arena_ != 0 && lent_ + bytes <= bytes_ && free_.lower_bound({bytes, {}}) == free_.end();
  }

  /// Keeps a loan whose contents are being downloaded, until those of the next commit take its place. The next
  /// unit's gradients then get other memory, and the GPU does not wait for the download. The unit has `chunks` chunks.
  void hold(UnitId unit, std::size_t chunks, Buffer loan) {
    if (std::exchange(held_unit_, unit) != unit || held_.size() >= chunks) held_.clear();
    held_.push_back(std::move(loan));
  }

  /// Says whether it held any.
  bool stop_holding() { return !std::exchange(held_, {}).empty(); }

  /// Its slabs, lent or not.
  [[nodiscard]] std::int64_t bytes() const { return bytes_; }

  /// The arena too.
  void release_all_idle_slabs() {
    arena_ = 0;
    keeps_slabs_ = is_full_ = false;
    release_idle_slabs();
  }

 private:
  ZEROCORE_DETAIL_RARE void release_idle_slabs() {
    for (auto entry = free_.begin(); entry != free_.end();) {
      const auto range = ranges_.find(entry->second);
      if (range->second.bytes < range->second.slab->bytes || range->first.first == arena_ || keeps_slabs_) {
        ++entry;
        continue;
      }
      bytes_ -= range->second.bytes;
      ranges_.erase(range);
      entry = free_.erase(entry);
    }
  }

  using Position = std::pair<std::uint64_t, std::int64_t>;  ///< A slab's number, and an offset in it.
  using BySize = std::set<std::pair<std::int64_t, Position>>;

  struct Range {
    Buffer slab;
    std::int64_t bytes;
    LastEvents events;
    BySize::node_type entry{};  ///< Kept here while it is lent, so that taking it back allocates nothing.
  };

  using Ranges = std::map<Position, Range>;

  BySize::iterator add_free(Position position, const Buffer& slab, std::int64_t bytes, const LastEvents& events) {
    ranges_.emplace(position, Range{slab, bytes, events});
    return free_.emplace(bytes, position).first;
  }

  ZEROCORE_DETAIL_RARE BySize::iterator grow(std::int64_t least_bytes) {
    Buffer slab = allocator_.try_allocate(memory_, MemoryKind::buffers,
                                          bytes_ == 0 ? slabs_.first : std::max(slabs_.later, least_bytes));
    if (!slab) {
      release_idle_slabs();
      slab = allocator_.try_allocate(memory_, MemoryKind::buffers, least_bytes);
    }
    is_full_ = !slab;
    return add_slab(slab);
  }

  BySize::iterator add_slab(const Buffer& slab) {
    if (!slab) return free_.end();
    bytes_ += slab->bytes;
    return add_free({++slabs_made_, 0}, slab, slab->bytes, {});
  }

  void take_back(Ranges::iterator range) noexcept {
    lent_ -= range->second.bytes;
    range->second.slab->events.merge(range->second.events);
    BySize::node_type entry = std::move(range->second.entry);
    if (const auto next = std::next(range); next != ranges_.end() && claim(*next, *range)) join_with_next(range);
    if (range != ranges_.begin() && claim(*std::prev(range), *range)) join_with_next(--range);
    entry.value() = {range->second.bytes, range->first};
    free_.insert(std::move(entry));
  }

  /// Takes a neighbour off the free list, if it is there and in the same slab.
  bool claim(const Ranges::value_type& neighbour, const Ranges::value_type& of) {
    return neighbour.second.slab == of.second.slab && free_.erase({neighbour.second.bytes, neighbour.first}) > 0;
  }

  void join_with_next(Ranges::iterator range) {
    const auto next = std::next(range);
    range->second.bytes += next->second.bytes;
    range->second.events.merge(next->second.events);
    ranges_.erase(next);
  }

  Allocator& allocator_;
  Memory memory_;
  SlabSizes slabs_;
  Ranges ranges_;  ///< They tile the slabs.
  BySize free_;
  std::int64_t bytes_ = 0;
  std::int64_t lent_ = 0;
  std::uint64_t slabs_made_ = 0;
  std::uint64_t arena_ = 0;  ///< Its slab's number, if there is one.
  bool is_full_ = false;     ///< The last attempt to grow has failed.
  bool keeps_slabs_ = false;
  UnitId held_unit_;
  std::vector<Buffer> held_;
};

}  // namespace zerocore::detail
