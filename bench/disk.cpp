// DiskPlacement against plain I/O of the same bytes. The files go under TMPDIR.
#include <sys/resource.h>

#include <filesystem>
#include <future>
#include <vector>

#include <zerocore/disk.hpp>

#include "bench/trainee.hpp"

namespace bench {
namespace {

constexpr Shape model_on_disk{.elements = 1 << 24, .units = 16};

/// Reads and writes a file as fast as it can: in order, past the page cache, with several requests in flight.
class PlainFile {
 public:
  explicit PlainFile(std::int64_t bytes) : bytes_(bytes), file_(std::filesystem::temp_directory_path(), bytes) {
    transfer(0, bytes);
  }

  /// Each thread reads its blocks and writes them back, until it has done its share of both.
  void transfer(std::int64_t read_bytes, std::int64_t written_bytes) {
    std::vector<std::future<void>> running;
    running.reserve(threads);
    for (std::int64_t thread = 0; thread < threads; ++thread) {
      running.push_back(std::async(std::launch::async, [=, this] {
        const std::span own = std::span(*buffer_).subspan(zc::detail::to_size(thread * block), block);
        for (std::int64_t at = thread * block; at < std::max(read_bytes, written_bytes); at += threads * block) {
          if (at < read_bytes) file_.read(at % bytes_, own);
          if (at < written_bytes) file_.write(at % bytes_, own);
        }
      }));
    }
    for (std::future<void>& each : running) each.get();
  }

 private:
  static constexpr std::int64_t threads = 8, block = 4 << 20;

  struct alignas(4096) Blocks : std::array<std::byte, threads * block> {
    Blocks() {
      std::ranges::generate(*this,
                            [random = std::minstd_rand()]() mutable { return static_cast<std::byte>(random()); });
    }
  };

  std::int64_t bytes_;
  zc::detail::UnnamedFile file_;
  std::unique_ptr<Blocks> buffer_ = std::make_unique<Blocks>();
};

/// A step of one pass that gathers each unit twice. The argument is the stage.
void disk(benchmark::State& state) {
  struct Staged {
    int stage;
    [[nodiscard]] zc::ShardPlan plan(const zc::ShardContext&) const { return {stage}; }
  };
  const Staged sharding{static_cast<int>(state.range(0))};
  Shape model = model_on_disk;
  zc::ShardedOptimizer<Shape, zc::Policies<zc::Placement<zc::DiskPlacement>, zc::Sharding<Staged>>> optimizer(
      model, {.max_grad_norm = 1.0}, sharding,
      zc::DiskPlacement({.folder = std::filesystem::temp_directory_path(), .memory_bytes = 512 << 20}));
  std::vector<zc::bf16> gradient(1 << 16);
  std::ranges::generate(gradient, [random = std::minstd_rand()]() mutable {
    return zc::bf16(std::normal_distribution<float>(0, 1e-3F)(random));
  });
  const auto step = [&] {
    for (std::size_t unit = 0; unit < optimizer.manifest().unit_count(); ++unit)
      static_cast<void>(optimizer.gather(zc::UnitId(unit)));
    zc::Pass pass = optimizer.begin_pass();
    for (std::size_t unit = optimizer.manifest().unit_count(); unit-- > 0;) {
      const zc::Weights weights = optimizer.gather(zc::UnitId(unit));
      zc::Gradients open = pass.open(weights.unit());
      const std::span view = open.view<zc::bf16>(zc::ParamId(unit));
      for (auto at = view.begin(); at != view.end();) at = std::ranges::copy(gradient, at).out;
      open.commit();
    }
    pass.finish();
    require_applied(optimizer.step());
  };

  // The 16-bit gradient, the rest of the master and two moments go both ways. At stage 3 so do the weights, which are
  // also read for two gathers.
  const std::int64_t read = model.size() * (sharding.stage == 3 ? 18 : 12);
  const std::int64_t written = model.size() * (sharding.stage == 3 ? 14 : 12);
  PlainFile plain(written);
  compare(
      state, "share_of_plain", [&] { return seconds_of(step); },
      [&] { return seconds_of([&] { plain.transfer(read, written); }); });
  state.SetBytesProcessed(state.iterations() * (read + written));
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  state.counters["peak_resident_bytes"] = static_cast<double>(usage.ru_maxrss) * 1024;
}
// Stage 3 goes first, since it needs less and the peak is the whole process's.
BENCHMARK(disk)->ArgName("stage")->Arg(3)->Arg(2)->UseManualTime()->Iterations(5)->Unit(benchmark::kSecond);

}  // namespace
}  // namespace bench
