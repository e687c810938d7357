// A contender's side of what race.py describes.
#pragma once

#include <sys/resource.h>

#include <filesystem>
#include <fstream>
#include <functional>
#include <string>

namespace bench {

/// Answers each order with the seconds that `step` returns and the process's peak memory, until the orders end.
inline void serve(const std::filesystem::path& folder, int rank, const std::function<double()>& step) {
  std::ifstream orders(folder / ("orders-" + std::to_string(rank)));
  std::ofstream replies(folder / "replies");
  for (std::string order; std::getline(orders, order);) {
    const double seconds = step();
    rusage usage{};
    getrusage(RUSAGE_SELF, &usage);
    replies << seconds << ' ' << usage.ru_maxrss * 1024 << std::endl;
  }
}

}  // namespace bench
