// Written against zerocore 1.1. It names that release's options in their order, and trains with its new calls.
#include <algorithm>
#include <cmath>
#include <zerocore/disk.hpp>
#include <zerocore/forecast.hpp>
#include <zerocore/zerocore.hpp>

#if ZEROCORE_VERSION < 10100
#error "this needs zerocore 1.1"
#endif

namespace zc = zerocore;

struct Experts {
  zc::ParamId own[2], cut;
  int rank = 0;

  void describe(zc::Manifest& manifest) {
    for (const int owner : {0, 1}) {
      const std::string name = "expert" + std::to_string(owner);
      const zc::UnitId unit = manifest.add_unit(name, {.ranks = std::vector<int>{owner}, .max_stage = 3});
      own[owner] =
          manifest.add(unit, {.name = name, .shape = {4, 4}, .matrices = {{.rows = 2, .columns = 4, .count = 2}}});
    }
    cut = manifest.add(
        manifest.add_unit("cut"),
        {.name = "cut", .shape = {4, 4}, .part = {.axis = 1, .parts = 2, .index = rank, .segments = 1, .grouping = 0}});
  }
  static void initialize(zc::ParamId, std::int64_t, std::span<float> out) { std::ranges::fill(out, 1.0F); }
};

struct Accelerator : zc::HostDevice {
  zc::DeviceQueue open();
  void copy(zc::StreamRole, void*, const void*, std::int64_t);
  void zero(zc::StreamRole, void*, std::int64_t);
  void launch(zc::StreamRole, const auto&) {}
  zc::EventId record(zc::StreamRole);
  void wait(zc::StreamRole, zc::StreamRole, zc::EventId);
  bool is_complete(zc::StreamRole, zc::EventId);
  std::int64_t free_bytes();
};
static_assert(zc::AcceleratorDevice<Accelerator>);

using Small = zc::Policies<zc::Storage<zc::Split24Master, zc::CompactMoments>, zc::Placement<zc::DiskPlacement>,
                           zc::Update<zc::PerGroup<zc::Lamb, zc::AdamW>>>;
using Smallest = zc::Policies<zc::Storage<zc::NoMaster, zc::CompactMoments>, zc::Device<zc::PlannedGpu>>;
static_assert(std::same_as<Small::Master, zc::Split24Master> && std::same_as<Smallest::Master, zc::NoMaster>);

int main() {
  const zc::DiskPlacement disk({.folder = "state", .memory_bytes = 1 << 20, .resident_bytes = 0, .gpu_share = 0});
  const zc::AutoPlacement automatic({.budget = 1 << 30, .headroom = 0.1, .patience = 8, .model_bytes = 0});
  [[maybe_unused]] const zc::CpuPlacement cpu{.gpu_share = 0.25};
  [[maybe_unused]] const zc::MachineSpec machine{.gpu_bytes = 24e9, .host_bytes = 64e9, .disk_bytes = 0};
  [[maybe_unused]] const zc::Workload work{.tokens = 1024, .passes = 1, .activation_bytes = 0};

  zc::run_on_threads(2, [](zc::ThreadComm comm) {
    const auto require = [](bool holds) {
      if (!holds) throw std::runtime_error("a result has changed");
    };
    Experts model{.own = {}, .cut = {}, .rank = comm.rank()};
    zc::ShardedOptimizer<Experts, zc::Policies<zc::Comm<zc::ThreadComm>>> opt(
        model,
        {.groups = {{.lr = 0.5, .weight_decay = 0}},
         .seed = 1,
         .stochastic_sums = false,
         .average_decay = 0.5,
         .fp32_matrices = false,
         .defer_update = true},
        comm);
    const zc::ParamId own = model.own[comm.rank()];
    require(opt.holds(opt.manifest().unit(own)) && opt.manifest().whole_size(model.cut) == 16);
    zc::Pass pass = opt.begin_pass();
    zc::Gradients gradients = pass.open(opt.manifest().unit(own));
    std::ranges::fill(gradients.view<zc::bf16>(own), zc::bf16(4.0F));
    gradients.commit();
    pass.finish();
    zc::PreparedStep step = opt.prepare_step();
    require(opt.read_gradient(model.own[0]).front() == 2);  // the owner's 4, over two ranks
    require(step.apply().applied());
    opt.sleep({.keep_weights = false});
    opt.wake();
    require(std::abs(opt.read_moment(model.own[1], "exp_avg").front() - 0.2F) < 1e-6F);
    opt.use_average(true);
    require(std::abs(opt.read(model.own[1]).front() - 0.75F) < 1e-5F);  // half-way from 1 to 1 - lr
  });
}
