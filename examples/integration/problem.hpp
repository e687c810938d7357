// What the examples train, and what they must arrive at. Two layers each multiply by a vector of weights, the loss is
// the sum of (second * first * input - 1)² / 2, and each of two ranks has its own input.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <iostream>
#include <span>
#include <vector>
#include <zerocore/zerocore.hpp>

namespace zc = zerocore;

namespace problem {

inline constexpr int ranks = 2, steps = 5, width = 300;
inline constexpr double rate = 0.1;

using Policies = zc::Policies<zc::Precision<float>, zc::Update<zc::Sgd>, zc::Scaler<zc::StaticScale>,
                              zc::Sharding<zc::ZeroStage>, zc::Comm<zc::ThreadComm>>;

inline float input(int rank) { return rank == 0 ? 1 : 2; }

inline float first_weight(std::size_t layer, std::int64_t at) {
  return layer == 0 ? 0.5F : static_cast<float>(at) / width;
}

inline void initialize(std::size_t layer, std::int64_t offset, std::span<float> out) {
  for (float& weight : out) weight = first_weight(layer, offset++);
}

/// One weight of the first layer after training, from the derivatives on paper.
inline double trained_weight(std::int64_t at) {
  double first = first_weight(0, at), second = first_weight(1, at);
  for (int step = 0; step < steps; ++step) {
    double slope = 0;
    for (int rank = 0; rank < ranks; ++rank) slope += (second * first * input(rank) - 1) * input(rank) / ranks;
    const double next_first = first - rate * slope * second;
    second -= rate * slope * first;
    first = next_first;
  }
  return first;
}

/// Trains at each stage, and returns an exit status. `train` returns the first layer's weights.
inline int check(const std::function<std::vector<float>(const zc::ThreadComm&, zc::ZeroStage)>& train) {
  for (int stage = 0; stage <= 3; ++stage) {
    std::vector<std::vector<float>> results(ranks);
    zc::run_on_threads(ranks, [&](zc::ThreadComm comm) {
      results[static_cast<std::size_t>(comm.rank())] = train(comm, zc::ZeroStage(stage));
    });
    for (const std::vector<float>& weights : results) {
      for (std::int64_t at = 0; at < width; ++at) {
        if (std::abs(weights.at(static_cast<std::size_t>(at)) - trained_weight(at)) < 1e-6) continue;
        std::cout << "Stage " << stage << " is wrong in weight " << at << '\n';
        return 1;
      }
    }
    std::cout << "Stage " << stage << " agrees with the derivatives on paper\n";
  }
  return 0;
}

}  // namespace problem
