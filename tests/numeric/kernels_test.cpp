#include <sys/mman.h>

#include <cfenv>
#include <cstring>
#include <random>
#include <utility>

#include <zerocore/kernels/gradient_kernels.hpp>
#include <zerocore/kernels/state_kernels.hpp>
#include <zerocore/storage/compact_moments.hpp>
#include <zerocore/storage/fp32.hpp>
#include <zerocore/storage/split_master.hpp>
#include <zerocore/update/adam.hpp>

#include "numeric/formats.hpp"

namespace {

using zc::detail::GradientStats;
using zc::detail::HostLoops;
using zc::detail::Row;

/// Values as the engine lays them out: padded to a block with NaN, here with guard bytes on both sides.
template <class T>
class Guarded {
 public:
  Guarded(std::size_t size, unsigned seed, float scale = 1) : size_(size), all_(2 * guard + (size + 15) / 16 * 16) {
    std::memset(static_cast<void*>(all_.data()), 0xff, all_.size() * sizeof(T));
    std::minstd_rand random(seed);
    for (T& value : values()) value = T(std::uniform_real_distribution<float>(0.01F, 1)(random) * scale);
  }

  std::span<T> values() { return std::span(all_).subspan(guard, size_); }
  T* data() { return all_.data() + guard; }
  std::byte* bytes() { return reinterpret_cast<std::byte*>(data()); }
  float operator[](std::size_t i) const { return static_cast<float>(all_[guard + i]); }

  [[nodiscard]] bool intact() const {
    const auto untouched = [](std::span<const T> part) {
      return std::ranges::all_of(std::as_bytes(part), [](std::byte byte) { return byte == std::byte{0xff}; });
    };
    return untouched(std::span(all_).first(guard)) && untouched(std::span(all_).last(guard));
  }

 private:
  static constexpr std::size_t guard = 32;
  std::size_t size_;
  std::vector<T> all_;
};

/// Stops the compiler from fusing a product into a sum.
float rounded(float product) {
  const volatile float stored = product;
  return stored;
}

template <class T>
void check_stats(const GradientStats& stats, std::span<T> values) {
  double squares = 0;
  double magnitudes = 0;
  float largest = 0;
  for (const T narrow : values) {
    const float value = std::abs(static_cast<float>(narrow));
    squares += static_cast<double>(value) * value;
    magnitudes += value;
    largest = std::max(largest, value);
  }
  CHECK(stats.squares / squares == doctest::Approx(1).epsilon(1e-6));
  CHECK(stats.magnitudes / magnitudes == doctest::Approx(1).epsilon(1e-6));
  CHECK(std::bit_cast<float>(stats.largest_bits) == largest);
}

template <class T>
GradientStats measure(HostLoops& loops, std::vector<T> values) {
  GradientStats stats;
  const Row row{0, std::ssize(values)};
  values.resize(values.size() + 16, T(std::numeric_limits<float>::quiet_NaN()));  // sums are padded
  loops.measure(zc::detail::AddKernel<T>{values.data(), nullptr, false, false}, {&row, 1}, &stats);
  return stats;
}

template <class T>
using MasterFor = std::conditional_t<std::same_as<T, float>, zc::detail::WeightsAreMaster, zc::Fp32Master>;
template <class T>
using AdamKernel = zc::detail::UpdateKernel<zc::detail::StateView<T, MasterFor<T>, zc::Fp32Moments>, zc::AdamW>;

}  // namespace

TEST_CASE_TEMPLATE("add copies, then adds, at every length", T, zc::f16, zc::bf16, float) {
  on_each_instruction_set([](HostLoops& loops) {
    for (std::size_t size = 1; size <= 257; ++size) {
      CAPTURE(size);
      Guarded<T> drawn(size + 1, 1, -3);
      const std::vector<T> odd(drawn.values().begin(), drawn.values().end());  // unpadded, and used unaligned
      Guarded<T> target(size, 2);
      const Row row{0, static_cast<std::int64_t>(size)};
      for (const float times : {1.0F, 2.0F}) {
        GradientStats stats;
        loops.measure(zc::detail::AddKernel<T>{odd.data() + 1, target.data(), times > 1, size % 2 == 0}, {&row, 1},
                      &stats);
        std::size_t same = 0;
        while (same < size && target[same] == times * drawn[same + 1]) ++same;
        CHECK(same == size);
        check_stats(stats, target.values());
      }
      CHECK(target.intact());
    }
  });
}

TEST_CASE_TEMPLATE("a sum is the fp32 mean in rank order, at every length", T, zc::f16, zc::bf16, float) {
  on_each_instruction_set([](HostLoops& loops) {
    for (std::size_t size = 1; size <= 257; ++size) {
      CAPTURE(size);
      Guarded<T> own(size, 1, 100);
      Guarded<T> received(512 + size, 2, -7);
      Guarded<T> sum(size, 3);
      const Guarded<T> before = sum;
      const zc::detail::Terms terms{own.data(), 1, received.data(), 512, 3, 3};
      const Row row{0, static_cast<std::int64_t>(size)};
      GradientStats stats;
      loops.measure(zc::detail::SumKernel<T, T>(terms, sum.data(), true), {&row, 1}, &stats);
      const auto expected = [&](std::size_t i) {
        return T(before[i] + (received[i] + own[i] + received[512 + i]) / 3);
      };
      std::size_t same = 0;
      while (same < size && sum[same] == static_cast<float>(expected(same))) ++same;
      CHECK(same == size);
      check_stats(stats, sum.values());
      CHECK(sum.intact());
    }
  });
}

TEST_CASE_TEMPLATE("a sum that is written past the caches has the same values, at every length", T, zc::bf16, float) {
  on_each_instruction_set([](HostLoops& loops) {
    for (std::size_t size = 1; size <= 70; ++size) {
      Guarded<zc::bf16> own(size, 1, 100);
      Guarded<zc::bf16> received(size, 2, -7);
      Guarded<T> sum(size, 3);
      const Row row{0, static_cast<std::int64_t>(size)};
      GradientStats stats;
      loops.measure(
          zc::detail::SumKernel<zc::bf16, T>({own.data(), 0, received.data(), 0, 2, 2}, sum.data(), false, true),
          {&row, 1}, &stats);
      std::size_t same = 0;
      while (same < size && sum[same] == static_cast<float>(T((own[same] + received[same]) / 2))) ++same;
      CHECK(same == size);
      check_stats(stats, sum.values());
      CHECK(sum.intact());
    }
  });
}

TEST_CASE("a long copy or clearing is exact, whatever its alignment and its number of threads") {
  std::vector<std::byte> source((3 << 20) + 200);
  for (std::size_t i = 0; i < source.size(); ++i) source[i] = static_cast<std::byte>(i % 251 + 1);
  for (const int threads : {1, 3}) {
    for (const std::size_t offset : {16U, 17U}) {
      for (const std::byte* from : {static_cast<const std::byte*>(nullptr), std::as_const(source).data() + 3}) {
        constexpr std::size_t bytes = (3 << 20) + 77;
        std::vector<std::byte> target(source.size(), std::byte{0xff}), expected = target;
        for (std::size_t i = 0; i < bytes; ++i) expected[offset + i] = from == nullptr ? std::byte{} : from[i];
        HostLoops(zc::InstructionSet::portable, threads).fill(target.data() + offset, from, bytes);
        CHECK((target == expected));
      }
    }
  }
}

TEST_CASE_TEMPLATE("AdamW has the bits of PyTorch's scalar arithmetic, at every length", T, zc::f16, zc::bf16, float) {
  const zc::AdamW::Hyper h{.lr = 0.03, .beta2 = 0.99, .weight_decay = 0.2};
  const auto f = [](double value) { return static_cast<float>(value); };
  on_each_instruction_set([&](HostLoops& loops) {
    for (std::size_t size = 1; size <= 257; ++size) {
      CAPTURE(size);
      Guarded<T> weights(size, 1);
      Guarded<T> gradients(size, 2, -5);
      Guarded<float> masters(size, 1);
      Guarded<float> moments(512 + size, 3);
      const Guarded<float> old_masters = masters;
      const Guarded<float> old_moments = moments;
      const zc::detail::StateArrays state{weights.bytes(), masters.bytes(), moments.bytes(), 512 * sizeof(float)};
      const typename AdamKernel<T>::Row row{0, static_cast<std::int64_t>(size), zc::AdamW::prepare({h, 3})};
      loops.run(AdamKernel<T>{{state}, gradients.data(), zc::detail::Multiplier::of(0.3), true}, {&row, 1});

      const auto agrees = [&](std::size_t i) {
        const float g = rounded(gradients[i] * f(0.3));
        const float m = old_moments[i] + rounded(f(1 - h.beta1) * (g - old_moments[i]));
        const float v = rounded(old_moments[512 + i] * f(h.beta2)) + rounded(f(1 - h.beta2) * g * g);
        const float denominator = std::sqrt(v) / f(std::sqrt(1 - std::pow(h.beta2, 3))) + f(h.eps);
        const float w = rounded(old_masters[i] * f(1 - h.lr * h.weight_decay)) -
                        f(h.lr / (1 - std::pow(h.beta1, 3))) * m / denominator;
        return weights[i] == static_cast<float>(T(w)) && (std::same_as<T, float> || masters[i] == w) &&
               moments[i] == m && moments[512 + i] == v;
      };
      std::size_t same = 0;
      while (same < size && agrees(same)) ++same;
      CHECK(same == size);
      CHECK((weights.intact() && masters.intact() && moments.intact()));
    }
  });
}

TEST_CASE("CompactMoments has the same bits on every instruction set") {
  using Kernel =
      zc::detail::UpdateKernel<zc::detail::StateView<zc::bf16, zc::SplitMaster, zc::CompactMoments>, zc::AdamW>;
  constexpr std::int64_t size = 1024;
  std::vector<std::vector<float>> results;
  on_each_instruction_set([&](HostLoops& loops) {
    std::vector<float> memory(2 * size);
    auto* const bytes = reinterpret_cast<std::byte*>(memory.data());
    const zc::detail::StateArrays state{bytes, bytes + 2 * size, bytes + 4 * size, 2 * size, size, 0b10};
    for (unsigned step = 1; step <= 5; ++step) {
      Guarded<float> gradients(size, step, step % 2 == 0 ? 1 : -2);
      const typename Kernel::Row row{0, size, zc::AdamW::prepare({{}, step}), step * 1234567};
      loops.run(Kernel{{state}, gradients.data(), zc::detail::Multiplier::of(1)}, {&row, 1});
    }
    results.push_back(memory);
    CHECK(std::memcmp(results.front().data(), memory.data(), memory.size() * sizeof(float)) == 0);
    CHECK(static_cast<float>(*reinterpret_cast<const zc::bf16*>(bytes)) > 0.001F);
  });
}

TEST_CASE("squares neither overflow nor underflow") {
  on_each_instruction_set([](HostLoops& loops) {
    for (const float size : {3e38F, 1e25F, 1e15F, 1e-12F, 1e-25F, 2e-38F}) {
      std::vector<float> values(5000, size);
      values[77] = -size * 0.75F;
      check_stats(measure(loops, values), std::span(values));
    }
  });
}

TEST_CASE_TEMPLATE("one infinity or NaN is found at any position", T, zc::f16, zc::bf16, float) {
  on_each_instruction_set([](HostLoops& loops) {
    for (std::size_t at = 0; at < 37; ++at) {
      std::vector<T> values(37, T(60000.0F));
      CHECK(measure(loops, values).finite());
      values[at] = T(-std::numeric_limits<float>::infinity());
      CHECK((!measure(loops, values).finite() && !measure(loops, values).has_nan()));
      values[at] = T(std::numeric_limits<float>::quiet_NaN());
      CHECK((!measure(loops, values).finite() && measure(loops, values).has_nan()));
    }
  });
}

TEST_CASE("statistics have the same bits on every instruction set and number of threads") {
  Guarded<float> drawn(300'007, 5);
  const std::vector<float> values(drawn.values().begin(), drawn.values().end());
  HostLoops portable(zc::InstructionSet::portable, 1);
  const GradientStats first = measure(portable, values);
  check_stats(first, drawn.values());
  for (const int threads : {1, 2, 5}) {
    on_each_instruction_set([&](HostLoops& loops) { CHECK(measure(loops, values).squares == first.squares); }, threads);
  }
}

TEST_CASE("kernels flush denormals and round to nearest, and leave the caller's modes alone") {
  on_each_instruction_set([](HostLoops& loops) {
    std::vector<float> own(16, 0x1p-30F);
    std::vector<float> sum(16, 1);
    own[1] = sum[1] = 1e-40F;
    const Row row{0, 16};
    std::fesetround(FE_UPWARD);
    loops.measure(zc::detail::SumKernel<float, float>({own.data(), 0, nullptr, 0, 1}, sum.data(), true), {&row, 1},
                  nullptr);
    const volatile float tiny = own[0];
    CHECK(1 + tiny > 1);
    std::fesetround(FE_TONEAREST);
    CHECK(sum[0] == 1);
    CHECK(sum[1] == 0);
    CHECK(rounded(tiny * 0x1p-110F) > 0);
  });
}

TEST_CASE("kernels index past 2^31 elements") {
  constexpr std::int64_t far = (1LL << 32) + 128;
  constexpr std::size_t bytes = (far + 128) * sizeof(zc::bf16);
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  REQUIRE(pages != MAP_FAILED);  // NOLINT(performance-no-int-to-ptr)
  auto* const values = static_cast<zc::bf16*>(pages);
  on_each_instruction_set([&](HostLoops& loops) {
    values[far + 99] = zc::bf16(3.0F);
    const Row row{far, 100, far};
    GradientStats stats;
    loops.measure(zc::detail::SumKernel<zc::bf16, zc::bf16>({values, 0, nullptr, 0, 1}, values, true), {&row, 1},
                  &stats);
    CHECK(static_cast<float>(values[far + 99]) == 6);
    CHECK(stats.squares == 36);
  });
  munmap(pages, bytes);
}
