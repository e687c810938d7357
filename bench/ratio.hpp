#pragma once

#include <benchmark/benchmark.h>

#include <algorithm>
#include <chrono>
#include <functional>
#include <vector>

namespace bench {

inline double seconds_of(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

inline constexpr int warm_ups = 2;

/// Runs both in turn, since a shared machine's speed drifts. Each returns the seconds that it took. The benchmark's
/// time is that of `ours`, and the counter is the median over the rounds of the baseline's time divided by ours.
inline void compare(benchmark::State& state, const char* counter, const std::function<double()>& ours,
                    const std::function<double()>& baseline) {
  for (int warm_up = 0; warm_up < warm_ups; ++warm_up) {
    ours();
    baseline();
  }
  std::vector<double> ratios;
  for ([[maybe_unused]] const auto round : state) {
    const double seconds = ours();
    state.SetIterationTime(seconds);
    ratios.push_back(baseline() / seconds);
  }
  std::ranges::sort(ratios);
  state.counters[counter] = ratios[ratios.size() / 2];
}

/// The settings for a benchmark that calls `compare`.
inline void in_rounds(benchmark::internal::Benchmark* benchmark) {
  benchmark->UseManualTime()->Iterations(15)->Unit(benchmark::kMillisecond);
}

}  // namespace bench
