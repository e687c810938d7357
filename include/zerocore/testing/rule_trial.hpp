// What the checks of a LayerwiseRule and of a MatrixRule share.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <utility>
#include <vector>

#include <zerocore/testing/check_update_rule.hpp>

namespace zerocore::detail {

/// One parameter that goes down the bowl `weight^2 / 2`, so its gradient is its weight.
template <class Rule>
class RuleTrial {
 public:
  using Block = UpdateBlock<ProbeLanes, Rule::moments.size()>;
  static constexpr std::size_t size = 384;
  static constexpr std::int64_t steps = 4;

  explicit RuleTrial(std::vector<float> weights) : state_(std::move(weights)) {
    state_.resize(size * (1 + Rule::moments.size()));
  }

  /// What `value_of(block)` gives for each element. The state stays as it is.
  template <class ValueOf>
  [[nodiscard]] std::vector<float> values(const ValueOf& value_of) const {
    std::vector<float> found(size), shifted(size);
    RuleTrial other = *this;
    for (auto first = other.state_.begin(); first != other.state_.end(); first += size)
      std::rotate(first, first + 5, first + size);
    for (std::size_t at = 0; at < size; at += ProbeLanes::size) {
      value_of(block_at(at)).store(&found[at]);
      value_of(other.block_at(at)).store(&shifted[at]);
    }
    for (std::size_t i = 0; i < size; ++i) {
      promise(is_finite(double{found[i]}), "at the weight and gradient ", state_[i], ", the rule gives ", found[i]);
      promise(found[i] == shifted[(i + size - 5) % size],
              "an element's value depends on its neighbours or on earlier calls, so it would depend on the sharding");
    }
    return found;
  }

  /// Calls `change(block, offset)` on each block, and keeps the result.
  template <class Change>
  void update(const Change& change) {
    for (std::size_t at = 0; at < size; at += ProbeLanes::size) {
      Block block = block_at(at);
      change(block, at);
      block.weight.store(&state_[at]);
      for (std::size_t m = 0; m != Rule::moments.size(); ++m) block.moment[m].store(&state_[(1 + m) * size + at]);
    }
  }

  /// `take_step(trial, step count)` must leave zeros finite, descend from other weights, and repeat itself exactly.
  template <class TakeStep>
  static void check(const TakeStep& take_step) {
    const auto descend = [&](const std::vector<float>& start) {
      RuleTrial trial(start);
      for (std::int64_t step = 1; step <= steps; ++step) take_step(trial, step);
      check_state(Rule::moments, start, trial.state_);
      return trial.state_;
    };
    const auto loss = [](const std::vector<float>& state) {
      return std::inner_product(state.begin(), state.begin() + size, state.begin(), 0.0);
    };
    descend(std::vector<float>(size));
    const std::vector<float> start = probe_values(size, -1, 2), end = descend(start);
    promise(loss(end) < loss(start), "the weights did not descend");
    promise(end == descend(start), "the update depends on earlier calls, so replicas would differ");
  }

 private:
  [[nodiscard]] Block block_at(std::size_t at) const {
    Block block;
    block.weight = block.gradient = ProbeLanes::load(&state_[at]);
    for (std::size_t m = 0; m != Rule::moments.size(); ++m)
      block.moment[m] = ProbeLanes::load(&state_[(1 + m) * size + at]);
    return block;
  }

  std::vector<float> state_;  ///< The weights, then each moment.
};

}  // namespace zerocore::detail
