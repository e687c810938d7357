// The code that the precision, the storages and the update rule are compiled into, as the engine sees it.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include <zerocore/engine/kernels/gradient_kernels.hpp>
#include <zerocore/engine/kernels/state_kernels.hpp>
#include <zerocore/engine/memory/queues.hpp>
#include <zerocore/layout/footprint.hpp>

namespace zerocore::detail {

/// Converts one kind of chunk's state to and from fp32, in host memory.
class Codec {
 public:
  virtual ~Codec() = default;
  virtual void decode(const StateArrays& state, StateField field, std::int64_t offset, std::span<float> out) = 0;
  virtual void encode(const StateArrays& state, StateField field, std::int64_t offset, std::span<const float> in) = 0;
};

/// One parameter's part in an update.
struct UpdateRow {
  Row row;
  int group;
  std::int64_t step;
  std::uint32_t counter;  ///< See RandomBits.
};

/// One shard's part in an update.
struct ShardUpdate {
  StateArrays state;
  const std::byte* sum;
  bool narrow;  ///< The sum has the weights' 16-bit type, and is not fp32.
  std::vector<UpdateRow> rows;
};

/// One gradient of the framework's, and where it goes.
struct Addition {
  std::byte* target;
  const void* source;
  std::int64_t size;
  bool keep;  ///< Adds to the target, instead of replacing it.
  GradientStats* stats;
};

/// The kernels that sum and measure gradients. On a GPU each call is one launch. A null `stats` asks for none.
class GradientKernels {
 public:
  virtual ~GradientKernels() = default;
  /// No two may have the same target.
  virtual void add(Launch launch, std::span<const Addition> additions) = 0;
  /// The terms have the weights' type, or the sum's if `of_sums`.
  virtual void sum(Launch launch, std::byte* sum, const Terms& terms, bool of_sums, bool keep,
                   std::span<const Row> rows, GradientStats* stats) = 0;
  virtual void measure(Launch launch, const std::byte* sum, bool narrow, std::span<const Row> rows,
                       GradientStats* stats) = 0;
};

/// The kernels that work on masters and moments.
class StateKernels {
 public:
  virtual ~StateKernels() = default;
  virtual void update(Launch launch, std::span<const ShardUpdate> shards, double factor, std::uint32_t* alarm) = 0;
  virtual void cast(Launch launch, std::byte* weights, const StateArrays& state, std::span<const Row> rows) = 0;
};

/// All the code for one kind of chunk. An untrainable one has only a codec.
struct ChunkCode {
  std::unique_ptr<Codec> codec{};
  std::unique_ptr<GradientKernels> gradients{};
  std::unique_ptr<StateKernels> state{};
};

struct Arithmetic {
  Formats formats;
  ChunkCode mixed{};
  ChunkCode fp32{};
  ChunkCode untrainable{};

  [[nodiscard]] const ChunkCode& of(const Chunk& chunk) const {
    return chunk.type == DataType::f32 ? fp32 : chunk.trainable ? mixed : untrainable;
  }
};

}  // namespace zerocore::detail
