// A contender's side of what race.py describes.
#pragma once

#include <sys/resource.h>

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <functional>
#include <string>

namespace bench {

inline std::int64_t peak_resident_bytes() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss * 1024;
}

struct Reply {
  double seconds;
  std::int64_t peak_bytes = peak_resident_bytes();
  double loss = 0;
};

/// Answers each order, until the orders end.
inline void serve(const std::filesystem::path& folder, int rank, const std::function<Reply(const std::string&)>& step) {
  std::ifstream orders(folder / ("orders-" + std::to_string(rank)));
  std::ofstream replies(folder / "replies");
  for (std::string order; std::getline(orders, order);) {
    const Reply reply = step(order);
    replies << reply.seconds << ' ' << reply.peak_bytes << ' ' << reply.loss << std::endl;
  }
}

}  // namespace bench
