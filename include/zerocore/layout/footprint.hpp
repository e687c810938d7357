#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>
#include <vector>

#include <zerocore/layout/layout.hpp>
#include <zerocore/layout/memory_usage.hpp>

// The sizes of all that is allocated for a chunk. The engine and `plan` both take them from here.

namespace zerocore::detail {

inline constexpr std::int64_t alignment = 256;

/// What the precision, the storage and the update rule keep for each element of one kind of chunk.
struct ChunkFormat {
  DataType sum_type = DataType::f32;
  std::int64_t master_bytes = 0;
  std::int64_t moment_bytes = 0;
  std::int64_t scale_bytes = 0;  ///< For each granule of each moment.
  std::int64_t granule = 1;
  int moments = 0;
  bool keeps_weights = true;  ///< If false, a stage-3 shard is cast from the master for each gather.
  bool averages = false;      ///< A moving average of the masters follows the moments, in fp32.

  /// One moment is its elements, then its scales.
  [[nodiscard]] std::int64_t scales_offset(std::int64_t elements) const {
    return round_up(elements * moment_bytes, alignment);
  }
  [[nodiscard]] std::int64_t moment_stride(std::int64_t elements) const {
    const std::int64_t bytes = scales_offset(elements) + round_up(elements / granule * scale_bytes, alignment);
    // Moments that lie a multiple of 256 MiB apart would evict each other from the cache.
    return bytes > 0 && bytes % (256 << 20) == 0 ? bytes + alignment : bytes;
  }
  [[nodiscard]] std::int64_t average_offset(std::int64_t elements) const { return moments * moment_stride(elements); }
  [[nodiscard]] std::int64_t average_bytes(std::int64_t elements) const { return averages ? 4 * elements : 0; }
};

/// What an update rule asks for.
struct RuleFormat {
  int moments = 0;
  std::size_t norm_count = 0;  ///< See LayerwiseRule.
  bool on_matrices = false;    ///< See MatrixRule.
  int scratch_count = 0;
};

/// The formats of a composition.
struct Formats {
  DataType precision = DataType::f32;
  ChunkFormat mixed{};  ///< What the storages keep for trainable chunks of that precision,
  ChunkFormat fp32{};   ///< and for those of fp32.
  std::vector<RuleFormat> rules{};
  std::vector<std::size_t> rule_of_group{};  ///< Empty where there is only one rule.
  bool averages = false;

  [[nodiscard]] const RuleFormat& rule_of(const Chunk& chunk) const { return rules[chunk.rule]; }

  [[nodiscard]] ChunkFormat of(const Chunk& chunk) const {
    if (!chunk.trainable) return {};
    ChunkFormat format = chunk.type == DataType::f32 ? fp32 : mixed;
    format.moments = rule_of(chunk).moments;
    format.averages = averages;
    return format;
  }

  [[nodiscard]] Formats with_average(bool kept) const {
    Formats formats = *this;
    formats.averages = kept;
    return formats;
  }
};

/// The bytes of a chunk's lasting arrays on one rank. `whole` is on the device, and the rest in the chunk's home.
struct Footprint {
  std::int64_t whole = 0;
  std::int64_t weights = 0;  ///< 0 where the shard's weights are a slice of `whole`, or are not kept.
  std::int64_t sum = 0;
  std::int64_t master = 0;
  std::int64_t moments = 0;

  /// `offloaded` says that the chunk's home is not the memory that the model computes in.
  Footprint(const Chunk& chunk, const ChunkFormat& format, bool offloaded) {
    const std::int64_t weight_bytes = bytes_of(chunk.type);
    if (chunk.weights_resident()) whole = chunk.size() * weight_bytes;
    if (chunk.weights_resident() ? offloaded && chunk.trainable : format.keeps_weights) {
      weights = chunk.shard_size * weight_bytes;
    }
    sum = chunk.sum_size() * bytes_of(format.sum_type);
    master = chunk.shard_size * format.master_bytes;
    moments = format.average_offset(chunk.shard_size) + format.average_bytes(chunk.shard_size);
  }

  [[nodiscard]] std::int64_t at_home() const { return weights + sum + master + moments; }
};

/// The staging that a chunk's transfers need. It is reserved beforehand, so that serving another rank cannot fail.
struct StagingNeeds {
  std::int64_t received = 0;      ///< On the device, for other ranks' gradients.
  std::int64_t sum = 0;           ///< On the device, for an offloaded sum.
  std::int64_t weights = 0;       ///< On the device, for a shard that is offloaded or has to be cast.
  std::int64_t cast_on_host = 0;  ///< For a shard that is both.

  StagingNeeds(const Chunk& chunk, const ChunkFormat& format, bool offloaded) {
    const std::int64_t sum_bytes = bytes_of(format.sum_type);
    const std::int64_t shard_bytes = chunk.shard_size * bytes_of(chunk.type);
    if (chunk.trainable) {
      received = std::max((chunk.shards - 1) * (chunk.reduces_at_commit() ? shard_bytes : chunk.shard_size * sum_bytes),
                          (chunk.replicas - 1) * chunk.replica_slice() * sum_bytes);
      if (offloaded) sum = chunk.sum_size() * sum_bytes;
    }
    if (chunk.weights_resident()) return;
    const bool always_into_gathered = chunk.shards == 1 && chunk.stripes.size() == 1;
    if ((offloaded || !format.keeps_weights) && !always_into_gathered) weights = shard_bytes;
    if (offloaded && !format.keeps_weights) cast_on_host = shard_bytes;
  }
};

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
      if (chunk.trainable || !chunk.weights_resident()) lent.fit(chunk.size() * bytes_of(chunk.type));
    }
    const auto [largest, second] = lent.bytes;
    return {largest, second > 0 && largest > 2 * second ? second : largest};
  }
};

struct StagingSizes {
  SlotSizes received;
  SlotSizes sum;
  SlotSizes weights;
  SlotSizes cast_on_host;

  void fit(const StagingNeeds& needs) {
    received.fit(needs.received);
    sum.fit(needs.sum);
    weights.fit(needs.weights);
    cast_on_host.fit(needs.cast_on_host);
  }
};

/// The most that the pool lends at once, if one unit at a time is gathered and open, besides those prefetched and those
/// still being reduced.
inline std::int64_t usual_loans(const Layout& layout, int prefetch_depth) {
  std::int64_t most = 0;
  std::int64_t lent = 0;
  SlotSizes reducing;  // an opening is kept for as long as its reduction has a staging slot
  UnitId unit;
  const std::int64_t ahead = std::min<std::int64_t>(prefetch_depth, std::ssize(layout.chunks()) - 1);
  for (const Chunk& chunk : layout.chunks()) {
    if (std::exchange(unit, chunk.unit) != chunk.unit) lent = 0;
    const std::int64_t gathered = chunk.weights_resident() ? 0 : 1 + ahead;
    const std::int64_t bytes = chunk.size() * bytes_of(chunk.type);
    lent += (gathered + (chunk.trainable ? 1 : 0)) * bytes;
    if (chunk.reduces_at_commit()) reducing.fit(bytes);
    most = std::max(most, lent);
  }
  return most + reducing.total();
}

}  // namespace zerocore::detail
