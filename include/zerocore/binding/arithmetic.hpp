// The code that the precision, the storages and the update rule are compiled into, as the engine sees it.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include <zerocore/binding/bound_rule.hpp>
#include <zerocore/binding/kernel_batch.hpp>
#include <zerocore/function_ref.hpp>
#include <zerocore/kernels/gradient_kernels.hpp>
#include <zerocore/kernels/state_kernels.hpp>
#include <zerocore/layout/formats.hpp>

namespace zerocore::detail {

/// Converts one kind of chunk's state to and from fp32, in host memory.
class Codec {
 public:
  virtual ~Codec() = default;
  virtual void decode(const StateArrays& state, StateField field, std::int64_t offset, std::span<float> out) = 0;
  virtual void encode(const StateArrays& state, StateField field, std::int64_t offset, std::span<const float> in) = 0;
};

/// What an update does to one piece of a parameter.
struct UpdateRow {
  std::int64_t offset;
  std::int64_t size;
  int group;
  std::int64_t step;
  std::uint32_t counter;  ///< See RandomBits.
  ParamNorms norms;       ///< For a LayerwiseRule, once they are known.
};

/// What it does to one shard.
struct ShardUpdate {
  StateArrays state;
  const std::byte* sum;
  bool narrow;  ///< The sum has the weights' 16-bit type, and is not fp32.
  float* average;
  GradientStats* stats;   ///< For Phase::term_norms: each row's statistics of the first term, then of the next.
  MatrixElements matrix;  ///< Under a MatrixRule, for its one row.
  std::vector<UpdateRow> rows;
  double mean_factor = 1;  ///< See Chunk.
};

/// The first two change no state.
enum class Phase {
  term_norms,  ///< Of a LayerwiseRule's terms.
  direction,   ///< A MatrixRule's input to the transform.
  apply,
  average,  ///< Moves the average of a parameter that has no gradient.
};

struct UpdatePass {
  Phase phase;
  std::span<const ShardUpdate> shards;
  double factor;
  std::uint32_t* non_finite_flag;
  float average_rate;
};

/// One gradient of the framework's, and where it goes.
struct Addition {
  std::byte* target;
  const void* source;
  std::int64_t size;
  bool keep;  ///< Adds to the target, instead of replacing it.
  GradientStats* stats;
};

/// The kernels that sum and measure gradients, and quantise them and the weights. On a GPU each call is one launch. A
/// null `stats` asks for none.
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
  /// The plain values have the weights' type, or the sum's if `of_sums`. See PackKernel and UnpackKernel.
  virtual void pack(Launch launch, const PackJob& job, bool of_sums, std::span<const Row> rows) = 0;
  virtual void unpack(Launch launch, Packing packing, const std::byte* packed, std::byte* values, bool of_sums,
                      bool keep, std::span<const Row> rows) = 0;
};

/// An update that is launched on the compute stream before its step is decided. The last two calls come from a host
/// function before it in that stream. Rows are numbered as in the UpdatePass.
class LateUpdate {
 public:
  virtual ~LateUpdate() = default;
  /// Of its rule's groups, as they were last fixed.
  [[nodiscard]] virtual std::shared_ptr<const void> copy_settings() const = 0;
  /// Once, before that function is queued.
  virtual void reserve() = 0;
  virtual void launch() = 0;
  virtual void prepare(std::span<const UpdateRow> rows, const void* settings) = 0;
  /// A row that is given no factor is left alone.
  virtual void publish(FunctionRef<std::optional<double>(std::size_t)> factor_of) = 0;
};

/// The kernels that work on masters and moments.
class StateKernels {
 public:
  virtual ~StateKernels() = default;
  virtual void run(Launch launch, const UpdatePass& pass) = 0;
  /// For Phase::apply of an element-wise rule, on a device with a StreamControl.
  virtual std::unique_ptr<LateUpdate> run_later(Launch launch, const UpdatePass& pass) = 0;
  virtual void cast(Launch launch, std::byte* weights, const StateArrays& state, std::span<const Row> rows) = 0;
};

/// Rare work that a GPU can do on the state that it holds, which otherwise passes through the host. Each call waits for
/// its result. It may decline, and has then done nothing. See engine/state/scans.hpp.
class DeviceAlgorithms {
 public:
  virtual ~DeviceAlgorithms() = default;
  virtual std::optional<std::int64_t> find_master(const StateArrays& state, Row row, std::uint32_t least_bits) = 0;
  virtual std::optional<std::int64_t> count_zeros(const std::byte* sum, bool narrow, std::int64_t size) = 0;
  virtual bool swap_with_average(const StateArrays& state, float* average, Row row) = 0;
};

/// All the code for one kind of chunk. An untrainable one has only a codec.
struct ChunkCode {
  Codec* codec = nullptr;
  GradientKernels* gradients = nullptr;
  StateKernels* state = nullptr;
  GradientKernels* host_gradients = nullptr;  ///< Where `gradients` are a GPU's.
  DeviceAlgorithms* algorithms = nullptr;

  [[nodiscard]] GradientKernels& on_host() const { return host_gradients != nullptr ? *host_gradients : *gradients; }
};

/// A rule, and its code for chunks of the model's precision and of fp32.
struct RuleCode {
  AnyRule* rule = nullptr;
  ChunkCode mixed{};
  ChunkCode fp32{};
};

struct Context;
class MatrixPhase;
class Shards;
class WeightFlow;

/// Makes the phase of a step that updates the chunks of MatrixRules. See matrix_phase.hpp.
class MatrixPhaseFactory {
 public:
  virtual ~MatrixPhaseFactory() = default;
  virtual std::shared_ptr<MatrixPhase> make(Context& context, Shards& shards, WeightFlow& weights) = 0;
};

struct Arithmetic {
  Formats formats;
  std::vector<RuleCode> rules{};  ///< In the order of Formats::rules.
  ChunkCode untrainable{};
  MatrixPhaseFactory* matrices = nullptr;  ///< If any rule is a MatrixRule.

  [[nodiscard]] AnyRule& rule_of_group(std::size_t group) const {
    return *rules[formats.rule_of_group.empty() ? 0 : formats.rule_of_group[group]].rule;
  }

  /// Makes the kernels use the groups' present settings, until this is next called.
  void fix_settings(std::size_t groups) const {
    for (std::size_t group = 0; group < groups; ++group) rule_of_group(group).fix_settings(group);
  }

  [[nodiscard]] const ChunkCode& of(const Chunk& chunk) const {
    const RuleCode& code = rules[chunk.rule];
    return chunk.type == DataType::f32 ? code.fp32 : chunk.trainable ? code.mixed : untrainable;
  }
};

}  // namespace zerocore::detail
