#pragma once

#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <optional>
#include <string>
#include <zerocore/runtime/config.hpp>

namespace example {

/// The flags of a training example. `--ranks`, `--help` and the help text belong to launch.sh.
struct Flags {
  std::optional<std::filesystem::path> data;
  std::optional<std::filesystem::path> log;
  std::optional<std::filesystem::path> trace;
  std::optional<std::filesystem::path> checkpoint;
  std::optional<std::int64_t> steps;
  std::optional<std::filesystem::path> config;
  std::optional<int> stage;
  std::optional<zerocore::Config::Precision> precision;
  std::optional<zerocore::Config::Master> master;
  zerocore::Config::Moments moments = zerocore::Config::Moments::f32;
  std::optional<zerocore::Config::Rule> matrix_rule;  ///< For the layers' matrices, in place of AdamW.
  bool polar_express = false;
  int gradient_bits = 0;
  int weight_bits = 0;
  std::int64_t sample = 300;
  std::uint64_t seed = 0;

  /// The policies that these flags ask for, without a `config` file.
  [[nodiscard]] zerocore::Config policies() const {
    return {.precision = precision.value_or(zerocore::Config::Precision::bf16),
            .master = master,
            .moments = moments,
            .stage = stage.value_or(3),
            .options = {.seed = seed, .gradient_bits = gradient_bits, .weight_bits = weight_bits}};
  }

  /// Scaled so that AdamW's rate and decay suit it.
  [[nodiscard]] zerocore::Config::Group matrix_group(double weight_decay) const {
    return {.weight_decay = weight_decay, .match_rms_adamw = true, .polar_express = polar_express, .rule = matrix_rule};
  }
};

/// Throws a one-line error that names the flag at fault. `extra` lists which of "checkpoint", "config" and "optimizer"
/// are flags.
Flags parse_flags(int argc, const char* const* argv, std::initializer_list<const char*> extra = {});

}  // namespace example
