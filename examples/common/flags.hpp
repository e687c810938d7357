#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

namespace example {

/// The flags of a training example. `--ranks`, `--help` and the help text belong to launch.sh.
struct Flags {
  std::optional<std::filesystem::path> data;
  std::optional<std::filesystem::path> log;
  std::optional<std::filesystem::path> trace;
  std::optional<std::filesystem::path> checkpoint;
  std::optional<std::int64_t> steps;
  int stage = 3;
  std::string precision = "bf16";
  std::string moments = "f32";
  std::int64_t sample = 300;
};

/// Throws a one-line error that names the flag at fault. `--checkpoint` is a flag only for an example that can resume.
Flags parse_flags(int argc, const char* const* argv, bool can_resume = false);

}  // namespace example
