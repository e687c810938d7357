#include <unistd.h>

#include <fstream>
#include <utility>

#include <zerocore/runtime.hpp>
#include <zerocore/testing.hpp>

#include "policies/flat_model.hpp"
#include "support/rounding.hpp"

namespace {

using Master = zc::Config::Master;
using Moments = zc::Config::Moments;

double resident_bytes() {
  double pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return pages * static_cast<double>(sysconf(_SC_PAGESIZE));
}

/// Bytes for each parameter after a step at stage 3: by the optimizer's count, and by the system's.
template <class Weight>
void check_bytes_per_parameter(Master master, Moments moments, double expected) {
  constexpr std::int64_t size = 1 << 24;
  Flat model{{size}};
  const double before = resident_bytes();
  const auto precision = std::same_as<Weight, zc::bf16> ? zc::Config::Precision::bf16 : zc::Config::Precision::f16;
  zc::AnyOptimizer opt(
      model,
      {.precision = precision, .sums = zc::Config::Sums::as_weights, .master = master, .moments = moments, .stage = 3});
  auto pass = opt.begin_pass();
  auto gradients = pass.open(zc::UnitId(0));
  std::ranges::fill(gradients.template view<Weight>(zc::ParamId(0)), Weight(1.0F));
  gradients.commit();
  pass.finish();
  CHECK(opt.step().applied());
  CHECK(static_cast<double>(opt.memory().state_bytes()) / size == expected);
  CHECK((resident_bytes() - before) / size == doctest::Approx(expected).epsilon(0.02));
}

}  // namespace

TEST_CASE("storages take the bytes that they promise, in resident memory too") {
  check_bytes_per_parameter<zc::bf16>(Master::split, Moments::f32, 14);
  check_bytes_per_parameter<zc::f16>(Master::cast_on_gather, Moments::f32, 14);
  check_bytes_per_parameter<zc::bf16>(Master::split, Moments::compact, 8.0625);
  check_bytes_per_parameter<zc::bf16>(Master::split24, Moments::compact, 7.0625);
  check_bytes_per_parameter<zc::bf16>(Master::none, Moments::compact, 6.0625);
}

TEST_CASE("SplitMaster is exact for every upper half, and rounds ties away from zero") {
  zc::detail::StorageProbe<zc::bf16, zc::SplitMaster, zc::Fp32Moments> probe({}, false);
  for (const std::uint32_t rest : {0x0000U, 0x0001U, 0x7fffU, 0x8000U, 0x8001U, 0xffffU}) {
    bool exact = true;
    for (std::uint32_t first = 0; first < 0x10000; first += probe.size) {
      std::vector<float> masters;
      for (std::uint32_t upper = first; upper < first + probe.size; ++upper) {
        masters.push_back((upper & 0x7f80) == 0x7f80 ? 0 : std::bit_cast<float>(upper << 16 | rest));
      }
      probe.store(masters);
      exact = exact && probe.load() == masters;
    }
    CHECK(exact);
  }
  probe.store({1 + 0x1p-8F, -1 - 0x1p-8F, 1 + 0x1p-8F - 0x1p-23F});
  CHECK(probe.weight(0) == 1 + 0x1p-7F);
  CHECK(probe.weight(1) == -1 - 0x1p-7F);
  CHECK(probe.weight(2) == 1);
}

TEST_CASE("CompactMoments keeps the nearest code outside an update, under the scale of its own block") {
  for (const bool squared : {false, true}) {
    zc::detail::StorageProbe<float, zc::detail::WeightsAreMaster, zc::CompactMoments> probe({0}, squared);
    std::vector<float> values = zc::detail::probe_values(probe.size, -10, 0);
    for (std::size_t i = 0; i < values.size(); ++i) {
      values[i] = std::ldexp(squared ? std::abs(values[i]) : values[i], static_cast<int>(i / 32));
    }
    probe.store(values);
    const std::vector<float> loaded = probe.load();
    for (std::size_t i = 0; i < values.size(); ++i) {
      double largest = 0;
      for (const float other : std::span(values).subspan(i / 32 * 32, 32))
        largest = std::max<double>(largest, std::abs(other));
      const int exponent = std::ilogb(harness::round_by_chance(largest, squared ? 6 : 5, 0.5));
      REQUIRE(loaded[i] ==
              std::copysign(harness::compact_magnitude(std::abs(values[i]), squared, exponent, 0.5), values[i]));
    }
  }
}
