// Prints what each rank would hold and send, from zerocore::plan.

#include <cstdint>
#include <cxxopts.hpp>
#include <iomanip>
#include <iostream>
#include <sstream>
#include <stdexcept>
#include <string>

#include <zerocore/checkpoint.hpp>
#include <zerocore/runtime.hpp>

#include "models.hpp"

namespace zc = zerocore;

namespace {

using Master = zc::Config::Master;
using Moments = zc::Config::Moments;

struct Question {
  zc::Manifest manifest;
  int ranks;
  double gpu_bytes;
  zc::Config config;
};

/// Three significant digits, with no exponent.
std::string gigabytes(std::int64_t bytes) {
  const double value = static_cast<double>(bytes) / 1e9;
  std::ostringstream out;
  out << std::fixed
      << std::setprecision(value >= 100 || bytes == 0 ? 0
                           : value >= 10              ? 1
                           : value >= 1               ? 2
                                                      : 3)
      << value;
  return out.str();
}

template <class... Figures>
void print_row(const std::string& stage, const char* storage, const char* placement, const Figures&... figures) {
  std::cout << std::left << std::setw(7) << stage << std::setw(32) << storage << std::setw(9) << placement
            << std::right;
  ((std::cout << std::setw(9) << figures), ...) << '\n';
}

void print_placements(const Question& question, int stage, Master master, Moments moments, const char* storage) {
  zc::Config config = question.config;
  config.stage = stage;
  config.master = master;
  config.moments = moments;
  for (const zc::Config::Placement placement : {zc::Config::Placement::cuda, zc::Config::Placement::cpu}) {
    config.placement = placement;
    const zc::Plan plan = zc::plan(question.manifest, question.ranks, config);
    const std::int64_t gpu = plan.bytes(zc::Memory::device);
    print_row(std::to_string(stage), storage, to_string(placement), gigabytes(plan.state_bytes()), gigabytes(gpu),
              gigabytes(plan.bytes(zc::Memory::host)), gigabytes(plan.sent_bytes()),
              static_cast<double>(gpu) <= question.gpu_bytes ? "yes" : "no");
  }
}

void print_table(const Question& question) {
  print_row("stage", "storage", "placement", "state", "GPU", "host", "sent", "fits");
  for (int stage = 0; stage <= 3; ++stage) {
    print_placements(question, stage, Master::f32, Moments::f32, "Fp32Master");
    if (stage == 3) print_placements(question, stage, Master::cast_on_gather, Moments::f32, "CastOnGather");
    if (question.config.precision == zc::Config::Precision::bf16) {
      print_placements(question, stage, Master::split, Moments::f32, "SplitMaster");
      print_placements(question, stage, Master::split, Moments::int8, "SplitMaster, Int8Moments");
      print_placements(question, stage, Master::split24, Moments::compact, "Split24Master, CompactMoments");
      print_placements(question, stage, Master::none, Moments::compact, "NoMaster, CompactMoments");
    } else {
      print_placements(question, stage, Master::cast_on_gather, Moments::int8, "CastOnGather, Int8Moments");
      print_placements(question, stage, Master::cast_on_gather, Moments::compact, "CastOnGather, CompactMoments");
    }
    std::cout << '\n';
  }
}

double number(const cxxopts::ParseResult& flags, const std::string& flag, double low, double high) {
  std::istringstream in(flags[flag].as<std::string>());
  double value = 0;
  if (in >> value && in.eof() && value >= low && value <= high) return value;
  std::ostringstream message;
  message << "--" << flag << " must be a number from " << low << " to " << high << ", not '" << in.str() << "'";
  throw std::invalid_argument(message.str());
}

void run(int argc, char** argv) {
  cxxopts::Options options("plan");
  for (const auto& [flag, fallback] : {std::pair("params", ""),
                                       {"model", ""},
                                       {"ranks", "8"},
                                       {"gpu-gb", "80"},
                                       {"precision", "bf16"},
                                       {"sums", "16"}}) {
    options.add_options()(flag, "", cxxopts::value<std::string>()->default_value(fallback));
  }
  const auto flags = options.allow_unrecognised_options().parse(argc, argv);
  const auto require = [](bool holds, const std::string& otherwise) {
    if (!holds) throw std::invalid_argument(otherwise);
  };
  for (const std::string& word : flags.unmatched())
    require(false, "'" + word + "' is not a flag; see examples/run plan --help");
  const auto precision = flags["precision"].as<std::string>();
  const auto sums = flags["sums"].as<std::string>();
  const double ranks = number(flags, "ranks", 1, 1e6);
  require((flags.count("params") > 0) != (flags.count("model") > 0), "give either --params or --model");
  require(precision == "bf16" || precision == "f16", "--precision must be bf16 or f16, not '" + precision + "'");
  require(sums == "16" || sums == "32", "--sums must be 16 or 32, not '" + sums + "'");
  require(ranks == std::floor(ranks), "--ranks must be a whole number");

  const Question question{flags.count("params") > 0 ? transformer_of(number(flags, "params", 1, 1e15))
                                                    : manifest_of(zc::list_weights(flags["model"].as<std::string>())),
                          static_cast<int>(ranks),
                          1e9 * number(flags, "gpu-gb", 1e-3, 1e6),
                          {.precision = zc::Config::parse<zc::Config::Precision>(precision),
                           .sums = sums == "16" ? zc::Config::Sums::as_weights : zc::Config::Sums::f32,
                           .device = zc::Config::Device::cuda}};
  std::cout << question.manifest.element_count() << " parameters in " << question.manifest.unit_count() << " units, on "
            << question.ranks << " GPUs of " << question.gpu_bytes / 1e9 << " GB; " << precision << " with " << sums
            << "-bit sums, and AdamW. Figures are GB per rank.\n\n";
  print_table(question);
  std::cout
      << "state: weights, gradient sums and optimizer state. GPU, host: the same by memory, with buffers, without\n"
         "activations. sent: in a step of one pass. AutoPlacement fits where cpu does, and fills the rest of the "
         "GPU.\n";
}

}  // namespace

int main(int argc, char** argv) {
  try {
    run(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
  }
}
