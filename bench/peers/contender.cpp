// zerocore's entry in the race: contender VARIANT FOLDER, on MPI ranks.

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string>
#include <vector>
#include <zerocore/mpi.hpp>
#include <zerocore/zerocore.hpp>

#include "bench/peers/protocol.hpp"

namespace {

namespace zc = zerocore;
using Clock = std::chrono::steady_clock;

struct Task {
  std::vector<std::vector<std::vector<std::int64_t>>> units;  ///< The shapes of each unit's parameters.

  void describe(zc::Manifest& manifest) const {
    for (const auto& shapes : units) {
      const zc::UnitId unit = manifest.add_unit(std::to_string(manifest.unit_count()));
      for (const auto& shape : shapes) manifest.add(unit, {std::to_string(manifest.parameter_count()), shape});
    }
  }
  static void initialize(zc::ParamId, std::int64_t, std::span<float> out) { std::ranges::fill(out, 0.02F); }
};

/// As fast as the peers' torch.full. At -O2, g++ 12 would fill one element at a time.
template <class Weight>
void write_gradient(std::span<Weight> view) {
  static const std::vector<Weight> pattern(4096, Weight(0.001F));
  for (std::size_t at = 0; at < view.size(); at += pattern.size()) {
    std::copy_n(pattern.begin(), std::min(pattern.size(), view.size() - at), &view[at]);
  }
}

/// One rank's clock starts once the gradients are written. That of several ranks runs for the whole step.
template <class Weight>
double step(zc::OptimizerBase& optimizer) {
  const std::size_t units = optimizer.manifest().unit_count();
  optimizer.barrier();
  Clock::time_point start = Clock::now();
  for (std::size_t unit = 0; unit < units; ++unit) optimizer.gather(zc::UnitId(unit)).release();
  zc::Pass pass = optimizer.begin_pass();
  for (std::size_t unit = units; unit-- > 0;) {
    zc::Weights weights = optimizer.gather(zc::UnitId(unit));
    zc::Gradients gradients = pass.open(weights.unit());
    for (const zc::ParamId param : optimizer.manifest().parameters(weights.unit())) {
      write_gradient(gradients.view<Weight>(param));
    }
    weights.release();
    if (optimizer.ranks() == 1) start = Clock::now();
    gradients.commit();
  }
  pass.finish();
  if (!optimizer.step().applied()) throw std::runtime_error("a step was skipped, so its time means nothing");
  return zc::Seconds(Clock::now() - start).count();
}

template <class Weight, class Sum, class... Slots>
void compete(const std::string& variant, const std::filesystem::path& folder) {
  const auto given = nlohmann::json::parse(std::ifstream(folder / "task.json"));
  Task task;
  given.at("units").get_to(task.units);
  using Policies =
      zc::Policies<zc::Precision<Weight, Sum>, zc::Sharding<zc::ZeroStage>, zc::Comm<zc::MpiComm>, Slots...>;
  zc::Options<zc::AdamW::Hyper> options{.max_grad_norm = 1.0};
  if (variant == "AVX2") options.instruction_set = zc::InstructionSet::avx2;
  zc::ShardedOptimizer<Task, Policies> optimizer(task, options, zc::ZeroStage(given.at("stage").get<int>()));
  bench::serve(folder, optimizer.rank(), [&](const std::string&) { return bench::Reply{step<Weight>(optimizer)}; });
}

}  // namespace

int main(int argc, char** argv) {
  using zc::bf16, zc::f16;
  if (argc != 3) return 2;
  MPI_Init(nullptr, nullptr);
  const std::string variant = argv[1];
  const std::filesystem::path folder = argv[2];
  if (variant == "16-bit sums") {
    compete<bf16, bf16>(variant, folder);
  } else if (variant == "f16") {
    compete<f16, f16>(variant, folder);
  } else if (variant == "8-bit moments") {
    compete<bf16, bf16, zc::Storage<zc::SplitMaster, zc::CompactMoments>>(variant, folder);
  } else {
    compete<bf16, float>(variant, folder);
  }
  MPI_Finalize();
}
