#pragma once

#include <bit>
#include <cmath>
#include <functional>
#include <initializer_list>
#include <limits>
#include <string>
#include <string_view>
#include <vector>

#include "support/checks.hpp"
#include "support/doctest.hpp"

namespace harness {

inline constexpr float infinity = std::numeric_limits<float>::infinity();
inline constexpr float not_a_number = std::numeric_limits<float>::quiet_NaN();

/// Has one of everything: sizes on both sides of the grain, a scalar, an empty tensor, an empty unit, two groups, and
/// tied, fp32 and untrainable parameters.
inline Description mixed_model() {
  return {{{.name = "embed", .shape = {37, 19}, .aliases = {"head"}},
           {.name = "weight", .shape = {300}, .unit = 1},
           {.name = "gain", .shape = {129}, .unit = 1, .group = 1, .keep_fp32 = true},
           {.name = "table", .shape = {200}, .unit = 1, .trainable = false},
           {.name = "bias", .shape = {5}, .unit = 1, .group = 1},
           {.name = "nothing", .shape = {4, 0}, .unit = 3},
           {.name = "scalar", .shape = {}, .unit = 3},
           {.name = "last", .shape = {128}, .unit = 3}}};
}

/// Parameters "p0", "p1" and so on, in one unit or in one each.
inline Description sized_model(const std::vector<std::int64_t>& sizes, bool unit_each = false) {
  Description model;
  for (std::size_t p = 0; p < sizes.size(); ++p) {
    model.tensors.push_back({.name = "p" + std::to_string(p), .shape = {sizes[p]}, .unit = unit_each ? p : 0});
  }
  return model;
}

/// Under which a needless or missed update shows in every rule: weights decay, and momentum carries on.
inline Setup busy_setup(int ranks, zc::ShardPlan plan) {
  Setup setup{ranks, plan};
  setup.options.groups = {{.lr = 0.02, .weight_decay = 0.1, .eps = 1e-3, .momentum = 0.9, .dampening = 0.25},
                          {.lr = 0.05, .beta1 = 0.8, .beta2 = 0.9, .eps = 1e-4, .momentum = 0.5, .nesterov = true}};
  return setup;
}

/// Calls `body` with each composition, and a busy setup for each stage.
inline void for_each_stage(std::initializer_list<int> rank_counts,
                           const std::function<void(const Composition&, Setup&)>& body) {
  for (const Composition& composition : compositions()) {
    for (const int ranks : rank_counts) {
      for (int stage = 0; stage <= 3; ++stage) {
        Setup setup = busy_setup(ranks, {.stage = stage});
        INFO(composition.name, " on ", ranks, " ranks at stage ", stage);
        body(composition, setup);
      }
    }
  }
}

/// For Twin::pass: puts `value` in the last element of one rank's gradient for one parameter.
inline Twin::Edit poison(int in_rank, std::size_t in_param, float value) {
  return [=](int rank, std::size_t param, Values& gradient) {
    if (rank == in_rank && param == in_param) gradient.back() = value;
  };
}

/// Collective. The bits of a parameter's master, then of its weights.
inline std::vector<std::uint32_t> bits_of(Rig& rig, std::size_t param) {
  std::vector<std::uint32_t> bits;
  for (const Values& values : {rig.read(param), rig.weights(param)}) {
    for (const float value : values) bits.push_back(std::bit_cast<std::uint32_t>(value));
  }
  return bits;
}

inline std::vector<std::vector<std::uint32_t>> bits_of(Rig& rig) {
  std::vector<std::vector<std::uint32_t>> all(rig.model().tensors.size());
  for (std::size_t p = 0; p < all.size(); ++p) all[p] = bits_of(rig, p);
  return all;
}

/// All the bits of a run: each step's norm, and then the masters and weights.
using RoughRun = std::pair<std::vector<double>, std::vector<std::vector<std::uint32_t>>>;

/// Steps of one to three passes, clipped, whose gradients round when they are added.
inline RoughRun train_roughly(const Composition& composition, const Description& model, Setup setup) {
  setup.options.max_grad_norm = 0.5;
  setup.options.stochastic_sums = true;
  setup.options.chunk_bytes = 1 << 16;
  RoughRun result;
  run(composition, model, setup, [&](Rig& rig) {
    std::size_t draws = 1000 * static_cast<std::size_t>(rig.rank());
    for (const int passes : {1, 2, 2, 3}) {
      for (std::size_t p = 0; p < model.tensors.size(); ++p) {
        Values gradient(model.tensors[p].size());
        for (int pass = 0; pass < passes && model.tensors[p].trainable; ++pass, ++draws) {
          for (std::size_t i = 0; i < gradient.size(); ++i)
            gradient[i] = std::ldexp(model.initial(p, i + 7919 * draws), -static_cast<int>(scramble(draws, i) % 12));
          rig.give(p, gradient);
        }
      }
      const double norm = rig.step().grad_norm();
      if (rig.rank() == 0) result.first.push_back(norm);
    }
    auto bits = bits_of(rig);
    if (rig.rank() == 0) result.second = std::move(bits);
  });
  return result;
}

/// Checks that a call throws an `Error` whose message holds all these words.
template <class Error = zc::UsageError>
void check_throws(const std::function<void()>& call, std::initializer_list<std::string_view> words) {
  std::string message = "nothing was thrown";
  try {
    call();
  } catch (const Error& error) {
    message = error.what();
  }
  for (const std::string_view word : words)
    CHECK_MESSAGE(message.find(word) != std::string::npos, word, " in: ", message);
}

}  // namespace harness
