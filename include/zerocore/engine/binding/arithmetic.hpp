// The code that the precision, the storages and the update rule are compiled into, as the engine sees it.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include <zerocore/engine/binding/bound_rule.hpp>
#include <zerocore/engine/binding/matrix_kernels.hpp>
#include <zerocore/engine/memory/streams.hpp>
#include <zerocore/kernels/gradient_kernels.hpp>
#include <zerocore/kernels/state_kernels.hpp>
#include <zerocore/layout/footprint.hpp>

namespace zerocore::detail {

/// A parameter's arrays, in a chunk of this format.
inline std::vector<StateField> fields_in(const ChunkFormat& format) {
  std::vector<StateField> fields(1);
  for (int moment = 0; moment < format.moments; ++moment) fields.push_back({moment});
  if (format.averages) fields.push_back(StateField::average());
  return fields;
}

/// Converts one kind of chunk's state to and from fp32, in host memory.
class Codec {
 public:
  virtual ~Codec() = default;
  virtual void decode(const StateArrays& state, StateField field, std::int64_t offset, std::span<float> out) = 0;
  virtual void encode(const StateArrays& state, StateField field, std::int64_t offset, std::span<const float> in) = 0;
};

/// One parameter's part in an update.
struct UpdateRow {
  std::int64_t offset;
  std::int64_t size;
  int group;
  std::int64_t step;
  std::uint32_t counter;  ///< See RandomBits.
  ParamNorms norms;       ///< For a LayerwiseRule, once they are known.
};

/// One shard's part in an update.
struct ShardUpdate {
  StateArrays state;
  const std::byte* sum;
  bool narrow;  ///< The sum has the weights' 16-bit type, and is not fp32.
  float* average;
  GradientStats* stats;   ///< For Phase::measure: each row's statistics of the first term, then of the next.
  MatrixElements matrix;  ///< Under a MatrixRule, for its one row.
  std::vector<UpdateRow> rows;
  double share = 1;  ///< See RankGroup.
};

/// Only `apply` changes any state.
enum class Phase {
  measure,    ///< A LayerwiseRule's terms.
  direction,  ///< A MatrixRule's input to the transform.
  apply,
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
  virtual void run(Launch launch, const UpdatePass& pass) = 0;
  virtual void cast(Launch launch, std::byte* weights, const StateArrays& state, std::span<const Row> rows) = 0;
};

/// All the code for one kind of chunk. An untrainable one has only a codec.
struct ChunkCode {
  std::unique_ptr<Codec> codec{};
  std::unique_ptr<GradientKernels> gradients{};
  std::unique_ptr<StateKernels> state{};
  std::unique_ptr<GradientKernels> host_gradients{};  ///< Where `gradients` are a GPU's.

  [[nodiscard]] GradientKernels& on_host() const { return host_gradients ? *host_gradients : *gradients; }
};

/// A rule, and its code for chunks of the model's precision and of fp32.
struct RuleCode {
  std::shared_ptr<AnyRule> rule{};
  ChunkCode mixed{};
  ChunkCode fp32{};
};

struct Arithmetic {
  Formats formats;
  std::vector<RuleCode> rules{};  ///< In the order of Formats::rules.
  ChunkCode untrainable{};
  /// Called only for a model that has matrices under a MatrixRule.
  std::function<std::unique_ptr<MatrixKernels>()> make_matrix_kernels{};

  /// Makes the kernels use the groups' present settings, until this is next called.
  void fix_settings(std::size_t groups) const {
    for (std::size_t group = 0; group < groups; ++group)
      rules[formats.rule_of_group.empty() ? 0 : formats.rule_of_group[group]].rule->fix_settings(group);
  }

  [[nodiscard]] const ChunkCode& of(const Chunk& chunk) const {
    const RuleCode& code = rules[chunk.rule];
    return chunk.type == DataType::f32 ? code.fp32 : chunk.trainable ? code.mixed : untrainable;
  }
};

}  // namespace zerocore::detail
