// DiskPlacement on real files.
#include <unistd.h>

#include <atomic>
#include <filesystem>
#include <fstream>
#include <string>

#include <zerocore/checkpoint.hpp>
#include <zerocore/disk.hpp>

#include "checkpoint/files.hpp"
#include "engine/fixtures.hpp"
#include "support/doctest.hpp"
#include "support/runtime_rig.hpp"

namespace harness {
namespace {

namespace fs = std::filesystem;
using OnDisk = zc::ShardedOptimizer<DescribedModel, zc::Policies<zc::Placement<zc::DiskPlacement>>>;

void step_with_ones(zc::OptimizerBase& optimizer) {
  zc::Pass pass = optimizer.begin_pass();
  for (std::size_t unit = 0; unit < optimizer.manifest().unit_count(); ++unit) {
    zc::Gradients open = pass.open(zc::UnitId(unit));
    std::ranges::fill(open.view<zc::bf16>(zc::ParamId(unit)), zc::bf16(1));
    open.commit();
  }
  pass.finish();
  REQUIRE(optimizer.step().applied());
}

/// The process's handle on the file that it has in a folder.
fs::path open_file_in(const fs::path& folder) {
  std::error_code closed;
  for (const fs::directory_entry& entry : fs::directory_iterator("/proc/self/fd")) {
    if (fs::read_symlink(entry, closed).parent_path() == fs::canonical(folder)) return entry;
  }
  return {};
}

struct OnFiles {
  checkpoint_test::Scratch scratch;
  fs::path folder = scratch / "a folder, é";
  Description description = sized_model({150'000, 100'001, 5}, true);
  DescribedModel model{description};
  zc::DiskPlacement placement{{.folder = folder, .memory_bytes = 1 << 20}};
};

TEST_CASE_FIXTURE(OnFiles, "two jobs share a folder, in which nothing is ever to be seen, and train as in memory") {
  zc::ShardedOptimizer plain(model);
  {
    OnDisk first(model, {}, placement);
    zc::AnyOptimizer second(model, {.stage = 3,
                                    .placement = zc::Config::Placement::disk,
                                    .disk_placement = {.folder = folder, .resident_bytes = 2'000'000}});
    CHECK(fs::is_empty(folder));
    for (int step = 0; step < 2; ++step) {
      for (zc::OptimizerBase* each : std::initializer_list<zc::OptimizerBase*>{&plain, &first, &second})
        step_with_ones(*each);
    }
    for (const zc::ParamId param : {zc::ParamId(0), zc::ParamId(1)}) {
      CHECK((first.read(param) == plain.read(param)));
      CHECK((second.read(param) == plain.read(param)));
    }
    // Each parameter is padded to 128 elements. Besides the pages, the host holds the weights and one open unit.
    CHECK(first.memory().bytes(zc::Memory::disk) == 14 * (150'016 + 100'096 + 128));
    CHECK(first.memory().bytes(zc::Memory::host) < (1 << 20) + 2 * 251'000 + 2 * 151'000);
    CHECK(second.memory().bytes(zc::Memory::disk) == 16 * 150'016);
    CHECK(zc::plan<OnDisk::Policies>(first.manifest(), 1, {}, placement).bytes(zc::Memory::disk) ==
          first.memory().bytes(zc::Memory::disk));
    CHECK(!open_file_in(folder).empty());
  }
  CHECK(open_file_in(folder).empty());
}

TEST_CASE("at stage 3 the disk reads the next unit's weights before it is gathered") {
  constexpr int units = 4, pages_each = 12;
  std::atomic<int> accesses = 0;
  Setup setup{1, {.stage = 3}};
  setup.options.prefetch_depth = 0;
  setup.offload = {.page_memory = 1 << 20, .before_disk_access = [&](int) { ++accesses; }};
  // Pages of 4,096 elements are the largest that fit. The last unit stays in host memory.
  run(compositions().front(), sized_model(std::vector<std::int64_t>(units, pages_each * std::int64_t{4096}), true),
      setup, [&](Rig& rig) {
        for (int step = 0; step < 2; ++step) {
          for (std::size_t unit = 0; unit < units; ++unit) static_cast<void>(rig.gather(unit));
          rig.discard_gradients();
        }
        const int before = accesses;
        static_cast<void>(rig.gather(0));
        CHECK(zc::detail::poll_until(zc::Seconds(30), [&] { return accesses - before > pages_each + 5; }));
      });
}

TEST_CASE_FIXTURE(OnFiles, "state on the disk is saved and loaded") {
  OnDisk saved(model, {}, placement), loaded(model, {}, placement);
  step_with_ones(saved);
  zc::save(saved, scratch / "checkpoint");
  zc::load(loaded, scratch / "checkpoint");
  step_with_ones(saved);
  step_with_ones(loaded);
  CHECK((loaded.read(zc::ParamId(1)) == saved.read(zc::ParamId(1))));
}

TEST_CASE_FIXTURE(OnFiles, "a file that has lost its contents gives an error, and is never saved as a checkpoint") {
  for (const bool regrown : {false, true}) {
    OnDisk optimizer(model, {}, placement);
    step_with_ones(optimizer);
    for (const zc::ParamId param : {zc::ParamId(1), zc::ParamId(0)}) static_cast<void>(optimizer.read(param));
    const fs::path file = open_file_in(folder);
    const std::uintmax_t size = fs::file_size(file);
    fs::resize_file(file, 0);
    if (regrown) fs::resize_file(file, size);
    check_throws<zc::DiskError>([&] { zc::save(optimizer, scratch / "checkpoint"); }, {"the optimizer's file"});
    CHECK(!zc::newest_checkpoint(scratch / "checkpoint"));
    check_throws<zc::Error>([&] { step_with_ones(optimizer); }, {"must be destroyed"});
  }
}

TEST_CASE_FIXTURE(OnFiles, "a bit that flips in the file between two steps is never trained on") {
  zc::ShardedOptimizer plain(model);
  for (int step = 0; step < 2; ++step) step_with_ones(plain);
  int noticed = 0;
  for (std::streamoff at = 1003; at < 3'500'000; at += 440'000) {
    OnDisk optimizer(model, {}, placement);
    step_with_ones(optimizer);
    for (const zc::ParamId param : {zc::ParamId(0), zc::ParamId(1)}) static_cast<void>(optimizer.read(param));
    std::fstream file(open_file_in(folder), std::ios::in | std::ios::out | std::ios::binary);
    const int byte = file.seekg(at).get();
    REQUIRE(file.seekp(at).put(static_cast<char>(byte ^ 64)).flush());
    try {
      step_with_ones(optimizer);  // which never reads the last step's sums
      for (const zc::ParamId param : {zc::ParamId(0), zc::ParamId(1)})
        CHECK((optimizer.read(param) == plain.read(param)));
    } catch (const zc::DiskError&) {
      ++noticed;
    }
  }
  CHECK(noticed >= 4);
}

TEST_CASE_FIXTURE(OnFiles, "a disk that is too small, and settings that make no sense, are refused at construction") {
  Description huge = sized_model({std::int64_t{1} << 41});
  DescribedModel too_large{huge};
  const zc::Config config{.stage = 3, .placement = zc::Config::Placement::disk, .disk_placement = {.folder = folder}};
  check_throws<zc::DiskError>([&] { zc::AnyOptimizer(too_large, config); }, {"needs", "a folder, é", "free"});
  CHECK(fs::is_empty(folder));
  check_throws<zc::DiskError>([&] { OnDisk(model, {}, zc::DiskPlacement({.folder = "/dev/null/below"})); },
                              {"cannot create", "/dev/null/below"});
  check_throws([&] { OnDisk(model, {}, zc::DiskPlacement({})); }, {"folder is empty"});
  check_throws([] { zc::DiskPlacement({.memory_bytes = 1000}); }, {"memory_bytes", "1 MiB"});
  check_throws([] { zc::DiskPlacement({.gpu_share = 2}); }, {"gpu_share"});
}

}  // namespace
}  // namespace harness
