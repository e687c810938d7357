#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include <zerocore/zerocore.hpp>

#include "support/doctest.hpp"

namespace zc = zerocore;

/// One unit of parameters that start at zero.
struct Flat {
  std::vector<std::int64_t> sizes;
  std::string unit_name = "unit";

  void describe(zc::Manifest& m) const {
    const zc::UnitId unit = m.add_unit(unit_name);
    for (const std::int64_t size : sizes) m.add(unit, {std::to_string(m.parameter_count()), {size}});
  }
  static void initialize(zc::ParamId, std::int64_t, std::span<float> out) { std::ranges::fill(out, 0.0F); }
};

/// Float weights and Sgd throughout, so that all these tests share one set of kernels.
template <class... Slots>
using FlatOptimizer =
    zc::ShardedOptimizer<Flat,
                         zc::Policies<zc::Precision<float>, zc::Update<zc::Sgd>, zc::Comm<zc::ThreadComm>, Slots...>>;

/// One pass, with a gradient for each parameter.
inline void give(zc::OptimizerBase& opt, const std::vector<std::vector<float>>& gradients) {
  auto pass = opt.begin_pass();
  const auto weights = opt.gather(zc::UnitId(0));
  auto open = pass.open(zc::UnitId(0));
  for (std::size_t p = 0; p < gradients.size(); ++p) open.add(zc::ParamId(p), gradients[p]);
  open.commit();
  pass.finish();
}
