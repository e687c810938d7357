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

  [[nodiscard]] std::size_t size() const {
    return static_cast<std::size_t>(std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies()));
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
  bool int8_moments = false;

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
