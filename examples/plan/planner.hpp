// Says what each rank would hold and send, how long its step would take, and the best settings.
#pragma once

#include <cmath>
#include <cstdint>
#include <iomanip>
#include <map>
#include <numeric>
#include <ostream>
#include <sstream>
#include <stdexcept>
#include <string>

#include <zerocore/checkpoint.hpp>
#include <zerocore/runtime.hpp>

#include "models.hpp"

namespace planner {

namespace zc = zerocore;

/// Values by the flag's name, without its dashes. flags.txt explains them.
using Flags = std::map<std::string, std::string>;

/// Of every flag.
inline const Flags& defaults() {
  static const Flags all{{"params", ""},        {"model", ""},          {"ranks", "8"},      {"gpu-gb", "80"},
                         {"precision", "bf16"}, {"sums", "16"},         {"host-gb", "1e6"},  {"disk-gb", "0"},
                         {"tflops", "400"},     {"gpu-gbs", "2500"},    {"host-gbs", "200"}, {"bus-gbs", "50"},
                         {"disk-gbs", "6"},     {"network-gbs", "50"},  {"tokens", "32768"}, {"passes", "1"},
                         {"expert-ranks", ""},  {"gradient-bits", "0"}, {"weight-bits", "0"}};
  return all;
}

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
inline std::string figure(double value) {
  std::ostringstream out;
  out << std::fixed
      << std::setprecision(value >= 100 || value == 0 ? 0
                           : value >= 10              ? 1
                           : value >= 1               ? 2
                                                      : 3)
      << value;
  return out.str();
}

inline std::string gigabytes(std::int64_t bytes) { return figure(static_cast<double>(bytes) / 1e9); }

template <class... Figures>
void print_row(std::ostream& out, const std::string& stage, const char* storage, const char* placement,
               const Figures&... figures) {
  out << std::left << std::setw(7) << stage << std::setw(32) << storage << std::setw(9) << placement << std::right;
  ((out << std::setw(9) << figures), ...) << '\n';
}

inline void print_placements(std::ostream& out, const Question& question, int stage, Master master, Moments moments,
                             const char* storage) {
  zc::Config config = question.config;
  config.stage = stage;
  config.master = master;
  config.moments = moments;
  for (const Placement placement : {Placement::cuda, Placement::cpu, Placement::disk}) {
    if (placement == Placement::disk && question.machine.disk_bytes == 0) continue;
    config.placement = placement;
    const zc::Plan plan = zc::plan(question.manifest, question.ranks, config);
    const zc::Forecast forecast = zc::forecast(plan, question.machine, question.work);
    print_row(out, std::to_string(stage), storage, to_string(placement), gigabytes(plan.state_bytes()),
              gigabytes(plan.bytes(zc::Memory::device)), gigabytes(plan.bytes(zc::Memory::host)),
              gigabytes(plan.sent_bytes()), forecast.fits() ? "yes" : "no", gigabytes(plan.bytes(zc::Memory::disk)),
              figure(forecast.seconds), "  " + std::string(to_string(forecast.bottleneck)));
  }
}

inline void print_table(std::ostream& out, const Question& question) {
  print_row(out, "stage", "storage", "placement", "state", "GPU", "host", "sent", "fits", "disk", "step", "  bound by");
  for (int stage = 0; stage <= 3; ++stage) {
    print_placements(out, question, stage, Master::f32, Moments::f32, "Fp32Master");
    if (stage == 3) print_placements(out, question, stage, Master::cast_on_gather, Moments::f32, "CastOnGather");
    if (question.config.precision == zc::Config::Precision::bf16) {
      print_placements(out, question, stage, Master::split, Moments::f32, "SplitMaster");
      print_placements(out, question, stage, Master::split, Moments::compact, "SplitMaster, CompactMoments");
      print_placements(out, question, stage, Master::split24, Moments::compact, "Split24Master, CompactMoments");
      print_placements(out, question, stage, Master::none, Moments::compact, "NoMaster, CompactMoments");
    } else {
      print_placements(out, question, stage, Master::cast_on_gather, Moments::compact, "CastOnGather, CompactMoments");
    }
    out << '\n';
  }
}

inline void print_best(std::ostream& out, const Question& question) {
  const auto best =
      zc::best_config(question.manifest, question.ranks, question.config, question.machine, question.work);
  if (!best) {
    out << "With the default storage nothing fits. Try more ranks, --disk-gb, or a smaller storage above.\n";
    return;
  }
  const zc::Plan plan = zc::plan(question.manifest, question.ranks, *best);
  const zc::Forecast forecast = zc::forecast(plan, question.machine, question.work);
  out << "Best with the default storage: stage " << best->stage << ", placement " << to_string(*best->placement);
  if (best->cpu_placement.gpu_share > 0) out << ", gpu_share " << best->cpu_placement.gpu_share;
  if (best->auto_placement.budget) out << ", budget " << gigabytes(*best->auto_placement.budget) << " GB";
  if (best->disk_placement.resident_bytes > 0)
    out << ", resident_bytes " << gigabytes(best->disk_placement.resident_bytes) << " GB";
  out << (best->options.defer_update ? ", defer_update" : "") << ".\nIt holds "
      << gigabytes(plan.bytes(zc::Memory::device)) << " GB on the GPU, " << gigabytes(plan.bytes(zc::Memory::host))
      << " on the host and " << gigabytes(plan.bytes(zc::Memory::disk)) << " on the disk. A step takes about "
      << figure(forecast.seconds) << " s, bound by " << to_string(forecast.bottleneck) << ", and the GPU idles for "
      << std::lround(100 * forecast.idle_share) << "% of it.\n";
}

inline std::string value_of(const Flags& flags, const std::string& flag) {
  return (flags.contains(flag) ? flags : defaults()).at(flag);
}

inline double number(const Flags& flags, const std::string& flag, double low, double high) {
  std::istringstream in(value_of(flags, flag));
  double value = 0;
  if (in >> value && in.eof() && value >= low && value <= high) return value;
  std::ostringstream message;
  message << "--" << flag << " must be a number from " << low << " to " << high << ", not '" << in.str() << "'";
  throw std::invalid_argument(message.str());
}

inline int whole_number(const Flags& flags, const std::string& flag, double high) {
  const double value = number(flags, flag, 1, high);
  if (value != std::floor(value)) throw std::invalid_argument("--" + flag + " must be a whole number");
  return static_cast<int>(value);
}

inline int bits(const Flags& flags, const std::string& flag) {
  const std::string value = value_of(flags, flag);
  if (value == "0" || value == "4" || value == "8") return std::stoi(value);
  throw std::invalid_argument("--" + flag + " must be 0, 4 or 8, not '" + value + "'");
}

inline zc::MachineSpec machine_of(const Flags& flags) {
  const auto giga = [&](const char* flag, double low = 1e-3) { return 1e9 * number(flags, flag, low, 1e6); };
  return {giga("gpu-gb"),   giga("host-gb"), giga("disk-gb", 0), 1000 * giga("tflops"), giga("gpu-gbs"),
          giga("host-gbs"), giga("bus-gbs"), giga("disk-gbs"),   giga("network-gbs")};
}

inline zc::Manifest model_of(const Flags& flags) {
  const auto name = value_of(flags, "model");
  if (name == "mixtral-8x7b") {
    const int ranks = whole_number(flags, "ranks", 1e6);
    const int ways = flags.contains("expert-ranks") ? whole_number(flags, "expert-ranks", 8) : std::gcd(ranks, 8);
    if (std::gcd(ranks, 8) % ways != 0) throw std::invalid_argument("--expert-ranks must divide both 8 and --ranks");
    return mixtral_8x7b(ranks, ways);
  }
  if (name == "llama3-8b") return llama3_8b();
  if (name == "llama3-70b") return llama3_70b();
  return manifest_of(zc::list_weights(name));
}

inline void answer(const Flags& flags, std::ostream& out) {
  const auto require = [](bool holds, const std::string& otherwise) {
    if (!holds) throw std::invalid_argument(otherwise);
  };
  const auto precision = value_of(flags, "precision");
  const auto sums = value_of(flags, "sums");
  require(flags.contains("params") != flags.contains("model"), "give either --params or --model");
  require(precision == "bf16" || precision == "f16", "--precision must be bf16 or f16, not '" + precision + "'");
  require(sums == "16" || sums == "32", "--sums must be 16 or 32, not '" + sums + "'");

  const Question question{
      flags.contains("params") ? transformer_of(number(flags, "params", 1, 1e15)) : model_of(flags),
      whole_number(flags, "ranks", 1e6),
      {.precision = zc::Config::parse<zc::Config::Precision>(precision),
       .sums = sums == "16" ? zc::Config::Sums::as_weights : zc::Config::Sums::f32,
       .device = zc::Config::Device::cuda,
       .options = {.gradient_bits = bits(flags, "gradient-bits"), .weight_bits = bits(flags, "weight-bits")}},
      machine_of(flags),
      {whole_number(flags, "tokens", 1e9), whole_number(flags, "passes", 1e6)}};
  out << question.manifest.element_count() << " parameters in " << question.manifest.unit_count() << " units, on "
      << question.ranks << " GPUs of " << question.machine.gpu_bytes / 1e9 << " GB; " << precision << " with " << sums
      << "-bit sums, and AdamW. Figures are GB per rank.\n\n";
  print_table(out, question);
  out << "state: weights, gradient sums and optimizer state. GPU, host, disk: the same by memory, with buffers,\n"
         "without activations. sent: in a step of one pass. step: an estimate, in seconds.\n\n";
  print_best(out, question);
}

}  // namespace planner
