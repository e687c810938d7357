// Saves on two ranks at stage 3, resumes on three at stage 1, and exchanges weights. Scalar code says what to expect.
#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <iostream>
#include <numeric>
#include <zerocore/checkpoint.hpp>
#include <zerocore/zerocore.hpp>

namespace fs = std::filesystem;
namespace zc = zerocore;

void check(bool holds, const char* claim) {
  if (!holds) throw std::logic_error(std::string("expected that ") + claim);
}

struct TemporaryFolder {
  std::string path = fs::temp_directory_path() / "zerocore-XXXXXX";
  TemporaryFolder() { check(mkdtemp(path.data()) != nullptr, "a temporary folder can be made"); }
  TemporaryFolder(const TemporaryFolder&) = delete;
  ~TemporaryFolder() { fs::remove_all(path); }
};

struct OneLayer {
  std::string extra_name;
  zc::UnitId layer{};
  zc::ParamId weight{};
};

template <>
struct zc::ModelTraits<OneLayer> {
  static void describe(OneLayer& net, zc::Manifest& manifest) {
    net.layer = manifest.add_unit("layer");
    net.weight = manifest.add(net.layer, {"weight", {20, 20}});
    manifest.add(net.layer, {net.extra_name, {4}});
  }
  static void initialize(OneLayer&, zc::ParamId, std::int64_t offset, std::span<float> out) {
    std::iota(out.begin(), out.end(), float(offset));
  }
};

using Optimizer =
    zc::ShardedOptimizer<OneLayer,
                         zc::Policies<zc::Sharding<zc::ZeroStage>, zc::Update<zc::Sgd>, zc::Comm<zc::ThreadComm>>>;

void train(zc::OptimizerBase& opt, const OneLayer& net, int step) {
  zc::Pass pass = opt.begin_pass();
  zc::Gradients gradients = pass.open(net.layer);
  std::ranges::fill(gradients.view<zc::bf16>(net.weight), zc::bf16(float(step)));
  gradients.commit();
  pass.finish();
  check(opt.step().applied(), "the step is applied");
}

bool is_at_step(zc::OptimizerBase& opt, const OneLayer& net, int last_step) {
  float velocity = 0, start = 0;
  for (int step = 1; step <= last_step; ++step) {
    velocity = 0.5F * velocity + float(step);
    start -= 0.25F * velocity;
  }
  std::vector<float> expected(400);
  std::iota(expected.begin(), expected.end(), start);
  return std::ranges::equal(opt.read(net.weight), expected, [](float a, float b) { return std::abs(a - b) < 1e-4F; });
}

void start_run(zc::ThreadComm comm, const fs::path& root) {
  OneLayer net{"old_bias"};
  Optimizer opt(net, {.groups = {{.lr = 0.25, .momentum = 0.5}}}, comm, zc::ZeroStage(3));
  train(opt, net, 1);
  zc::save(opt, root / "first");
  train(opt, net, 2);
  const int position = 100 + comm.rank();
  zc::BackgroundSave saving =
      zc::save_in_background(opt, root / "background", {.user_data = std::as_bytes(std::span(&position, 1))});
  train(opt, net, 3);
  saving.wait();
}

void resume_run(zc::ThreadComm comm, const fs::path& root) {
  OneLayer net{"new_bias"};
  Optimizer opt(net, {}, zc::ZeroStage(1), comm);
  const fs::path newest = zc::newest_checkpoint(root).value();
  try {
    zc::load(opt, newest);
    check(false, "another model is refused");
  } catch (const zc::CheckpointError&) {
    check(is_at_step(opt, net, 0), "a refused load changes nothing");
  }

  const zc::LoadResult loaded = zc::load(opt, newest, {.allow_missing = true, .allow_extra = true});
  check(loaded.saved_ranks() == 2 && loaded.unrestored_policies().empty(), "two ranks saved the same policies");
  check(loaded.missing().size() == 1 && loaded.extra().size() == 1, "the biases are listed");
  check(loaded.user_data().size() == (comm.rank() < 2 ? sizeof(int) : 0), "only the old ranks have user data");
  int position = 0;
  std::memcpy(&position, zc::read_user_data(newest, 1).data(), sizeof position);
  check(position == 101, "any rank's user data can be read");
  check(is_at_step(opt, net, 2) && opt.step_count(net.weight) == 2, "the background save holds step 2");
  train(opt, net, 3);
  check(is_at_step(opt, net, 3) && opt.group(0).lr == 0.25, "the momentum and the settings came back");
  zc::save(opt, root / "resumed");

  const auto prefix = [](const std::string& name) { return "net." + name; };
  zc::export_weights(opt, root / "exact.safetensors", {.rename = prefix});
  zc::export_weights(opt, root / "rounded/", {.type = zc::ExportType::bf16, .max_file_bytes = 1000});
  zc::import_weights(opt, root / "rounded");
  check(opt.read(net.weight).back() == 398, "bf16 rounds 397.0625 to 398");
  zc::import_weights(opt, root / "exact.safetensors", {/*allow_missing=*/false, /*allow_extra=*/false, prefix});
  check(is_at_step(opt, net, 3), "an f32 export is exact");
}

int main() try {
  const TemporaryFolder folder;
  const fs::path root = folder.path;
  check(!zc::newest_checkpoint(root), "an empty folder has no checkpoint");
  zc::run_on_threads(2, [&](zc::ThreadComm comm) { start_run(comm, root); });
  check(zc::newest_checkpoint(root) == root / "background", "checkpoints are ordered by time");
  zc::run_on_threads(3, [&](zc::ThreadComm comm) { resume_run(comm, root); });
  zc::keep_last_checkpoints(root, 2);
  check(!fs::exists(root / "first") && fs::exists(root / "background") && fs::exists(root / "resumed"), "two are kept");
  check(fs::exists(root / "rounded/model.safetensors.index.json"), "exports are left alone");
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
