// A model with made-up gradients, which an optimizer on any device and the reference both train.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include <zerocore/zerocore.hpp>

#include "support/description.hpp"
#include "support/doctest.hpp"

namespace rules {

namespace zc = zerocore;
using Values = std::vector<float>;

inline constexpr int muon = 0, adamw = 1, lamb = 2, rescaled_muon = 3, nor_muon = 4;

/// Three parameters make a unit.
struct Problem {
  std::vector<zc::ParamSpec> specs{
      {.name = "wide", .shape = {12, 40}},
      {.name = "bias", .shape = {300}, .group = adamw},
      {.name = "tall", .shape = {37, 9}},
      {.name = "stacked", .shape = {3, 8, 32}, .matrices = {{8, 32, 3}}},
      {.name = "fused", .shape = {19, 11}, .group = rescaled_muon, .matrices = {{11, 11}, {4, 11, 2}}},
      {.name = "table", .shape = {50, 13}, .group = lamb},
      {.name = "kept", .shape = {12, 40}, .keep_fp32 = true},
      {.name = "gain", .shape = {7}, .group = lamb, .keep_fp32 = true},
      {.name = "row", .shape = {1, 20}},
      {.name = "rare", .shape = {12, 40}},
      {.name = "rare_table", .shape = {200}, .group = lamb},
      {.name = "fixed", .shape = {5}, .trainable = false},
      {.name = "none", .shape = {0, 4}},
      {.name = "rare_neurons", .shape = {9, 14}, .group = nor_muon},
      {.name = "neurons", .shape = {2, 9, 14}, .group = nor_muon, .matrices = {{9, 14, 2}}},
      {.name = "side_by_side",
       .shape = {10, 49},
       .group = nor_muon,
       .matrices = {{10, 35}, {10, 7, 2}},
       .along_columns = true}};
  int passes = 1;
  bool ranks_differ = true;
  std::vector<std::vector<int>> owners{};  ///< Of the first units.

  [[nodiscard]] zc::UnitOptions options_of(std::size_t unit) const {
    return unit < owners.size() ? zc::UnitOptions{owners[unit]} : zc::UnitOptions{};
  }

  void describe(zc::Manifest& manifest) const {
    manifest.set_pipeline_stages(1);
    for (std::size_t p = 0; p < specs.size(); ++p) {
      if (p % 3 == 0) manifest.add_unit("unit" + std::to_string(p / 3), options_of(p / 3));
      manifest.add(zc::UnitId(p / 3), specs[p]);
    }
  }

  /// From -1 to 1, and exact in bf16 and f16.
  static float noise(std::uint64_t seed, std::size_t index) {
    return static_cast<float>(static_cast<int>(harness::scramble(seed, index) % 255) - 127) / 128;
  }

  static void initialize(zc::ParamId param, std::int64_t offset, std::span<float> out) {
    for (std::size_t i = 0; i < out.size(); ++i) out[i] = noise(param.index(), static_cast<std::size_t>(offset) + i);
  }

  [[nodiscard]] std::size_t size(std::size_t p) const { return harness::Tensor{.shape = specs[p].shape}.size(); }

  /// Only the first rank uses a rare parameter, and only in odd steps.
  [[nodiscard]] bool uses(std::size_t p, int step, int rank) const {
    if (p / 3 < owners.size() && std::ranges::count(owners[p / 3], rank) == 0) return false;
    return specs[p].trainable &&
           (!specs[p].name.starts_with("rare") || (step % 2 == 1 && (rank == 0 || !ranks_differ)));
  }

  [[nodiscard]] Values gradient(std::size_t p, int step, int rank, int pass) const {
    Values values(size(p));
    const auto seed = static_cast<std::uint64_t>((step * 16 + (ranks_differ ? rank : 0)) * 16 + pass + 1) * 64 + p;
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = noise(seed, i);
    return values;
  }
};

/// Copies bytes to the optimizer's device.
using Upload = std::function<void(void* to, const void* from, std::size_t bytes)>;

inline void hand_over(zc::OptimizerBase& opt, const Problem& problem, int step, const Upload& upload = std::memcpy) {
  const auto give = [&]<class T>(zc::Gradients& open, zc::ParamId param, const Values& values, T) {
    if (!opt.has_type<T>(param)) return;
    const std::span<T> view = open.view<T>(param);
    const std::vector<T> typed(values.begin(), values.end());
    if (!typed.empty()) upload(view.data(), typed.data(), view.size_bytes());
  };
  for (int pass = 0; pass < problem.passes; ++pass) {
    zc::Pass backward = opt.begin_pass();
    for (std::size_t unit = opt.manifest().unit_count(); unit-- > 0;) {
      if (!opt.holds(zc::UnitId(unit))) continue;
      zc::Gradients open = backward.open(zc::UnitId(unit));
      for (const zc::ParamId param : opt.manifest().parameters(open.unit())) {
        if (!problem.uses(param.index(), step, opt.rank())) continue;
        const Values whole = problem.gradient(param.index(), step, opt.rank(), pass);
        const zc::ParamSpec& spec = opt.manifest().spec(param);
        const harness::Tensor cut{
            .shape = spec.shape, .parts = spec.part.parts, .axis = spec.part.axis, .segments = spec.part.segments};
        Values values;
        for (const std::size_t at : cut.positions(spec.part.index)) values.push_back(whole[at]);
        give(open, param, values, zc::bf16{});
        give(open, param, values, 0.0F);
      }
      open.commit();
    }
    backward.finish();
  }
}

/// Steps `first` to `last`.
inline void train(zc::OptimizerBase& opt, const Problem& problem, int first, int last,
                  const Upload& upload = std::memcpy) {
  for (int step = first; step <= last; ++step) {
    hand_over(opt, problem, step, upload);
    REQUIRE(opt.step().applied());
  }
}

inline std::vector<Values> masters_of(zc::OptimizerBase& opt) {
  std::vector<Values> all(opt.manifest().parameter_count());
  for (std::size_t p = 0; p < all.size(); ++p) all[p] = opt.read(zc::ParamId(p));
  return all;
}

/// A shard strategy that is chosen at run time.
struct Cut {
  zc::ShardPlan chosen{.stage = 2};

  [[nodiscard]] zc::ShardPlan plan(const zc::ShardContext&) const { return chosen; }
};

}  // namespace rules
