#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include <zerocore/layout/chunk.hpp>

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
  bool is_exact = false;      ///< A master is known to keep any fp32 value.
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
  std::string_view row_moment{};  ///< Its name, if it has one.
};

/// The bytes that one rank needs for the whole matrices of MatrixRules.
struct MatrixNeeds {
  std::int64_t pieces = 0;    ///< In each slot, for this rank's pieces of a wave.
  std::int64_t matrices = 0;  ///< In each slot, for the whole matrices that it owns.
  std::int64_t scratch = 0;
  std::int64_t stats = 0;
  std::int64_t slots = 0;  ///< How many waves are under way at once.
  std::int64_t sent = 0;   ///< In a step.
  std::int64_t row_moments = 0;
};

struct MatrixSettings;
using MatrixPlanner = MatrixNeeds (*)(const MatrixSettings&);

/// The formats of a composition.
struct Formats {
  DataType precision = DataType::f32;
  ChunkFormat mixed{};  ///< What the storages keep for trainable chunks of that precision,
  ChunkFormat fp32{};   ///< and for those of fp32.
  std::vector<RuleFormat> rules{};
  std::vector<std::size_t> rule_of_group{};  ///< Empty where there is only one rule.
  bool averages = false;
  MatrixPlanner plan_matrices = nullptr;  ///< If any rule is a MatrixRule.

  [[nodiscard]] const RuleFormat& rule_of(const Chunk& chunk) const { return rules[chunk.rule]; }

  [[nodiscard]] bool has_matrix_rule() const { return plan_matrices != nullptr; }

  [[nodiscard]] ChunkFormat of(const Chunk& chunk) const {
    if (!chunk.trainable) return {};
    ChunkFormat format = chunk.type == DataType::f32 ? fp32 : mixed;
    format.moments = rule_of(chunk).moments;
    format.averages = averages;
    return format;
  }
};

}  // namespace zerocore::detail
