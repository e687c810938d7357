// Each storage's and rule's GPU kernel against the host's, which tests/numeric checks against a reference. It runs on
// the stand-in and on real GPUs.
#include <cstring>
#include <vector>

#include <zerocore/cuda.cuh>
#include <zerocore/testing/check_device.hpp>

#include "../../examples/policies/ada_belief.hpp"
#include "../../examples/policies/bf16_moments.hpp"
#include "cuda/gpus.hpp"
#include "cuda/model_stream.hpp"
#include "support/doctest.hpp"

namespace kernels {

using zc::bf16, zc::f16;

/// A master of 24 bits: the weight, and one byte more.
struct ByteMaster {
  using Element = std::uint8_t;

  template <class V>
  ZEROCORE_KERNEL static V load(zc::MasterBlock<V, bf16, Element> block) {
    return V::from_bits(V::load(block.weights).bits() | V::Bits::load(block.elements) << 8);
  }
  template <class V>
  ZEROCORE_KERNEL static typename V::Bits store(zc::MasterBlock<V, bf16, Element> block, const V& master) {
    (master.bits() >> 8 & 0xffU).store(block.elements);
    return master.bits() >> 16;
  }
};

/// The row ends within a thread's values and within a thread block's second turn.
constexpr std::size_t row_size = 1301, room = std::size_t{4} * 1408;

/// Room for the weights, the masters, two moments with their scales, and the gradients.
struct Arrays {
  std::vector<std::byte> bytes = std::vector<std::byte>(7 * room);

  static zc::detail::StateArrays state_at(std::byte* base) {
    return {base, base + room, base + 2 * room, 2 * room, room, 0b10};
  }
  static std::byte* gradients_at(std::byte* base) { return base + 6 * room; }

  template <class T>
  void draw_gradients(std::uint64_t seed) {
    for (std::size_t i = 0; i < row_size; ++i) {
      const T value(static_cast<float>(harness::scramble(seed, i) % 2001) / 1000 - 1);
      std::memcpy(gradients_at(bytes.data()) + i * sizeof(T), &value, sizeof(T));
    }
  }

  /// The row's elements of one array. What lies after them is padding, which the host and a GPU need not agree on.
  template <class T>
  [[nodiscard]] std::vector<std::byte> row(std::size_t array) const {
    const std::span part = std::span(bytes).subspan(array * room, row_size * zc::detail::size_or_zero<T>);
    return {part.begin(), part.end()};
  }
};

template <class Weight, class Master, class Moments, class Rule, class Sum = float>
void check_update() {
  using Kernel = zc::detail::UpdateKernel<zc::detail::StateView<Weight, Master, Moments>, Rule>;
  gpus::launch(1, [](const zc::ThreadComm&) {
    gpus::ModelStream stream;
    zc::detail::gpu::Launcher launcher(stream.get());
    const std::unique_ptr<std::byte, zc::detail::CudaFree> device(
        static_cast<std::byte*>(zc::detail::cuda_allocate(zc::Memory::device, 7 * room)), {zc::Memory::device});
    Arrays host, gpu;
    for (std::int64_t step = 1; step <= 3; ++step) {
      const bool narrow = step == 2 || !std::same_as<Sum, float>;
      for (Arrays* arrays : {&host, &gpu}) {
        const auto seed = static_cast<std::uint64_t>(step);
        // NOLINTNEXTLINE(bugprone-branch-clone): they are the same only for float weights
        narrow ? arrays->draw_gradients<Weight>(seed) : arrays->draw_gradients<float>(seed);
      }
      const auto task = [&](std::byte* base) -> zc::detail::Task<Kernel> {
        return {{{Arrays::state_at(base)}, Arrays::gradients_at(base), zc::detail::Multiplier::of(0.5), narrow},
                {0, row_size, Rule().prepare({{}, step}),
                 static_cast<std::uint32_t>(harness::scramble(3, static_cast<std::uint64_t>(step)))}};
      };
      const auto on_host = task(host.bytes.data()), on_gpu = task(device.get());
      zc::detail::HostLoops::run_portably(on_host.kernel, on_host.row);
      stream.upload(device.get(), gpu.bytes);
      launcher.run<false>(std::span(&on_gpu, 1));
      stream.download(gpu.bytes, device.get());
    }
    CHECK(gpu.row<Weight>(0) != Arrays().row<Weight>(0));
    CHECK(gpu.row<Weight>(0) == host.row<Weight>(0));
    CHECK(gpu.row<typename Master::Element>(1) == host.row<typename Master::Element>(1));
    CHECK(gpu.row<typename Moments::Element>(2) == host.row<typename Moments::Element>(2));
    CHECK(gpu.row<typename Moments::Element>(4) == host.row<typename Moments::Element>(4));
  });
}

TEST_CASE("each built-in rule gives the host's bits on a GPU") {
  check_update<bf16, zc::SplitMaster, zc::Fp32Moments, zc::AdamW>();
  check_update<bf16, zc::SplitMaster, zc::Fp32Moments, zc::Adam>();
  check_update<bf16, zc::SplitMaster, zc::Fp32Moments, zc::Sgd, bf16>();
  check_update<bf16, zc::SplitMaster, zc::Fp32Moments, zc::Lion>();
}

TEST_CASE("each built-in storage gives the host's bits on a GPU") {
  check_update<f16, zc::Fp32Master, zc::Fp32Moments, zc::AdamW>();
  check_update<bf16, zc::CastOnGather, zc::Fp32Moments, zc::AdamW>();
  check_update<float, zc::detail::WeightsAreMaster, zc::Fp32Moments, zc::AdamW>();
  check_update<bf16, zc::Split24Master, zc::CompactMoments, zc::AdamW>();
  check_update<bf16, zc::NoMaster, zc::CompactMoments, zc::AdamW>();
  check_update<f16, zc::Fp32Master, zc::CompactMoments, zc::Adam>();
  check_update<float, zc::detail::WeightsAreMaster, zc::CompactMoments, zc::Lion>();
}

TEST_CASE("a user's rule, moments and one-byte master give the host's bits on a GPU") {
  check_update<bf16, zc::SplitMaster, zc::Fp32Moments, AdaBelief>();
  check_update<bf16, zc::SplitMaster, Bf16Moments, zc::AdamW>();
  check_update<bf16, ByteMaster, zc::Fp32Moments, zc::AdamW>();
}

TEST_CASE("CudaDevice passes the check that users' devices take") {
  gpus::launch(1, [](const zc::ThreadComm&) {
    zc::CudaDevice device;
    CHECK_NOTHROW(zc::testing::check_device(device));
  });
}

}  // namespace kernels
