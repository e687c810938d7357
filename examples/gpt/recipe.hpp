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

  /// The rate for `step`, of 1 to `steps`, after so many steps were applied.
  double rate(std::int64_t step, std::int64_t steps, std::int64_t applied);

 private:
  void read_file(const example::Flags& flags, int ranks);

  std::string text_;
  zerocore::DeepSpeedAuto autos_;
};

}  // namespace gpt
