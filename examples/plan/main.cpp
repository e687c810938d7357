// Prints what each rank would hold and send, how long its step would take, and the best settings.

#include <cmath>
#include <cstdint>
#include <cxxopts.hpp>
#include <iomanip>
#include <iostream>
#include <numeric>
#include <sstream>
#include <stdexcept>
#include <string>

#include <zerocore/checkpoint.hpp>
#include <zerocore/runtime.hpp>

#include "models.hpp"

namespace zc = zerocore;

namespace {

using Master = zc::Config::Master;
using Placement = zc::Config::Placement;
using Moments = zc::Config::Moments;

struct Question {
  zc::Manifest manifest;
  int ranks;
  zc::Config config;
  zc::MachineSpec machine;
  zc::Workload work;
};

/// Three significant digits, with no exponent.
std::string figure(double value) {
  std::ostringstream out;
  out << std::fixed
      << std::setprecision(value >= 100 || value == 0 ? 0
                           : value >= 10              ? 1
                           : value >= 1               ? 2
                                                      : 3)
      << value;
  return out.str();
}

std::string gigabytes(std::int64_t bytes) { return figure(static_cast<double>(bytes) / 1e9); }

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
  for (const Placement placement : {Placement::cuda, Placement::cpu, Placement::disk}) {
    if (placement == Placement::disk && question.machine.disk_bytes == 0) continue;
    config.placement = placement;
    const zc::Plan plan = zc::plan(question.manifest, question.ranks, config);
    const zc::Forecast forecast = zc::forecast(plan, question.machine, question.work);
    print_row(std::to_string(stage), storage, to_string(placement), gigabytes(plan.state_bytes()),
              gigabytes(plan.bytes(zc::Memory::device)), gigabytes(plan.bytes(zc::Memory::host)),
              gigabytes(plan.sent_bytes()), forecast.fits() ? "yes" : "no", gigabytes(plan.bytes(zc::Memory::disk)),
              figure(forecast.seconds), "  " + std::string(to_string(forecast.bottleneck)));
  }
}

void print_table(const Question& question) {
  print_row("stage", "storage", "placement", "state", "GPU", "host", "sent", "fits", "disk", "step", "  bound by");
  for (int stage = 0; stage <= 3; ++stage) {
    print_placements(question, stage, Master::f32, Moments::f32, "Fp32Master");
    if (stage == 3) print_placements(question, stage, Master::cast_on_gather, Moments::f32, "CastOnGather");
    if (question.config.precision == zc::Config::Precision::bf16) {
      print_placements(question, stage, Master::split, Moments::f32, "SplitMaster");
      print_placements(question, stage, Master::split, Moments::compact, "SplitMaster, CompactMoments");
      print_placements(question, stage, Master::split24, Moments::compact, "Split24Master, CompactMoments");
      print_placements(question, stage, Master::none, Moments::compact, "NoMaster, CompactMoments");
    } else {
      print_placements(question, stage, Master::cast_on_gather, Moments::compact, "CastOnGather, CompactMoments");
    }
    std::cout << '\n';
  }
}

void print_best(const Question& question) {
  const auto best =
      zc::best_config(question.manifest, question.ranks, question.config, question.machine, question.work);
  if (!best) {
    std::cout << "With the default storage nothing fits. Try more ranks, --disk-gb, or a smaller storage above.\n";
    return;
  }
  const zc::Plan plan = zc::plan(question.manifest, question.ranks, *best);
  const zc::Forecast forecast = zc::forecast(plan, question.machine, question.work);
  std::cout << "Best with the default storage: stage " << best->stage << ", placement " << to_string(*best->placement);
  if (best->cpu_placement.gpu_share > 0) std::cout << ", gpu_share " << best->cpu_placement.gpu_share;
  if (best->auto_placement.budget) std::cout << ", budget " << gigabytes(*best->auto_placement.budget) << " GB";
  if (best->disk_placement.resident_bytes > 0)
    std::cout << ", resident_bytes " << gigabytes(best->disk_placement.resident_bytes) << " GB";
  std::cout << (best->options.defer_update ? ", defer_update" : "") << ".\nIt holds "
            << gigabytes(plan.bytes(zc::Memory::device)) << " GB on the GPU, "
            << gigabytes(plan.bytes(zc::Memory::host)) << " on the host and " << gigabytes(plan.bytes(zc::Memory::disk))
            << " on the disk. A step takes about " << figure(forecast.seconds) << " s, bound by "
            << to_string(forecast.bottleneck) << ", and the GPU idles for " << std::lround(100 * forecast.idle_share)
            << "% of it.\n";
}

double number(const cxxopts::ParseResult& flags, const std::string& flag, double low, double high) {
  std::istringstream in(flags[flag].as<std::string>());
  double value = 0;
  if (in >> value && in.eof() && value >= low && value <= high) return value;
  std::ostringstream message;
  message << "--" << flag << " must be a number from " << low << " to " << high << ", not '" << in.str() << "'";
  throw std::invalid_argument(message.str());
}

int whole_number(const cxxopts::ParseResult& flags, const std::string& flag, double high) {
  const double value = number(flags, flag, 1, high);
  if (value != std::floor(value)) throw std::invalid_argument("--" + flag + " must be a whole number");
  return static_cast<int>(value);
}

zc::MachineSpec machine_of(const cxxopts::ParseResult& flags) {
  const auto giga = [&](const char* flag, double low = 1e-3) { return 1e9 * number(flags, flag, low, 1e6); };
  return {giga("gpu-gb"),   giga("host-gb"), giga("disk-gb", 0), 1000 * giga("tflops"), giga("gpu-gbs"),
          giga("host-gbs"), giga("bus-gbs"), giga("disk-gbs"),   giga("network-gbs")};
}

zc::Manifest model_of(const cxxopts::ParseResult& flags) {
  const auto name = flags["model"].as<std::string>();
  if (name == "mixtral-8x7b") {
    const int ranks = whole_number(flags, "ranks", 1e6);
    const int ways = flags.count("expert-ranks") > 0 ? whole_number(flags, "expert-ranks", 8) : std::gcd(ranks, 8);
    if (std::gcd(ranks, 8) % ways != 0) throw std::invalid_argument("--expert-ranks must divide both 8 and --ranks");
    return mixtral_8x7b(ranks, ways);
  }
  if (name == "llama3-8b") return llama3_8b();
  if (name == "llama3-70b") return llama3_70b();
  return manifest_of(zc::list_weights(name));
}

void run(int argc, char** argv) {
  cxxopts::Options options("plan");
  for (const auto& [flag, fallback] : {std::pair("params", ""),
                                       {"model", ""},
                                       {"ranks", "8"},
                                       {"gpu-gb", "80"},
                                       {"precision", "bf16"},
                                       {"sums", "16"},
                                       {"host-gb", "1e6"},
                                       {"disk-gb", "0"},
                                       {"tflops", "400"},
                                       {"gpu-gbs", "2500"},
                                       {"host-gbs", "200"},
                                       {"bus-gbs", "50"},
                                       {"disk-gbs", "6"},
                                       {"network-gbs", "50"},
                                       {"tokens", "32768"},
                                       {"passes", "1"},
                                       {"expert-ranks", ""}}) {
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
  require((flags.count("params") > 0) != (flags.count("model") > 0), "give either --params or --model");
  require(precision == "bf16" || precision == "f16", "--precision must be bf16 or f16, not '" + precision + "'");
  require(sums == "16" || sums == "32", "--sums must be 16 or 32, not '" + sums + "'");

  const Question question{
      flags.count("params") > 0 ? transformer_of(number(flags, "params", 1, 1e15)) : model_of(flags),
      whole_number(flags, "ranks", 1e6),
      {.precision = zc::Config::parse<zc::Config::Precision>(precision),
       .sums = sums == "16" ? zc::Config::Sums::as_weights : zc::Config::Sums::f32,
       .device = zc::Config::Device::cuda},
      machine_of(flags),
      {whole_number(flags, "tokens", 1e9), whole_number(flags, "passes", 1e6)}};
  std::cout << question.manifest.element_count() << " parameters in " << question.manifest.unit_count() << " units, on "
            << question.ranks << " GPUs of " << question.machine.gpu_bytes / 1e9 << " GB; " << precision << " with "
            << sums << "-bit sums, and AdamW. Figures are GB per rank.\n\n";
  print_table(question);
  std::cout << "state: weights, gradient sums and optimizer state. GPU, host, disk: the same by memory, with buffers,\n"
               "without activations. sent: in a step of one pass. step: an estimate, in seconds.\n\n";
  print_best(question);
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
