// A short run through OptimizerBase alone, whatever the policies.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include <zerocore/runtime.hpp>

#include "support/doctest.hpp"

namespace zc = zerocore;

namespace runtime_test {

struct Net {
  static constexpr zc::UnitId unit{0};
  static constexpr zc::ParamId weight{0}, gain{1}, table{2};

  static void describe(zc::Manifest& manifest) {
    manifest.add_unit("unit");
    manifest.add(unit, {.name = "weight", .shape = {30, 11}});
    manifest.add(unit, {.name = "gain", .shape = {40}, .group = 1, .keep_fp32 = true});
    manifest.add(unit, {.name = "table", .shape = {7}, .trainable = false});
  }
  static void initialize(zc::ParamId param, std::int64_t offset, std::span<float> out) {
    zc::fill_normal(param, offset, out);
  }
};

/// Copies bytes to the optimizer's device.
using Upload = std::function<void(void* to, const void* from, std::size_t bytes)>;

inline void copy_on_host(void* to, const void* from, std::size_t bytes) { std::memcpy(to, from, bytes); }

template <class T>
void give(zc::OptimizerBase& opt, zc::Gradients& open, zc::ParamId param, const Upload& upload) {
  if (!opt.has_type<T>(param)) return;
  std::vector<float> values(static_cast<std::size_t>(opt.manifest().size(param)));
  const auto seed = static_cast<std::uint64_t>(opt.step_count(param) * 100 + opt.rank() + 1);
  zc::fill_normal(param, 0, values, {.stddev = 0.05 * double{opt.loss_scale()}, .seed = seed});
  const std::vector<T> gradient(values.begin(), values.end());
  upload(open.view<T>(param).data(), gradient.data(), gradient.size() * sizeof(T));
}

inline zc::StepResult take_step(zc::OptimizerBase& opt, const Upload& upload = copy_on_host) {
  zc::Pass pass = opt.begin_pass();
  zc::Gradients open = pass.open(Net::unit);
  for (const zc::ParamId param : {Net::weight, Net::gain}) {
    give<zc::bf16>(opt, open, param, upload);
    give<zc::f16>(opt, open, param, upload);
    give<float>(opt, open, param, upload);
  }
  open.commit();
  pass.finish();
  return opt.step();
}

using Bits = std::vector<std::uint32_t>;

/// The masters after some steps, with a rate that follows the step count.
inline Bits train(zc::OptimizerBase& opt, int steps = 3, const Upload& upload = copy_on_host) {
  for (int step = 0; step < steps; ++step) {
    opt.set_learning_rate(0, 0.1 / static_cast<double>(opt.step_count(Net::weight) + 1));
    REQUIRE(take_step(opt, upload).applied());
  }
  Bits bits;
  for (const zc::ParamId param : {Net::weight, Net::gain, Net::table}) {
    for (const float value : opt.read(param)) bits.push_back(std::bit_cast<std::uint32_t>(value));
  }
  return bits;
}

/// The storages that round.
inline const std::vector<zc::Config> lossy{
    {.moments = zc::Config::Moments::compact},
    {.master = zc::Config::Master::split24, .moments = zc::Config::Moments::compact},
    {.master = zc::Config::Master::none, .moments = zc::Config::Moments::compact}};

inline std::string name_of(const zc::Config& config) {
  return to_string(config.master.value_or(zc::Config::Master::split)) + std::string(" and ") +
         to_string(config.moments);
}

inline zc::Config with_two_groups(zc::Config config = {}) {
  config.options.groups.resize(2);
  return config;
}

}  // namespace runtime_test
