#include <memory>
#include <stdexcept>

#include <zerocore/nvtx.hpp>
#include <zerocore/testing.hpp>
#include <zerocore/trace.hpp>

#include "../../examples/policies/threaded_device.hpp"
#include "policies/flat_model.hpp"

#define CHECK_REJECTED(call, words) CHECK_THROWS_WITH_AS(call, doctest::Contains(words), zc::testing::NonConforming)

using namespace zerocore::testing;

TEST_CASE("every built-in policy conforms") {
  CHECK_NOTHROW(check_master_storage<zc::Fp32Master>());
  CHECK_NOTHROW(check_master_storage<zc::SplitMaster>());
  CHECK_NOTHROW(check_master_storage<zc::CastOnGather, zc::f16>());
  CHECK_NOTHROW(check_master_storage<zc::Split24Master>(0x1p-16));
  CHECK_NOTHROW(check_master_storage<zc::NoMaster>(0x1p-8));
  CHECK_NOTHROW(check_moment_storage<zc::Fp32Moments>());
  CHECK_NOTHROW(check_moment_storage<zc::CompactMoments>(0.016));
  CHECK_NOTHROW(check_placement(zc::CpuPlacement{}));
  CHECK_NOTHROW(check_placement(zc::CudaPlacement{}));
  CHECK_NOTHROW(check_placement(zc::AutoPlacement{}));
  for (const int stage : {0, 1, 2, 3}) CHECK_NOTHROW(check_shard_strategy(zc::ZeroStage(stage)));
  CHECK_NOTHROW(check_shard_strategy(zc::TensorShard{}));
  CHECK_NOTHROW(check_shard_strategy(zc::HybridShard(8), {8, 64}));
  CHECK_NOTHROW(check_loss_scaler(zc::NoScale{}));
  CHECK_NOTHROW(check_loss_scaler(zc::StaticScale(8)));
  CHECK_NOTHROW(check_loss_scaler(zc::DynamicScale({.interval = 5, .hysteresis = 2})));
  CHECK_NOTHROW(check_norm_reducer(zc::L2Norm{}));
  CHECK_NOTHROW(check_norm_reducer(zc::MaxNorm{}));
  CHECK_NOTHROW(check_norm_reducer(zc::ModelParallelNorm(zc::SingleRank{})));
  CHECK_NOTHROW(check_update_rule(zc::AdamW{}));
  CHECK_NOTHROW(check_update_rule(zc::Adam{}));
  CHECK_NOTHROW(check_update_rule(zc::Sgd{}, {.momentum = 0.9, .nesterov = true}));
  CHECK_NOTHROW(check_update_rule(zc::Lion{}));
  CHECK_NOTHROW(check_communicator(zc::SingleRank{}));
  CHECK_NOTHROW(zc::run_on_threads(3, [](zc::ThreadComm comm) { check_communicator(comm); }));
  zc::HostDevice host;
  CHECK_NOTHROW(check_device(host));
  zc::ChromeTrace trace;
  zc::NvtxRanges ranges;
  CHECK_NOTHROW(check_observer(trace));
  CHECK_NOTHROW(check_observer(ranges));
}

namespace broken {

struct NeverWaits : ThreadedDevice {
  void wait(zc::StreamRole, zc::StreamRole, zc::EventId) {}
  void copy(zc::StreamRole role, void* to, const void* from, std::int64_t bytes) {
    if (role == zc::StreamRole::upload)
      enqueue(role, [] { std::this_thread::sleep_for(std::chrono::milliseconds(2)); });
    ThreadedDevice::copy(role, to, from, bytes);
  }
};

struct RunsOneTask : ThreadedDevice {
  void launch(zc::StreamRole role, auto kernels) {
    enqueue(role, [kernels = std::move(kernels)] { kernels.run(0); });
  }
};

struct WrongForNorms {
  static zc::ShardPlan plan(const zc::ShardContext& chunk) {
    return {.stage = chunk.manifest->name(chunk.parameters.front()).ends_with("norm") ? 7 : 3};
  }
};

struct ReusesEvents : ThreadedDevice {
  static zc::EventId record(zc::StreamRole) { return 0; }
};

/// SplitMaster, but for the care that it takes over NaN.
struct SplitThatLosesNan : zc::SplitMaster {
  template <class V>
  static V store(zc::MasterBlock<V, zc::bf16, Element> block, const V& master) {
    (master.bits() & 0xffffU).store(block.elements);
    return V::from_bits((master.bits() + 0x8000U) & 0xffff0000U);
  }
};

/// Rounds to even, so the rest no longer says which way a tie went.
struct SplitToEven : zc::SplitMaster {
  template <class V>
  static V store(zc::MasterBlock<V, zc::bf16, Element> block, const V& master) {
    (master.bits() & 0xffffU).store(block.elements);
    return master;
  }
};

struct LinearInt8 {
  using Element = std::uint8_t;
  using Scale = float;
  static constexpr int granule = 32;

  template <class V>
  static V load(zc::MomentBlock<V, Element, Scale> block) {
    return (V::load(block.elements) - 127.0F) / 127.0F * *block.scale;
  }
  template <class V>
  static void store(zc::MomentBlock<V, Element, Scale> block, const V& values) {
    *block.scale = largest_magnitude(values);
    (values / std::max(*block.scale, 1e-37F) * 127.0F + 127.0F).store(block.elements);
  }
};

struct EvictsByPosition : zc::CudaPlacement {
  static std::optional<std::size_t> evict(const zc::PlacementContext& context) { return context.chunks.size() - 1; }
};

struct IgnoresTheRoom : zc::CpuPlacement {
  static std::vector<zc::ChunkMove> rebalance(const zc::PlacementContext& context) {
    std::vector<zc::ChunkMove> moves;
    for (const zc::ChunkInfo& chunk : context.chunks) {
      if (chunk.bytes <= context.spare_bytes) moves.push_back({chunk.index, zc::Memory::device});
    }
    return moves;
  }
};

struct HalfTheRanks {
  static zc::ShardPlan plan(const zc::ShardContext& chunk) { return {3, (chunk.ranks + 1) / 2}; }
};

struct ForgetsItsCount {
  float value = 1024;
  int clean = 0;

  [[nodiscard]] float scale() const { return value; }
  void update(const zc::ScaleFeedback& step) {
    clean = step.overflowed() ? 0 : clean + 1;
    value = std::clamp(step.overflowed() ? value / 2 : clean % 5 == 0 ? value * 2 : value, 1.0F, 1e9F);
  }
  void fields(zc::Fields& fields) { fields.add("scale", value); }
};

struct HasNoFloor {
  float value = 1024;

  [[nodiscard]] float scale() const { return value; }
  void update(const zc::ScaleFeedback& step) { value /= step.overflowed() ? 2.0F : 1.0F; }
};

struct SumOfRoots : zc::L2Norm {
  static double measure(const zc::GradientPiece& piece) { return std::sqrt(piece.sum_of_squares); }
  static double finish(double total) { return total; }
};

struct LeavesOutEps : zc::Sgd {
  struct Hyper : Sgd::Hyper {
    double eps = 1e-8;
  };
  static Coefficients prepare(const zc::UpdateContext<Hyper>& context) {
    return Sgd::prepare({context.hyper, context.step});
  }
};

struct NormalisesItsBlock : zc::Sgd {
  template <class V>
  static void apply(const Coefficients& c, zc::UpdateBlock<V, 1>& block) {
    block.weight = block.weight - block.gradient * c.lr / largest_magnitude(block.gradient);
  }
};

struct SendsInReverse : zc::ThreadComm {
  auto start(zc::Exchange exchange) {
    if (exchange.sends.front().bytes == exchange.sends.back().bytes) std::ranges::reverse(exchange.sends);
    return ThreadComm::start(exchange);
  }
};

struct AlignsTo128 {
  static void* allocate(zc::Memory memory, std::int64_t bytes) {
    return static_cast<std::byte*>(zc::HostDevice::allocate(memory, bytes + 128)) + 128;
  }
  static void deallocate(zc::Memory memory, void* pointer, std::int64_t bytes) {
    zc::HostDevice::deallocate(memory, static_cast<std::byte*>(pointer) - 128, bytes + 128);
  }
};

struct ExpectsNesting {
  std::vector<std::uint64_t> stack;

  void begin(const zc::Event& event) { stack.push_back(event.id); }
  void end(const zc::Event& event) {
    if (stack.back() != event.id) throw std::logic_error("unbalanced");
    stack.pop_back();
  }
};

}  // namespace broken

TEST_CASE("each check rejects a subtly broken policy") {
  CHECK_REJECTED(check_master_storage<broken::SplitThatLosesNan>(), "would hide");
  CHECK_REJECTED(check_master_storage<broken::SplitToEven>(), "comes back as");
  CHECK_REJECTED(check_moment_storage<broken::LinearInt8>(0.008), "may divide by its root");
  CHECK_REJECTED(check_placement(broken::EvictsByPosition{}), "not offered");
  CHECK_REJECTED(check_placement(broken::IgnoresTheRoom{}), "asked for");
  CHECK_REJECTED(check_shard_strategy(broken::HalfTheRanks{}), "does not divide");
  CHECK_REJECTED(check_loss_scaler(broken::ForgetsItsCount{}), "leaves out some state");
  CHECK_REJECTED(check_loss_scaler(broken::HasNoFloor{}), "the scale is 0");
  CHECK_REJECTED(check_norm_reducer(broken::SumOfRoots{}), "depend on the sharding");
  CHECK_REJECTED(check_update_rule(broken::LeavesOutEps{}), "leaves out a member");
  CHECK_REJECTED(check_update_rule(zc::Adam{}, {.eps = 0}), "the rule reaches");
  CHECK_REJECTED(check_update_rule(broken::NormalisesItsBlock{}), "depends on its neighbours");
  CHECK_REJECTED(zc::run_on_threads(2, [](zc::ThreadComm comm) { check_communicator(broken::SendsInReverse{comm}); }),
                 "out of order");
  broken::AlignsTo128 device;
  CHECK_REJECTED(check_device(device), "not 256-byte aligned");
  CHECK_REJECTED(check_device(broken::NeverWaits{ThreadedDevice(64 << 20)}), "wrong or late");
  CHECK_REJECTED(check_device(broken::RunsOneTask{ThreadedDevice(64 << 20)}), "wrong or late");
  CHECK_REJECTED(check_device(broken::ReusesEvents{ThreadedDevice(64 << 20)}), "must rise from 1");
  zc::Manifest named;
  named.add(named.add_unit("last"), {.name = "last.norm", .shape = {8}});
  CHECK_REJECTED(check_shard_strategy(broken::WrongForNorms{}, {2}, named), "stage 7");
  broken::ExpectsNesting observer;
  CHECK_REJECTED(check_observer(observer), "unbalanced");
}
