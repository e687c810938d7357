// The sizes of the buffers that are reserved at construction, so that neither an update nor serving another rank can
// run out of memory. The engine and `plan` both take them from here.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <utility>

#include <zerocore/layout/reduction.hpp>

namespace zerocore::detail {

/// Staging has two slots, so that one transfer can run while the next is prepared. They fit the two largest needs:
/// a model's one huge embedding is then paid for once.
struct SlotSizes {
  std::array<std::int64_t, 2> bytes{};

  void fit(std::int64_t need) { bytes = {std::max(bytes[0], need), std::max(bytes[1], std::min(bytes[0], need))}; }
  [[nodiscard]] std::int64_t total() const { return bytes[0] + bytes[1]; }
};

/// The pool's first slab fits any chunk of gathered weights or open gradients. So do its later ones, unless one chunk
/// is more than twice as large as any other.
struct SlabSizes {
  std::int64_t first = 0;
  std::int64_t later = 0;

  static SlabSizes of(const Layout& layout) {
    SlotSizes lent;
    for (const Chunk& chunk : layout.chunks()) {
      if (chunk.held() && (chunk.trainable || !chunk.weights_resident())) lent.fit(chunk.size() * bytes_of(chunk.type));
    }
    const auto [largest, second] = lent.bytes;
    return {largest, second > 0 && largest > 2 * second ? second : largest};
  }
};

/// The most that the pool lends at once, if one unit at a time is gathered and open, besides those prefetched and those
/// still being reduced.
inline std::int64_t usual_loans(const Layout& layout, int prefetch_depth) {
  std::int64_t most = 0;
  std::int64_t lent = 0;
  SlotSizes reducing;  // committed gradients are kept while their reduction has a staging slot
  UnitId unit;
  const std::int64_t ahead = std::min<std::int64_t>(prefetch_depth, std::ssize(layout.chunks()) - 1);
  for (const Chunk& chunk : layout.chunks()) {
    if (!chunk.held()) continue;
    if (std::exchange(unit, chunk.unit) != chunk.unit) lent = 0;
    const std::int64_t gathered = chunk.weights_resident() ? 0 : 1 + ahead;
    const std::int64_t bytes = chunk.size() * bytes_of(chunk.type);
    lent += (gathered + (chunk.trainable ? 1 : 0)) * bytes;
    if (chunk.reduces_at_commit()) reducing.fit(bytes);
    most = std::max(most, lent);
  }
  return most + reducing.total();
}

/// Room for a run of any of some shards.
struct WindowSizes {
  std::int64_t elements = 0;
  ArrayBytes bytes{};

  void fit(const PlacedChunk& placed) {
    const ArrayBytes needed = placed.bytes_for(std::min(elements, placed.chunk.shard_size));
    for (const Array array : all_arrays) bytes[array] = std::max(bytes[array], needed[array]);
  }
};

/// O_DIRECT asks for this much of offsets, sizes and addresses.
inline constexpr std::int64_t disk_alignment = 4096;
/// How many pages of each array are in memory. Sharded weights may have up to the second number.
inline constexpr std::int64_t usual_page_slots = 8, most_page_slots = 128;
/// Of those, this many are being worked on or written, and the others may be read ahead.
inline constexpr std::int64_t busy_page_slots = 3;
/// A window is uploaded while the one before it is updated, and the one before that is downloaded.
inline constexpr std::int64_t device_window_count = 3;

constexpr std::int64_t bytes_on_disk(std::int64_t page_bytes) { return round_up(page_bytes, disk_alignment); }

/// With room to align the page.
constexpr std::int64_t page_slot_bytes(std::int64_t page_bytes) {
  return page_bytes == 0 ? 0 : bytes_on_disk(page_bytes) + disk_alignment;
}

struct Reserves {
  SlotSizes received;  ///< Where the model computes, for other ranks' gradients.
  /// The same for those that are quantised. With one set, a unit's matrices would always wait for the slot of the last
  /// unit's, since its vectors take the other.
  SlotSizes packed_received;
  SlotSizes sum;                 ///< There too, for an offloaded sum that ranks reduce.
  SlotSizes weights;             ///< There too, for a shard that is offloaded or has to be cast.
  SlotSizes packed_weights;      ///< There too, for all the shards of a quantised all-gather.
  SlotSizes cast_on_host;        ///< For a shard that is cast before it crosses the bus.
  SlotSizes gradients_on_host;   ///< For a unit's gradients, from their download until the host adds them.
  std::int64_t downloading = 0;  ///< What the pool lends to the unit whose gradients are being downloaded.
  WindowSizes pages;             ///< For the chunks on the disk.
  PerArray<std::int64_t> page_slots{};
  /// All state is on a GPU, and no placement will move it.
  bool stays_on_gpu = false;
  std::int64_t filler = 0;  ///< Then: room for any chunk that a Script may have this rank gather or reduce for others.
  WindowSizes device_windows;  ///< For those that a GPU updates, but does not hold.

  Reserves() = default;

  /// If `may_move`, any chunk on the device may come to live on the host.
  ZEROCORE_DETAIL_RARE Reserves(std::span<const PlacedChunk> chunks, bool may_move, std::int64_t chunk_bytes,
                                std::int64_t page_memory_bytes) {
    device_windows.elements = round_up(divide_up(chunk_bytes, 16), element_alignment);
    std::int64_t staged = 0, opened = 0;
    stays_on_gpu = !may_move;
    for (std::size_t i = 0; i < chunks.size(); ++i) {
      PlacedChunk placed = chunks[i];
      const Chunk& chunk = placed.chunk;
      stays_on_gpu &= placed.residence.accelerated;
      if (!chunk.held()) continue;
      stays_on_gpu &= !placed.residence.offloaded();
      if (chunk.shards > 1 && chunk.stage >= 2) filler = std::max(filler, chunk.size() * placed.weight_bytes());
      if (may_move && placed.residence.memory == Memory::device) placed.residence.memory = Memory::host;
      fit_transfers(placed);
      if (placed.residence.windowed()) device_windows.fit(placed);
      if (placed.residence.behind_bus() && chunk.trainable) {
        staged += placed.downloaded_bytes();
        if (!chunk.reduces_at_commit()) downloading = std::max(downloading, opened += placed.downloaded_bytes());
      }
      if (i + 1 < chunks.size() && chunks[i + 1].chunk.unit == chunk.unit) continue;
      gradients_on_host.fit(std::exchange(staged, 0));
      opened = 0;
    }
    if (!stays_on_gpu) filler = 0;
    page_slots.fill(usual_page_slots);
    constexpr std::int64_t largest_page = 1 << 20;  // Larger ones were no faster.
    for (std::int64_t elements = largest_page; elements >= element_alignment; elements /= 2) {
      pages = {elements};
      for (const PlacedChunk& placed : chunks) {
        if (placed.residence.memory == Memory::disk) pages.fit(placed);
      }
      if (page_memory() <= page_memory_bytes) break;
    }
    fit_gathered_pages(chunks, page_memory_bytes);
  }

  [[nodiscard]] std::int64_t page_memory() const {
    std::int64_t bytes = 0;
    for (const Array array : all_arrays) bytes += page_slots[array] * page_slot_bytes(pages.bytes[array]);
    return bytes;
  }

  /// The most that the pool usually lends at once.
  [[nodiscard]] std::int64_t pool_bytes(const Layout& layout, int prefetch_depth) const {
    return usual_loans(layout, prefetch_depth) + downloading;
  }

  /// All but what the pool lends.
  [[nodiscard]] std::int64_t where_the_model_computes() const {
    return received.total() + packed_received.total() + sum.total() + weights.total() + packed_weights.total() +
           device_window_count * device_windows.bytes.total() + filler;
  }

 private:
  /// So that a whole unit can be read ahead of its gather, as far as the memory allows.
  void fit_gathered_pages(std::span<const PlacedChunk> chunks, std::int64_t page_memory_bytes) {
    std::int64_t of_unit = 0;
    for (std::size_t i = 0; i < chunks.size(); ++i) {
      const Chunk& chunk = chunks[i].chunk;
      if (i > 0 && chunks[i - 1].chunk.unit != chunk.unit) of_unit = 0;
      if (!chunk.held() || !chunks[i].on_disk() || chunk.weights_resident()) continue;
      of_unit += divide_up(chunk.shard_size, pages.elements);
      const Array array = chunks[i].gathered_array();
      const std::int64_t each = std::max<std::int64_t>(page_slot_bytes(pages.bytes[array]), 1);
      const std::int64_t most =
          std::min(page_slots[array] + (page_memory_bytes - page_memory()) / each, most_page_slots);
      page_slots[array] = std::max(page_slots[array], std::min(of_unit + busy_page_slots, most));
    }
  }

  void fit_transfers(const PlacedChunk& placed) {
    const auto& [chunk, format, residence] = placed;
    const std::int64_t sum_bytes = bytes_of(format.sum_type);
    const std::int64_t shard_bytes = chunk.shard_size * bytes_of(chunk.type);
    if (chunk.trainable) {
      std::int64_t exact = 0, packed = 0;
      for (const Reduction& each : {Reduction::among_shards(placed), Reduction::among_replicas(placed)}) {
        std::int64_t& most = each.packing.bits > 0 ? packed : exact;
        most = std::max(most, each.staged());
      }
      received.fit(exact);
      packed_received.fit(packed);
      if (residence.offloaded() && !chunk.alone()) sum.fit(chunk.sum_size() * sum_bytes);
    }
    if (chunk.weight_packing.bits > 0) packed_weights.fit(chunk.shards * chunk.weight_packing.bytes(chunk.shard_size));
    if (chunk.has_working_weights() && residence.offloaded()) weights.fit(shard_bytes);
    if (chunk.weights_resident()) return;
    const bool always_into_gathered = chunk.shards == 1 && chunk.stripes.size() == 1;
    if ((residence.offloaded() || !format.keeps_weights) && !always_into_gathered) weights.fit(shard_bytes);
    if (residence.behind_bus() && !format.keeps_weights) cast_on_host.fit(shard_bytes);
  }
};

}  // namespace zerocore::detail
