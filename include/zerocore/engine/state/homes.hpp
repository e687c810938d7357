#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <vector>

#include <zerocore/engine/memory/page_cache.hpp>
#include <zerocore/engine/state/span.hpp>
#include <zerocore/function_ref.hpp>

namespace zerocore::detail {

/// The way to a shard's state, wherever it lives. State on the disk is seen a page at a time.
///
/// A rank whose disk has failed must not leave the others waiting. So it goes on, and skips all work on pages, until
/// the ranks next call `require_sound`. They do so before anything that was read can reach the user.
class Homes {
 public:
  using Uses = PerArray<Use>;

  /// How far the disk is read ahead.
  enum class Ahead { chunk, all };

  ZEROCORE_DETAIL_RARE Homes(Context& context, Shards& shards)
      : context_(context), page_size_(shards.reserves().pages.elements) {
    std::int64_t bytes = 0;
    for (const Shard& shard : shards) bytes += shard.on_disk() ? file_bytes(shard) : 0;
    const Reserves& reserves = shards.reserves();
    const std::int64_t slots = std::accumulate(reserves.page_slots.begin(), reserves.page_slots.end(), std::int64_t{0});
    // First, since the tables of pages for a state that no disk can hold might not fit in memory either.
    if (bytes > 0) backing_.file = context.policies.placement->create_page_file(bytes, to_size(slots));
    for (const Shard& shard : shards) {
      if (!shard.on_disk()) continue;
      for (const Array array : all_arrays) {
        if (!caches_[array])
          caches_[array].emplace(context.allocator, context.streams, backing_, reserves.pages.bytes[array],
                                 reserves.page_slots[array]);
      }
      first_pages_.resize(shards.size() * all_arrays.size());
      add_pages(shard);
    }
  }

  /// On all ranks, once.
  ZEROCORE_DETAIL_RARE void connect() {
    const std::vector<int> disks = context_.peers.all_gather_one(backing_.file ? 1 : 0, {"construct its optimizer"});
    any_disk_ = std::ranges::max(disks) != 0;
  }

  [[nodiscard]] bool any_disk() const { return any_disk_; }
  [[nodiscard]] bool has_failed() const { return !backing_.failure.empty(); }

  /// On all ranks, or all of the ConnectedRanks. It costs nothing unless one of them has state on a disk.
  void require_sound() { require_sound(context_.peers); }
  void require_sound(Peers& peers) {
    if (any_disk_) compare_failures(peers);
  }

  /// For work within Peers::together.
  void require_sound_here() const {
    if (!backing_.failure.empty()) throw DiskError(backing_.failure + remedy);
  }

  /// All of a shard that is not on the disk.
  static Span whole(const Shard& shard) {
    const HomeBuffers& home = shard.home;
    const std::int64_t size = shard.chunk.shard_size;
    return {&shard,
            0,
            size,
            0,
            size,
            {{{shard.keeps_weights() ? shard.weights() : Place{},
               {home.sum, shard.sum_offset()},
               {home.master},
               {home.moments}}}}};
  }

  /// Calls `work` on the spans that make up [begin, end) of a shard. The sum can only be read this way.
  void visit(const Shard& shard, const Uses& uses, std::int64_t begin, std::int64_t end,
             FunctionRef<void(const Span&)> work, Ahead ahead = Ahead::chunk) {
    for (std::int64_t at = begin; at < end;) {
      Span span = whole(shard);
      if (shard.on_disk()) turn_to(span, uses, at / page_size_, ahead);
      for (const Array array : all_arrays) {
        if (uses[array] == Use::none) span.places[array] = {};
      }
      span.begin = at;
      span.end = at = std::min(end, span.origin + span.capacity);
      if (shard.on_disk() && !backing_.failure.empty()) return;
      work(span);
    }
  }

  /// Calls `work(place, first, count)` on the runs that make up [begin, end) of a gradient sum, whose elements have
  /// this type afterwards. Below stage 2 a sum is longer than its shard.
  void visit_sum(const Shard& shard, Use use, DataType type, std::int64_t begin, std::int64_t end,
                 FunctionRef<void(const Place&, std::int64_t, std::int64_t)> work) {
    if (begin < end && !shard.on_disk()) return work({shard.home.sum, begin * bytes_of(type)}, begin, end - begin);
    const std::int64_t size = shard.chunk.shard_size;
    for (std::int64_t at = begin; at < end;) {
      const std::int64_t page = at % size / page_size_, within = at % size % page_size_;
      const std::int64_t capacity = capacity_of(shard, page), count = std::min(capacity - within, end - at);
      const std::size_t number = page_number(shard, Array::sum, at / size * pages_of(shard) + page);
      const Use needed = use == Use::replace && count < capacity ? Use::change : use;
      if (needed != Use::replace) cache(Array::sum).read_ahead(number, end_of_pages(shard, Array::sum));
      const Place place = cache(Array::sum).get(number, needed, capacity * bytes_of(type));
      if (!backing_.failure.empty()) return;
      work(place + within * bytes_of(type), at, count);
      at += count;
    }
  }

  /// Starts reading what a gather of these consecutive shards will need.
  void read_weights_ahead(const Shard* first, std::size_t count) {
    PerArray<std::pair<std::size_t, std::size_t>> pages{};
    for (const Shard& shard : std::span(first, count)) {
      if (!shard.chunk.held() || !shard.on_disk() || shard.chunk.weights_resident() || shard.chunk.shard_size == 0)
        continue;
      const Array array = shard.gathered_array();
      if (pages[array].second == 0) pages[array].first = page_number(shard, array, 0);
      pages[array].second = end_of_pages(shard, array);
    }
    for (const Array array : all_arrays) {
      if (pages[array].second > 0) cache(array).read_ahead(pages[array].first, pages[array].second);
    }
  }

  /// Copies a span's weights from the home to the resident ones, if those are apart.
  void upload_weights(const Span& span) {
    const Shard& shard = *span.shard;
    if (!shard.has_copy_of_weights()) return;
    context_.copy(shard.chunk, shard.in_whole() + span.begin * shard.weight_bytes(), span.weights_at(span.begin),
                  (span.end - span.begin) * shard.weight_bytes());
  }

  void upload_weights(const Shard& shard, std::int64_t begin, std::int64_t end) {
    if (shard.has_copy_of_weights())
      visit(shard, {{{Use::read}}}, begin, end, [&](const Span& span) { upload_weights(span); });
  }

 private:
  static constexpr const char* remedy = ". The optimizer can only be destroyed: go on from a checkpoint";

  PageCache& cache(Array array) { return *caches_[array]; }
  static std::size_t list_of(const Shard& shard, Array array) {
    return shard.index * all_arrays.size() + static_cast<std::size_t>(array);
  }
  [[nodiscard]] std::int64_t pages_of(const Shard& shard) const {
    return divide_up(shard.chunk.shard_size, page_size_);
  }
  [[nodiscard]] std::int64_t capacity_of(const Shard& shard, std::int64_t page) const {
    return std::min(page_size_, shard.chunk.shard_size - page * page_size_);
  }
  [[nodiscard]] std::size_t page_number(const Shard& shard, Array array, std::int64_t page) const {
    return first_pages_[list_of(shard, array)] + to_size(page);
  }

  /// A sum that is whole has pages for each shard in turn.
  static std::int64_t copies_of(const Shard& shard, Array array) {
    return array == Array::sum && shard.chunk.stage < 2 ? shard.chunk.shards : 1;
  }
  [[nodiscard]] std::size_t end_of_pages(const Shard& shard, Array array) const {
    return page_number(shard, array, copies_of(shard, array) * pages_of(shard));
  }

  [[nodiscard]] std::int64_t file_bytes(const Shard& shard) const {
    const std::int64_t size = shard.chunk.shard_size;
    const ArrayBytes whole = shard.bytes_for(page_size_), rest = shard.bytes_for(size % page_size_);
    std::int64_t bytes = 0;
    for (const Array array : all_arrays)
      bytes += copies_of(shard, array) * (size / page_size_ * bytes_on_disk(whole[array]) + bytes_on_disk(rest[array]));
    return bytes;
  }

  ZEROCORE_DETAIL_RARE void add_pages(const Shard& shard) {
    for (const Array array : all_arrays) {
      first_pages_[list_of(shard, array)] = cache(array).size();
      for (std::int64_t page = 0; page < copies_of(shard, array) * pages_of(shard); ++page) {
        const std::int64_t bytes = shard.bytes_for(capacity_of(shard, page % pages_of(shard)))[array];
        if (bytes > 0) cache(array).append(bytes);
      }
    }
  }

  /// Makes a span that of one page. All of its arrays are on their way before it waits for any.
  void turn_to(Span& span, const Uses& uses, std::int64_t page, Ahead ahead) {
    const Shard& shard = *span.shard;
    span.origin = page * page_size_;
    span.capacity = capacity_of(shard, page);
    const ArrayBytes bytes = shard.bytes_for(span.capacity);
    const auto number = [&](Array array) {
      const std::int64_t skipped = copies_of(shard, array) > 1 ? shard.among_shards.own() * pages_of(shard) : 0;
      return page_number(shard, array, skipped + page);
    };
    for (const Array array : all_arrays) {
      if (uses[array] == Use::none || bytes[array] == 0) continue;
      cache(array).read_ahead(number(array), ahead == Ahead::all ? cache(array).size() : end_of_pages(shard, array));
    }
    for (const Array array : all_arrays) {
      Place& place = span.places[array];
      if (uses[array] != Use::none && bytes[array] > 0) {
        place = cache(array).get(number(array), uses[array], bytes[array]);
      } else if (array == Array::weights && shard.chunk.weights_resident()) {
        place.offset += span.origin * shard.weight_bytes();
      } else {
        place = {};
      }
    }
  }

  ZEROCORE_DETAIL_RARE void compare_failures(Peers& peers) {
    const std::string own =
        backing_.failure.empty() ? "" : text("on rank ", context_.peers.rank(), ", ", backing_.failure);
    const std::string failure = peers.first_text(own, {"say whether its disk works"});
    if (failure.empty()) return;
    context_.transfers.finish_all();  // so that no rank fails for want of another's transfer, and misses this cause
    throw DiskError(failure + remedy);
  }

  Context& context_;
  std::int64_t page_size_;
  PerArray<std::optional<PageCache>> caches_;  ///< If any chunk is on the disk.
  Backing backing_;                       ///< Its file waits for its transfers, so it is destroyed before the pages.
  std::vector<std::size_t> first_pages_;  ///< For each array of each chunk.
  bool any_disk_ = false;
};

}  // namespace zerocore::detail
