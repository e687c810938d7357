#pragma once

#include <cstdint>
#include <string>
#include <zerocore/runtime.hpp>

#include "common/flags.hpp"

namespace gpt {

/// How to train: the example's own way, or that of a DeepSpeed file. There, "auto" stands for the example's own.
class Recipe {
 public:
  Recipe(const example::Flags& flags, int ranks);

  zerocore::Config config;
  zerocore::DeepSpeedFile::Batch batch{.micro_size = 8};

  /// Sets the groups' rates for `step`, of 1 to `steps`.
  void set_rates(zerocore::AnyOptimizer& optimizer, std::int64_t step, std::int64_t steps);

 private:
  void read_file(const example::Flags& flags, int ranks);

  std::string text_;
  zerocore::DeepSpeedAuto autos_;
};

}  // namespace gpt
