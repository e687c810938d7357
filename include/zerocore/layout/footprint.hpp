#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <numeric>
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

  [[nodiscard]] bool has_matrix_rule() const { return std::ranges::any_of(rules, &RuleFormat::on_matrices); }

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

/// What lives in a chunk's home.
enum class Array { weights, sum, master, moments };
inline constexpr std::array all_arrays{Array::weights, Array::sum, Array::master, Array::moments};

template <class T>
struct PerArray : std::array<T, all_arrays.size()> {
  T& operator[](Array which) { return this->data()[static_cast<std::size_t>(which)]; }
  const T& operator[](Array which) const { return this->data()[static_cast<std::size_t>(which)]; }
};

struct ArrayBytes : PerArray<std::int64_t> {
  [[nodiscard]] std::int64_t total() const { return std::accumulate(begin(), end(), std::int64_t{0}); }
};

inline constexpr PerArray<MemoryKind> kind_of{
    {MemoryKind::weights, MemoryKind::gradients, MemoryKind::masters, MemoryKind::moments}};

/// Where a chunk's state lives, and which processor updates it.
struct Residence {
  Memory memory = Memory::host;
  bool accelerated = false;  ///< The model computes on a GPU,
  bool gpu_updates = false;  ///< which updates this chunk even when it does not hold it.

  /// It is not where the model computes.
  [[nodiscard]] bool offloaded() const { return memory != (accelerated ? Memory::device : Memory::host); }
  [[nodiscard]] bool behind_bus() const { return accelerated && offloaded(); }
  [[nodiscard]] bool windowed() const { return behind_bus() && gpu_updates; }
};

/// A chunk on one rank.
struct PlacedChunk {
  const Chunk& chunk;
  ChunkFormat format;
  Residence residence;

  [[nodiscard]] std::int64_t weight_bytes() const { return bytes_of(chunk.type); }
  [[nodiscard]] std::int64_t sum_bytes() const { return bytes_of(format.sum_type); }
  [[nodiscard]] bool keeps_weights() const { return chunk.weights_resident() || format.keeps_weights; }
  [[nodiscard]] bool on_disk() const { return residence.memory == Memory::disk; }

  /// Its weights are whole on the GPU, so the host needs a copy of its shard to update.
  [[nodiscard]] bool has_copy_of_weights() const {
    return chunk.weights_resident() && chunk.trainable && residence.behind_bus() && !residence.gpu_updates;
  }

  /// Of the weights that are always whole, where the model computes.
  [[nodiscard]] std::int64_t whole_bytes() const {
    return chunk.held() && chunk.weights_resident() ? chunk.size() * weight_bytes() : 0;
  }

  /// For a run of its shard.
  [[nodiscard]] ArrayBytes bytes_for(std::int64_t elements) const {
    if (!chunk.held()) return {};
    const bool has_weights = chunk.weights_resident() ? has_copy_of_weights() : format.keeps_weights;
    return {{{has_weights ? elements * weight_bytes() : 0, chunk.trainable ? elements * sum_bytes() : 0,
              elements * format.master_bytes, format.average_offset(elements) + format.average_bytes(elements)}}};
  }

  [[nodiscard]] ArrayBytes bytes_at_home() const {
    ArrayBytes bytes = bytes_for(chunk.shard_size);
    if (chunk.held()) bytes[Array::sum] = chunk.sum_size() * sum_bytes();
    return bytes;
  }

  /// What the update of a run reads and writes, besides the sum.
  [[nodiscard]] std::int64_t state_bytes(std::int64_t elements) const {
    const ArrayBytes bytes = bytes_for(elements);
    return (keeps_weights() ? elements * weight_bytes() : 0) + bytes[Array::master] + bytes[Array::moments];
  }

  /// What one commit sends to an offloaded sum: the gradient as it is, or the ranks' mean of one shard.
  [[nodiscard]] std::int64_t downloaded_bytes() const {
    return chunk.sum_size() * (chunk.reduces_at_commit() ? sum_bytes() : weight_bytes());
  }
};

}  // namespace zerocore::detail
