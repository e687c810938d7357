#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <set>
#include <span>
#include <string_view>
#include <variant>
#include <vector>

#include <zerocore/kernels/state_kernels.hpp>
#include <zerocore/numeric/host_loops.hpp>
#include <zerocore/storage/fp32.hpp>
#include <zerocore/testing/non_conforming.hpp>

namespace zerocore {
namespace detail {

/// Weights, then each moment, after some steps down the bowl `weight^2 / 2`.
template <class Rule>
std::vector<float> descend(const Rule& rule, const typename Rule::Hyper& hyper, std::vector<float> state) {
  using Kernel = UpdateKernel<StateView<float, WeightsAreMaster, Fp32Moments>, Rule>;
  const std::int64_t size = std::ssize(state);
  state.resize(state.size() * (1 + Rule::moments.size()));
  auto* const weights = reinterpret_cast<std::byte*>(state.data());
  for (std::int64_t step = 1; step <= 8; ++step) {
    const std::vector<float> gradients(state.begin(), state.begin() + size);
    const StateArrays arrays{weights, nullptr, weights + 4 * size, 4 * size};
    HostLoops::run_portably(Kernel{{arrays}, gradients.data(), Multiplier::of(1)},
                            {0, size, rule.prepare({hyper, step})});
  }
  return state;
}

template <class Hyper>
void check_hyper(Hyper hyper) {
  std::set<std::string_view> names;
  std::set<const void*> targets;
  std::size_t bytes = 0;
  for (const Field& field : fields_of(hyper)) {
    std::visit([&](const auto* target) { bytes += targets.insert(target).second ? sizeof(*target) : 0; }, field.target);
    promise(names.insert(field.name).second, "Hyper::fields names ", in_quotes(field.name), " twice");
    promise(field.value() >= field.limits.min && field.value() < field.limits.below, field.name,
            " is outside its own limits");
  }
  // Each member that is narrower than the widest may be followed by padding.
  promise(std::max(bytes, names.size() * alignof(Hyper)) >= sizeof(Hyper) && targets.size() == names.size(),
          "Hyper::fields leaves out a member, which would be neither compared between ranks nor saved");
}

template <class Rule>
void check_declarations(const typename Rule::Hyper& hyper) {
  check_hyper(hyper);
  std::set<std::string_view> names;
  for (const Moment& moment : Rule::moments) {
    promise(!moment.name.empty() && names.insert(moment.name).second, "each moment needs a name of its own");
  }
}

/// `state` is the weights, then each moment, that steps from `start` have led to.
inline void check_state(std::span<const Moment> moments, const std::vector<float>& start,
                        const std::vector<float>& state) {
  const std::size_t size = start.size();
  for (std::size_t i = 0; i < state.size(); ++i) {
    promise(is_finite(static_cast<double>(state[i])), "from the weight and gradient ", start[i % size],
            ", the rule reaches ", state[i]);
    if (i >= size && moments[i / size - 1].squared) {
      promise(state[i] >= 0, "the squared moment ", in_quotes(moments[i / size - 1].name), " is negative");
    }
  }
}

}  // namespace detail

namespace testing {

/// `fields` must name all of Hyper, and moments need distinct names. With this `hyper`, the rule must move weights
/// against their gradients, treat each element by itself, keep squares non-negative, and leave zeros finite.
template <UpdateRule U>
void check_update_rule(const U& rule, const typename U::Hyper& hyper = {}) {
  static_assert(!LayerwiseRule<U>, "A LayerwiseRule has a check of its own: check_layerwise_rule.");
  using detail::promise;
  detail::check_declarations<U>(hyper);

  constexpr std::size_t size = 128;
  std::vector<float> start = detail::probe_values(size, -1, 2);
  start[0] = 0;
  const std::vector<float> state = detail::descend(rule, hyper, start);
  detail::check_state(U::moments, start, state);
  for (std::size_t i = 1; i < size; ++i)
    promise(std::abs(state[i]) < std::abs(start[i]), "the weight ", start[i], " did not descend");

  std::rotate(start.begin(), start.begin() + 5, start.end());
  const std::vector<float> shifted = detail::descend(rule, hyper, start);
  for (std::size_t i = 0; i < size; ++i) {
    promise(shifted[i] == state[(i + 5) % size],
            "an element's update depends on its neighbours or on earlier calls, so it would depend on the sharding");
  }
}

}  // namespace testing
}  // namespace zerocore
