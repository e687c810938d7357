#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstring>
#include <iomanip>
#include <limits>
#include <vector>

#include <zerocore/kernels/state_kernels.hpp>
#include <zerocore/numeric/host_loops.hpp>
#include <zerocore/storage/fp32.hpp>
#include <zerocore/testing/non_conforming.hpp>

namespace zerocore {
namespace detail {

/// A shard of one field, with room for any element type, that is written and read as the engine would.
template <class Weight, class Master, class Moments>
class StorageProbe {
 public:
  static constexpr std::int64_t size = 1024;

  StorageProbe(StateField field, bool squared) : field_(field), squared_(squared) {}

  void store(const std::vector<float>& values) { run(values.data(), nullptr, std::ssize(values)); }

  std::vector<float> load() {
    std::vector<float> values(size);
    run(nullptr, values.data(), size);
    return values;
  }

  [[nodiscard]] float weight(std::size_t index) const { return static_cast<float>(weights_[index]); }

  /// The two promises that masters and moments share.
  void check_stability(const std::vector<float>& values) {
    store(values);
    const std::vector<float> once = load();
    store(once);
    promise(load() == once, "storing what was loaded changes it, so a checkpoint would not resume exactly");
    store(std::vector<float>(element_alignment, 1.5F));
    promise(std::equal(once.begin() + element_alignment, once.end(), load().begin() + element_alignment),
            "a store changes a later block");
  }

 private:
  using View = StateView<Weight, Master, Moments>;
  static constexpr std::int64_t room = 16 * size;

  void run(const float* in, float* out, std::int64_t count) {
    auto* const state = reinterpret_cast<std::byte*>(state_.data());
    const StateArrays arrays{
        keeps_weights<Master> || in != nullptr ? reinterpret_cast<std::byte*>(weights_.data()) : nullptr,
        state,
        state,
        2 * room,
        room,
        squared_ ? 1U : 0U};
    HostLoops::run_portably(CodecKernel<View>{{arrays}, field_, in, out}, {0, count});
  }

  StateField field_;
  bool squared_;
  std::vector<Weight> weights_ = std::vector<Weight>(size);
  std::vector<std::max_align_t> state_ = std::vector<std::max_align_t>(2 * room / sizeof(std::max_align_t));
};

}  // namespace detail

namespace testing {

/// A master must come back within `tolerance` of itself, as a share. Its weight must be a nearest one to it or to what
/// comes back, and not finite if it is not. Storing what was loaded must change nothing.
template <MasterStorage S, Number Weight = bf16>
void check_master_storage(double tolerance = 0) {
  using detail::promise;
  detail::StorageProbe<Weight, S, Fp32Moments> probe({}, false);
  std::vector<float> masters = detail::probe_values(probe.size, -12, 12);
  for (std::size_t i = 0; i < 256; ++i) {  // ties, and their neighbours
    const auto tie = static_cast<std::uint32_t>(0x3f800000 + (i / 4 << 12) * 7 + (i % 2 << 31));
    masters[i] = detail::bit_cast<float>(i % 4 < 2 ? tie : tie - 1);
  }
  masters[0] = 0;
  probe.store(masters);
  const std::vector<float> loaded = probe.load();
  for (std::size_t i = 0; i < masters.size(); ++i) {
    const float master = masters[i];
    promise(std::abs(static_cast<double>(loaded[i] - master)) <= tolerance * std::abs(static_cast<double>(master)),
            std::setprecision(9), "the master ", master, " comes back as ", loaded[i]);
    const auto is_nearest_to = [&](float value) {
      return std::abs(probe.weight(i) - value) <= std::abs(static_cast<float>(Weight(value)) - value);
    };
    promise(is_nearest_to(master) || (loaded[i] != probe.weight(i) && is_nearest_to(loaded[i])), std::setprecision(9),
            "the master ", master, " gives the weight ", probe.weight(i), ", which is not the nearest");
  }
  probe.check_stability(masters);

  for (const std::uint32_t bits : {0x7f800000U, 0xff800000U, 0x7fc00000U, 0x7fffffffU, 0xffffffffU}) {
    probe.store({detail::bit_cast<float>(bits)});
    promise(!detail::is_finite(static_cast<double>(probe.weight(0))), "a master that is not finite gives the weight ",
            probe.weight(0), ", which would hide that training has diverged");
  }
}

/// A moment must come back within `tolerance` of itself, as a share of the largest near it, and never with the other
/// sign. Zero must stay zero, and a positive square positive. Storing what was loaded must change nothing.
template <MomentStorage S>
void check_moment_storage(double tolerance = 0) {
  using detail::promise;
  for (const bool squared : {false, true}) {
    for (const float top : {-60.0F, 0.0F, 60.0F}) {
      detail::StorageProbe<float, detail::WeightsAreMaster, S> probe({0}, squared);
      std::vector<float> moments = detail::probe_values(probe.size, top - (squared ? 45.0F : 20.0F), top);
      for (std::size_t i = 0; i < moments.size(); ++i) {
        moments[i] = i < detail::element_alignment || i % 50 == 0 ? 0 : squared ? std::abs(moments[i]) : moments[i];
      }
      probe.store(moments);
      const std::vector<float> loaded = probe.load();
      for (std::size_t i = 0; i < moments.size(); ++i) {
        const auto change = [&] { return detail::text("the moment ", moments[i], " comes back as ", loaded[i]); };
        const bool close =
            std::abs(static_cast<double>(loaded[i] - moments[i])) <= tolerance * std::exp2(static_cast<double>(top));
        const bool sign_kept = moments[i] == 0 ? loaded[i] == 0 : loaded[i] == 0 || (loaded[i] > 0) == (moments[i] > 0);
        if (!close || !sign_kept) promise(false, change());
        if (squared && moments[i] > 0 && loaded[i] == 0)
          promise(false, change(), ", but a rule may divide by its root");
      }
      probe.check_stability(moments);
    }
  }
}

}  // namespace testing
}  // namespace zerocore
