#include "common/flags.hpp"

#include <charconv>
#include <cxxopts.hpp>
#include <stdexcept>

namespace example {
namespace {

std::optional<std::string> text(const cxxopts::ParseResult& given, const std::string& flag) {
  if (given.count(flag) == 0) return std::nullopt;
  return given[flag].as<std::string>();
}

// cxxopts reads numbers too, but its message leaves out which flag was wrong.
std::optional<std::int64_t> number(const cxxopts::ParseResult& given, const std::string& flag, std::int64_t low,
                                   std::int64_t high) {
  const auto digits = text(given, flag);
  if (!digits) return std::nullopt;
  std::int64_t value = 0;
  const char* const last = digits->data() + digits->size();
  const auto [end, error] = std::from_chars(digits->data(), last, value);
  if (error != std::errc{} || end != last || value < low || value > high) {
    throw std::invalid_argument("--" + flag + " must be a whole number from " + std::to_string(low) + " to " +
                                std::to_string(high) + ", not '" + *digits + "'");
  }
  return value;
}

int bits(const cxxopts::ParseResult& given, const std::string& flag) {
  const std::string digits = text(given, flag).value_or("0");
  if (digits == "0" || digits == "4" || digits == "8") return std::stoi(digits);
  throw std::invalid_argument("--" + flag + " must be 8, 4 or 0, not '" + digits + "'");
}

template <class Enum>
std::optional<Enum> choice(const cxxopts::ParseResult& given, const std::string& flag) {
  const auto name = text(given, flag);
  try {
    return name ? std::optional(zerocore::Config::parse<Enum>(*name)) : std::nullopt;
  } catch (const zerocore::UsageError& error) {
    throw std::invalid_argument("--" + flag + " is wrong: " + error.what());
  }
}

}  // namespace

Flags parse_flags(int argc, const char* const* argv, std::initializer_list<const char*> extra) {
  cxxopts::Options options("example");
  for (const char* flag : {"data", "log", "trace", "steps", "stage", "precision", "master", "moments", "sample", "seed",
                           "gradient-bits", "weight-bits"}) {
    options.add_options()(flag, "", cxxopts::value<std::string>());
  }
  for (const char* flag : extra) options.add_options()(flag, "", cxxopts::value<std::string>());
  const auto given = options.allow_unrecognised_options().parse(argc, argv);
  if (!given.unmatched().empty()) {
    throw std::invalid_argument("'" + given.unmatched().front() + "' is not a flag; see examples/run --help");
  }

  Flags flags;
  flags.data = text(given, "data");
  flags.log = text(given, "log");
  flags.trace = text(given, "trace");
  flags.checkpoint = text(given, "checkpoint");
  flags.steps = number(given, "steps", 1, 1'000'000'000);
  flags.config = text(given, "config");
  if (const auto stage = number(given, "stage", 0, 3)) flags.stage = static_cast<int>(*stage);
  flags.precision = choice<zerocore::Config::Precision>(given, "precision");
  flags.seed = static_cast<std::uint64_t>(number(given, "seed", 0, 1'000'000).value_or(0));
  flags.master = choice<zerocore::Config::Master>(given, "master");
  flags.moments = choice<zerocore::Config::Moments>(given, "moments").value_or(flags.moments);
  const std::string optimizer = text(given, "optimizer").value_or("adamw");
  flags.polar_express = optimizer == "polar-express";
  if (optimizer == "muon" || flags.polar_express) flags.matrix_rule = zerocore::Config::Rule::muon;
  if (optimizer == "normuon") flags.matrix_rule = zerocore::Config::Rule::normuon;
  if (!flags.matrix_rule && optimizer != "adamw")
    throw std::invalid_argument("--optimizer must be adamw, muon, polar-express or normuon, not '" + optimizer + "'");
  flags.gradient_bits = bits(given, "gradient-bits");
  flags.weight_bits = bits(given, "weight-bits");
  if (flags.config && given.count("optimizer") > 0)
    throw std::invalid_argument("--optimizer cannot go with --config, whose file names the optimizer");
  flags.sample = number(given, "sample", 0, 10'000).value_or(flags.sample);

  for (const auto& [flag, file] : {std::pair("--log", flags.log), std::pair("--trace", flags.trace)}) {
    for (const auto& [input, source] : {std::pair("--data", flags.data), std::pair("--config", flags.config)}) {
      if (std::error_code absent; source && file && std::filesystem::equivalent(*source, *file, absent)) {
        throw std::invalid_argument(flag + (" would overwrite the " + (input + (" file '" + source->string() + "'"))));
      }
    }
  }
  return flags;
}

}  // namespace example
