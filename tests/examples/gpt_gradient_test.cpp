#include <algorithm>
#include <cmath>
#include <functional>
#include <random>
#include <vector>

#include "gpt/model.hpp"
#include "support/doctest.hpp"

namespace {

using Arrays = std::vector<std::vector<float>>;

/// A tiny model whose weights are far from their initial values, where much of the gradient would vanish.
struct TinyGpt {
  gpt::Model model{{.width = 8, .heads = 2, .blocks = 2}};
  gpt::Batch batch{
      .length = 5, .inputs = {7, 255, 7, 0, 31, 31, 128, 7, 64, 0}, .targets = {255, 7, 0, 31, 9, 128, 7, 64, 0, 200}};
  Arrays weights;

  TinyGpt() {
    std::mt19937 random(1);
    std::normal_distribution<float> noise(0, 0.3F);
    for (const gpt::Tensor& tensor : model.tensors()) {
      for (float& weight : weights.emplace_back(tensor.size())) weight = tensor.mean + noise(random);
    }
  }

  template <class T>
  std::vector<std::span<T>> of_layer(std::size_t layer, Arrays& arrays) const {
    std::vector<std::span<T>> spans;
    for (const std::size_t tensor : model.layers()[layer].tensors) spans.emplace_back(arrays[tensor]);
    return spans;
  }

  void forward() {
    for (std::size_t layer = 0; layer < model.layers().size(); ++layer) {
      model.forward(layer, batch, of_layer<const float>(layer, weights));
    }
  }

  double loss() {
    forward();
    return model.loss(batch);
  }

  Arrays gradient(float scale) {
    forward();
    Arrays sum;
    for (const auto& tensor : weights) sum.emplace_back(tensor.size());
    for (std::size_t layer = model.layers().size(); layer-- > 0;) {
      Arrays part = weights;  // anything but zeros: backward has to overwrite it
      model.backward(layer, batch, of_layer<const float>(layer, weights), of_layer<float>(layer, part), scale);
      for (const std::size_t t : model.layers()[layer].tensors) {
        std::transform(sum[t].begin(), sum[t].end(), part[t].begin(), sum[t].begin(), std::plus{});
      }
    }
    return sum;
  }

  double central_difference(float& weight) {
    constexpr float step = 1.0F / 512;
    const float middle = weight;
    weight = middle + step;
    const double above = loss();
    weight = middle - step;
    const double below = loss();
    weight = middle;
    return (above - below) / (2 * step);
  }
};

TEST_CASE_FIXTURE(TinyGpt, "the backward pass matches finite differences of the scaled loss in every weight") {
  constexpr float scale = 1024;
  const Arrays analytic = gradient(scale);
  for (std::size_t t = 0; t < weights.size(); ++t) {
    double squared_error = 0;
    double squared_norm = 0;
    for (std::size_t i = 0; i < weights[t].size(); ++i) {
      const double expected = scale * central_difference(weights[t][i]);
      squared_error += std::pow(analytic[t][i] - expected, 2);
      squared_norm += expected * expected;
    }
    INFO(model.tensors()[t].name);
    CHECK(std::sqrt(squared_error / squared_norm) < 0.005);
  }
}

TEST_CASE_FIXTURE(TinyGpt, "a prediction depends on neither later bytes nor other sequences") {
  const double whole = loss();
  const gpt::Batch all = batch;
  double sum = 0;
  for (std::size_t end = 1; end <= all.inputs.size(); ++end) {
    const std::size_t length = (end - 1) % static_cast<std::size_t>(all.length) + 1;
    const auto prefix = std::span(all.inputs).subspan(end - length, length);
    batch = {.length = static_cast<int>(length), .inputs = {prefix.begin(), prefix.end()}};
    forward();
    sum -= std::log(model.prediction()[all.targets[end - 1]]);
  }
  CHECK(sum / static_cast<double>(all.inputs.size()) == doctest::Approx(whole));
}

}  // namespace
