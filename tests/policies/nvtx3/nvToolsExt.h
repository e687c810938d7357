#pragma once

// Stands in for the two calls of NVTX that the library makes, and records them.

#include <cstdint>
#include <string>
#include <vector>

inline std::vector<std::string> nvtx_calls;

// NOLINTBEGIN(readability-identifier-naming)
using nvtxRangeId_t = std::uint64_t;

inline nvtxRangeId_t nvtxRangeStartA(const char* message) {
  nvtx_calls.emplace_back(message);
  return nvtx_calls.size() - 1;
}
inline void nvtxRangeEnd(nvtxRangeId_t id) { nvtx_calls.push_back("end of " + nvtx_calls.at(id)); }
// NOLINTEND(readability-identifier-naming)
