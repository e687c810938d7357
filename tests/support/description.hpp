#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <numeric>
#include <optional>
#include <string>
#include <vector>

// Plain data that the library under test and the reference are both built from. Parameters and units are indices.

namespace harness {

using Values = std::vector<float>;
using Indices = std::vector<std::size_t>;

struct Tensor {
  std::string name{};
  std::vector<std::int64_t> shape{};
  std::size_t unit = 0;
  int group = 0;
  bool trainable = true;
  bool keep_fp32 = false;
  std::vector<std::string> aliases{};
  std::optional<float> initial{};  ///< Of every element. By default they all differ, between -1 and 1.
  /// For tensor parallelism.
  int parts = 1;
  int axis = 0;
  int segments = 1;
  bool sum_over_parts = false;

  [[nodiscard]] std::size_t size() const {
    return static_cast<std::size_t>(std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies()));
  }

  [[nodiscard]] std::size_t part_size() const { return size() / static_cast<std::size_t>(parts); }

  /// The positions of a part's elements in the whole.
  [[nodiscard]] Indices positions(int part) const {
    Indices found;
    for (std::size_t i = 0; i < size(); ++i) {
      auto coordinate = static_cast<std::int64_t>(i);
      for (std::size_t later = shape.size(); parts > 1 && --later > static_cast<std::size_t>(axis);)
        coordinate /= shape[later];
      const std::int64_t segment = parts > 1 ? shape[static_cast<std::size_t>(axis)] / segments : 1;
      if (coordinate % segment * parts / segment == part) found.push_back(i);
    }
    return found;
  }
};

/// Well-mixed bits, the same on every platform.
constexpr std::uint64_t scramble(std::uint64_t seed, std::uint64_t index) {
  std::uint64_t bits = (seed + 1) * 0x9e3779b97f4a7c15 + index;
  for (int round = 0; round < 3; ++round) bits = (bits ^ bits >> 31) * 0xd6e8feb86659fd93;
  return bits ^ bits >> 32;
}

/// A model. Its units are named "unit0", "unit1" and so on; one that no tensor names is empty.
struct Description {
  std::vector<Tensor> tensors{};
  std::vector<std::vector<int>> owners{};  ///< Of the first units, in order. An empty list stands for all ranks.
  int rank = 0;                            ///< Whose parts it describes, of
  int ranks = 1;
  std::optional<int> pipeline_stages = 1;

  [[nodiscard]] std::vector<int> owners_of(std::size_t unit) const {
    if (unit < owners.size() && !owners[unit].empty()) return owners[unit];
    std::vector<int> all(static_cast<std::size_t>(ranks));
    std::iota(all.begin(), all.end(), 0);
    return all;
  }

  [[nodiscard]] bool holds(std::size_t unit, int who) const { return std::ranges::count(owners_of(unit), who) > 0; }

  /// Neighbours hold different parts of a tensor that is cut along its first axis, and otherwise the same, from the
  /// last.
  [[nodiscard]] int part_of(std::size_t param, int who) const {
    const Tensor& tensor = tensors[param];
    const std::vector<int> all = owners_of(tensor.unit);
    const auto position = static_cast<int>(std::ranges::find(all, who) - all.begin()) % static_cast<int>(all.size());
    return tensor.axis == 0 ? position % tensor.parts
                            : tensor.parts - 1 - position * tensor.parts / static_cast<int>(all.size());
  }

  [[nodiscard]] Description seen_from(int who, int among) const {
    return {tensors, owners, who, among, pipeline_stages};
  }

  [[nodiscard]] std::size_t units() const {
    return tensors.empty() ? 0 : std::ranges::max_element(tensors, {}, &Tensor::unit)->unit + 1;
  }

  [[nodiscard]] float initial(std::size_t param, std::size_t element) const {
    return tensors[param].initial.value_or(static_cast<float>(scramble(param, element) >> 40) * 0x1p-23F - 1);
  }
};

enum class Format { bf16, f16, f32 };
enum class Rule { adamw, adam, sgd, lion };

/// What decides a composition's results.
struct Arithmetic {
  Format precision = Format::bf16;
  Format sums = Format::f32;
  Rule rule = Rule::adamw;
  bool ties_away = false;  ///< A master halfway between two weights is rounded away from zero, not to even.
  bool compact_moments = false;
  int master_digits = 24;  ///< Of a bf16 parameter's master, in binary. With fewer, updates round stochastically.

  [[nodiscard]] Format format(const Tensor& tensor) const { return tensor.keep_fp32 ? Format::f32 : precision; }
};

/// The settings of every rule. Each takes those that it knows.
struct Group {
  double lr = 0.01;
  double weight_decay = 0;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double momentum = 0;
  double dampening = 0;
  bool nesterov = false;
};

/// A dynamic loss scale. By default it stays at 1.
struct Scaling {
  double initial = 1;
  double growth = 2;
  double backoff = 0.5;
  std::int64_t interval = 2000;
  std::int64_t hysteresis = 1;
  double min = 1;
  double max = initial;
};

}  // namespace harness
