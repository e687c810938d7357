// Stochastic rounding, one store at a time.
#include <array>
#include <cmath>
#include <random>

#include <zerocore/zerocore.hpp>

#include "support/doctest.hpp"

namespace rounding {

namespace zc = zerocore;
using V = zc::detail::Lanes<zc::detail::Portable, 32>;
using Block = std::array<float, 32>;

Block lanes_of(const V& value) {
  Block lanes;
  value.store(lanes.data());
  return lanes;
}

template <class S>
Block through_moments(const Block& values, bool squared, const V::Bits& random) {
  std::array<typename S::Element, 32> elements;
  typename S::Scale scale;
  const zc::MomentBlock<V, typename S::Element, typename S::Scale> block{elements.data(), &scale, squared, random};
  S::store(block, V::load(values.data()));
  return lanes_of(S::load(block));
}

template <class S>
Block through_master(const Block& values, bool, const V::Bits& random) {
  std::array<zc::bf16, 32> weights;
  std::array<std::uint8_t, 32> elements;
  const zc::MasterBlock<V, zc::bf16, typename S::Element> block{weights.data(), elements.data(), random};
  S::store(block, V::load(values.data())).store(reinterpret_cast<std::uint16_t*>(weights.data()));
  return lanes_of(S::load(block));
}

/// Values from the block's largest down to `range` powers of two below it, stored under evenly spread random bits.
void check_rounding(Block (*through)(const Block&, bool, const V::Bits&), bool squared, float range) {
  constexpr std::uint32_t draws = 512;
  std::mt19937 random(5);
  for (int trial = 0; trial < 6; ++trial) {
    Block values;
    for (float& value : values) {
      value = std::exp2(static_cast<float>(20 * trial - 50) - std::uniform_real_distribution(0.0F, range)(random));
      if (!squared && random() % 2 == 0) value = -value;
    }
    values[0] = std::ldexp(trial % 2 == 0 ? 1.001F : 1.99F, 20 * trial - 50);  // it may round across a power of two
    std::array<double, 32> sums{};
    Block least, most;
    least.fill(1e30F), most.fill(-1e30F);
    bool stable = true;
    for (std::uint32_t draw = 0; draw < draws; ++draw) {
      // Where the first lane decides the scale, its bits must not move with the others'.
      std::array<std::uint32_t, 32> bits;
      bits.fill((2 * draw + 1) << 22);
      if (trial % 2 == 1) bits[0] = trial == 1 ? 0 : ~0U;
      const Block stored = through(values, squared, V::Bits::load(bits.data()));
      stable = stable && through(stored, squared, zc::detail::one_half) == stored;
      for (std::size_t i = 0; i < 32; ++i) {
        sums[i] += stored[i], least[i] = std::min(least[i], stored[i]), most[i] = std::max(most[i], stored[i]);
      }
    }
    CHECK_MESSAGE(stable, "storing what was loaded changes it");
    for (auto i = static_cast<std::size_t>(trial % 2); i < 32; ++i) {
      // Rounding to nearest would be off by up to half a step.
      const double step = most[i] > least[i] ? most[i] - least[i] : std::abs(values[0]) / 32;
      CHECK(std::abs(sums[i] / draws - values[i]) <= step / 256);
    }
  }
}

TEST_CASE("each storage that rounds gives back the value on average, and keeps what it has rounded") {
  check_rounding(through_moments<zc::CompactMoments>, false, 16);
  check_rounding(through_moments<zc::CompactMoments>, true, 21);
  check_rounding(through_master<zc::Split24Master>, false, 3);
  check_rounding(through_master<zc::NoMaster>, false, 3);
}

TEST_CASE("moments that are huge, infinite or tiny stay finite and keep their sign") {
  constexpr double one_code = 0.07;
  for (const float value : {std::numeric_limits<float>::infinity(), 3e38F, 1e37F, 1e-36F}) {
    for (const std::uint32_t random : {0U, ~0U}) {
      for (const bool squared : {false, true}) {
        const Block stored = through_moments<zc::CompactMoments>({value, squared ? value : -value}, squared, random);
        CHECK(stored[0] == doctest::Approx(std::min(value, 4e37F)).epsilon(value > 4e37F ? 0.8 : one_code).scale(0));
        CHECK(stored[1] == (squared ? stored[0] : -stored[0]));
        CHECK(stored[2] == 0);
      }
    }
  }
}

TEST_CASE("random bits are even, and unrelated between neighbours, draws, steps and parameters") {
  const auto top = [](const char* name, std::int64_t step, int draw, std::int64_t at) {
    const std::uint32_t counter = zc::detail::counter_of(zc::detail::parameter_key(0, name), step, 0);
    return lanes_of(V::from_bits(zc::detail::RandomBits<V::Bits>(counter, at).draw(draw) >> 9 | V(1.0F).bits()) - 1.5F);
  };
  constexpr int steps = 1000;
  std::array<double, 6> means{};
  for (int step = 1; step <= steps; ++step) {
    const Block own = top("a", step, 1, 64);
    const std::array others{top("a", step, 1, 65), top("a", step, 1, 96), top("a", step, 2, 64),
                            top("a", step + 1, 1, 64), top("b", step, 1, 64)};
    for (std::size_t i = 0; i < 32; ++i) {
      means.back() += own[i] * std::sqrt(12.0) / (32 * steps);
      for (std::size_t k = 0; k < others.size(); ++k) means[k] += own[i] * others[k][i] * 12.0 / (32 * steps);
    }
  }
  for (const double mean : means) CHECK(std::abs(mean) < 4 / std::sqrt(32.0 * steps));
}

}  // namespace rounding
