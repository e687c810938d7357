#pragma once

// Ranges for NVIDIA's profilers. It needs the CUDA Toolkit's headers, but no library and no nvcc.

#include <nvtx3/nvToolsExt.h>

#include <cstdint>
#include <map>
#include <string>

#include <zerocore/observer/event_observer.hpp>

namespace zerocore {

/// Marks each activity as an NVTX range, such as "zerocore gather h.0".
class NvtxRanges {
 public:
  void begin(const Event& event) {
    std::string name = std::string("zerocore ") + to_string(event.activity);
    if (!event.unit.empty()) name.append(" ").append(event.unit);
    open_[event.id] = nvtxRangeStartA(name.c_str());  // Ranges overlap, so they cannot be pushed and popped.
  }

  void end(const Event& event) {
    if (const auto range = open_.extract(event.id)) nvtxRangeEnd(range.mapped());
  }

 private:
  std::map<std::uint64_t, nvtxRangeId_t> open_;
};

static_assert(EventObserver<NvtxRanges>);

}  // namespace zerocore
