#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include <zerocore/zerocore.hpp>

#include "engine/fixtures.hpp"

// For the tests that use ShardedOptimizer as a user does, without the harness.

namespace harness {

struct Net {
  zc::UnitId embed, block;
  zc::ParamId wte, bias, gain;

  void describe(zc::Manifest& m) {
    embed = m.add_unit("embed");
    wte = m.add(embed, {.name = "wte.weight", .shape = {64, 8}});
    m.alias("lm_head.weight", wte);
    block = m.add_unit("h.0");
    bias = m.add(block, {.name = "h.0.bias", .shape = {4}, .group = 0, .trainable = true, .keep_fp32 = false});
    gain = m.add(block, {.name = "h.0.gain", .shape = {2}, .keep_fp32 = true});
  }

  static void initialize(zc::ParamId, std::int64_t, std::span<float> out) { std::ranges::fill(out, 1.0F); }
};

using ThreadedF16 = zc::Policies<zc::Comm<zc::ThreadComm>, zc::Precision<zc::f16>, zc::Sharding<zc::ZeroStage>>;

}  // namespace harness
