#include "cuda/gpus.hpp"

#include <iostream>
#include <optional>

#include <zerocore/cuda.cuh>
#include <zerocore/nccl.hpp>

#include "cuda/model_stream.hpp"
#include "support/rig_of.hpp"

#if !defined(__CUDACC__)
#include "cuda/stand_in/machine.hpp"
#endif

namespace gpus {
namespace {

using harness::Composition;

struct SkippedRuns {
  int count = 0;

  ~SkippedRuns() {
    if (count > 0) std::cout << "SKIPPED: " << count << " runs with more ranks than this machine has GPUs\n";
  }
};

class AutoPlacementUnderTest : public zc::AutoPlacement {
 public:
  AutoPlacementUnderTest(const Choice& choice, const harness::Setup& setup, int rank)
      : AutoPlacement(choice.placement == Placement::restless ? Options{.headroom = 0, .patience = 1}
                                                              : choice.automatic),
        restless_(choice.placement == Placement::restless),
        seed_(static_cast<std::uint64_t>(rank)),
        before_rebalance_(choice.before_rebalance),
        split_{setup.offload.gpu_share} {}

  [[nodiscard]] bool updated_on_device(const zc::ChunkInfo& chunk) const { return split_.updated_on_device(chunk); }

  std::vector<zc::ChunkMove> rebalance(zc::PlacementContext context) {
    if (before_rebalance_) before_rebalance_(static_cast<int>(seed_));
    if (restless_) {
      context.spare_bytes = 0;
      for (const zc::ChunkInfo& chunk : context.chunks) {
        if (harness::scramble(seed_, draws_++) % 2 == 0) context.spare_bytes += chunk.bytes;
        if (chunk.home == zc::Memory::device) context.spare_bytes -= chunk.bytes;
      }
    }
    return AutoPlacement::rebalance(context);
  }

 private:
  bool restless_;
  std::uint64_t seed_;
  std::function<void(int)> before_rebalance_;
  zc::CpuPlacement split_;
  std::uint64_t draws_ = 0;
};

template <class P>
class GpuRig final : ModelStream, public harness::RigOf<P> {
 public:
  template <class... Instances>
  GpuRig(const Composition& composition, const harness::Description& model, const harness::Setup& setup,
         Instances&&... instances)
      : harness::RigOf<P>(composition, model, setup, zc::CudaDevice({.stream = ModelStream::get()}),
                          std::forward<Instances>(instances)...) {}

 private:
  void copy_out(std::span<std::byte> host, const void* device) override { download(host, device); }
  void copy_in(void* device, std::span<const std::byte> host) override { upload(device, host); }
  void lend(std::span<const std::byte> host, const std::function<void(const void*)>& use) override { use(place(host)); }
};

template <class Where, class... Slots>
Composition compose(const std::string& name, const Choice& choice) {
  using P = harness::PoliciesWith<zc::Device<zc::CudaDevice>, zc::Comm<zc::NcclComm>, zc::Placement<Where>, Slots...>;
  const auto placement = [=]([[maybe_unused]] const harness::Setup& setup, [[maybe_unused]] int rank = 0) {
    if constexpr (std::same_as<Where, harness::ChosenHomes>) {
      return Where{setup.offload, rank};
    } else if constexpr (std::default_initializable<Where>) {
      return Where();
    } else {
      return Where(choice, setup, rank);
    }
  };
  Composition result = harness::composition_of<P>(
      name + (choice.reduce_scatter ? ", reduce-scatter" : ""),
      [=](const Composition& self, const harness::Description& model, const harness::Setup& setup,
          zc::ThreadComm comm) -> std::unique_ptr<harness::Rig> {
        const zc::NcclComm::Options options{.reduce_scatter = choice.reduce_scatter};
        const zc::NcclComm ranks = choice.connect ? choice.connect(options) : zc::NcclComm(comm, options);
        return std::make_unique<GpuRig<P>>(self, model, setup, placement(setup, ranks.rank()), ranks);
      },
      placement);
  result.launch = launch;
  return result;
}

template <class... Slots>
Composition place(const std::string& name, const Choice& choice) {
  if (choice.placement == Placement::cuda)
    return compose<zc::CudaPlacement, Slots...>(name + ", CudaPlacement", choice);
  if (choice.placement == Placement::cpu)
    return compose<harness::ChosenHomes, Slots...>(name + ", CpuPlacement", choice);
  return compose<AutoPlacementUnderTest, Slots...>(name + ", AutoPlacement", choice);
}

}  // namespace

void launch(int ranks, const std::function<void(zc::ThreadComm)>& body) {
#if !defined(__CUDACC__)
  static std::uint64_t seed = 0;
  std::optional<stand_in::Machine> machine;
  if (!stand_in::Machine::exists()) machine.emplace(stand_in::Config{.devices = std::max(ranks, 1), .seed = seed++});
#endif
  static SkippedRuns skipped;
  int count = 0;
  zc::detail::check_cuda(cudaGetDeviceCount(&count), "counting the GPUs");
  if (count < ranks) return void(++skipped.count);
  zc::run_on_threads(ranks, [&](zc::ThreadComm comm) {
    zc::detail::check_cuda(cudaSetDevice(comm.rank()), "choosing a GPU");
    body(std::move(comm));
  });
}

Composition composition(const Choice& choice) {
  if (choice.arithmetic == Arithmetic::bf16_adamw) return place<>("bf16, float sums, SplitMaster, AdamW", choice);
#if ZEROCORE_EVERY_COMPOSITION
  if (choice.arithmetic == Arithmetic::compact_adamw) {
    return place<zc::Storage<zc::SplitMaster, zc::CompactMoments>>("bf16, float sums, CompactMoments, AdamW", choice);
  }
#endif
  return place<zc::Precision<zc::f16, zc::f16>, zc::Storage<zc::CastOnGather>, zc::Update<zc::Sgd>>(
      "f16, f16 sums, CastOnGather, Sgd", choice);
}

std::unique_ptr<zc::OptimizerBase> make_optimizer(harness::DescribedModel& model, const harness::Setup& setup,
                                                  cudaStream_t stream, const zc::NcclComm& comm) {
  const auto make = [&]<class Scaler>(Scaler scaler) -> std::unique_ptr<zc::OptimizerBase> {
    using P = zc::Policies<zc::Device<zc::CudaDevice>, zc::Comm<zc::NcclComm>, zc::Sharding<harness::ChosenPlans>,
                           zc::Scaler<Scaler>>;
    return std::make_unique<zc::ShardedOptimizer<harness::DescribedModel, P>>(
        model, harness::options_of<zc::AdamW::Hyper>(setup), zc::CudaDevice({.stream = stream}), comm,
        harness::ChosenPlans(setup), scaler);
  };
  if (setup.scaling.min == setup.scaling.initial) return make(zc::StaticScale(static_cast<float>(setup.scaling.min)));
  return make(zc::DynamicScale(harness::scale_options(setup.scaling)));
}

}  // namespace gpus

const std::vector<harness::Composition>& harness::compositions() {
  using gpus::Placement;
  constexpr auto f16_sgd = gpus::Arithmetic::f16_sgd;
  static const std::vector<Composition> all {
    gpus::composition({Placement::cuda}),
#if ZEROCORE_EVERY_COMPOSITION
        gpus::composition({Placement::cpu}), gpus::composition({Placement::restless}),
#endif
        gpus::composition({Placement::restless, f16_sgd})
  };
  return all;
}
