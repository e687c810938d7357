#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include <zerocore/deadline.hpp>
#include <zerocore/model/fields.hpp>
#include <zerocore/numeric/instruction_set.hpp>

namespace zerocore {

/// What a step does about a trainable, unfrozen parameter to which no rank gave a gradient.
enum class MissingGradient {
  skip,   ///< Leaves it untouched, and lists it in StepResult::without_gradient().
  error,  ///< Drops the step's gradients, and throws a UsageError that names it, on every rank.
};

/// An optimizer's settings. Those that change results must be the same on all ranks.
template <class Hyper>
struct Options {
  std::vector<Hyper> groups = std::vector<Hyper>(1);
  std::optional<double> max_grad_norm{};

  /// A unit's parameters share a chunk up to this many bytes of weights. A larger parameter has a chunk of its own.
  /// Under a rule such as Muon, a rank also transforms about this many bytes of matrices at a time.
  /// 0 stands for 32 MiB. On several GPUs it lets chunks grow to 512 MiB, so that a unit usually travels as one.
  std::int64_t chunk_bytes = 0;
  /// At stage 3, how many units are gathered ahead of their use.
  int prefetch_depth = 1;
  /// For the host kernels. 0 shares a machine's cores evenly among its ranks.
  int threads = 0;
  /// How long a rank waits without progress from the others.
  Seconds timeout = std::chrono::minutes(10);
  /// TrainingStalled is thrown after this many overflows in a row with a loss scale that can go no lower.
  std::int64_t skip_limit = 10;
  MissingGradient missing_gradient = MissingGradient::skip;
  /// If false, each transfer completes before the call that started it returns. No result changes.
  bool overlap = true;
  /// For the host kernels. By default, the fastest that the processor has.
  std::optional<InstructionSet> instruction_set{};
  /// Of the random bits by which storages round. Loading a checkpoint replaces it.
  std::uint64_t seed = 0;
  /// Rounds 16-bit gradient sums stochastically, so that the small gradients of many passes are not lost.
  bool stochastic_sums = false;
  /// Keeps a moving average of the weights, in 4 more bytes for each. It starts at the first values, and each applied
  /// step makes it `decay * average + (1 - decay) * master`. See OptimizerBase::use_average.
  std::optional<double> average_decay{};
  /// Multiplies the matrices of a rule such as Muon in fp32, even on a processor that has bf16 products.
  bool fp32_matrices = false;
  /// Lets step() return before the update. Each unit is updated when it is next gathered, so a GPU computes on the
  /// first units while the host updates the later ones. No result changes, but the model must gather a unit before each
  /// use at every stage, and weights that become infinite or NaN are reported by the next step.
  bool defer_update = false;
  /// How many consecutive ranks share a node. Gradients are reduced inside each node first, and then between the nodes,
  /// which changes the last bits of their sum. 0 finds it from the hosts' names.
  int ranks_per_node = 0;
  /// 8 or 4 quantises the gradients that pass between nodes, without bias. On one node it applies between all ranks.
  int gradient_bits = 0;
  /// The same for weights. The model then computes with weights that are close to the masters, which stay exact. Stage
  /// 3 gathers in 8 bits under either number.
  int weight_bits = 0;
};

/// For OptimizerBase::sleep.
struct SleepOptions {
  /// Leaves the weights on the device, where they can be gathered meanwhile.
  bool keep_weights = false;
};

/// Settings for one step.
struct StepOptions {
  /// Multiplies the gradient before its norm is taken, as for a loss that is divided by a count of tokens.
  /// It must be the same on all ranks.
  double gradient_factor = 1;
  /// Also measures each parameter, at the cost of one more pass over the gradient. One rank's wish is everyone's.
  bool diagnostics = false;
  /// Gives each parameter's norm alone, which takes no further pass. One rank's wish is everyone's.
  bool parameter_norms = false;
};

namespace detail {

/// The options without the groups, whose type depends on the update rule.
using Settings = Options<std::monostate>;

/// For the work that is done a stretch at a time, whatever the chunks: windows, and waves of matrices.
inline std::int64_t stretch_bytes(const Settings& settings) {
  return settings.chunk_bytes > 0 ? settings.chunk_bytes : 32 << 20;
}

/// A GPU hides a transfer behind a unit's arithmetic only if the staging buffers, of which there are two, hold the
/// unit.
inline std::int64_t most_chunk_bytes(const Settings& settings, bool accelerated, int ranks) {
  return settings.chunk_bytes == 0 && accelerated && ranks > 1 ? 512 << 20 : stretch_bytes(settings);
}

/// A field that is added to Options and not here does not compile.
template <class Hyper>
Settings settings_of(const Options<Hyper>& options) {
  const auto& [groups, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q] = options;
  return {{}, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q};
}

}  // namespace detail
}  // namespace zerocore
