#pragma once

#include <cstdint>

#include <zerocore/placement/placement_policy.hpp>

/// A placement that keeps a fixed share of the state on the device, spread evenly through the model. The host then
/// updates its chunks while the device updates its own, and memory use is known in advance.
class PartialOffload {
 public:
  explicit PartialOffload(double share_on_device) : share_(share_on_device) {}

  zerocore::Memory place(const zerocore::ChunkInfo& chunk) {
    seen_ += chunk.bytes;
    if (static_cast<double>(on_device_ + chunk.bytes) > share_ * static_cast<double>(seen_))
      return zerocore::Memory::host;
    on_device_ += chunk.bytes;
    return zerocore::Memory::device;
  }

 private:
  double share_;
  std::int64_t seen_ = 0;
  std::int64_t on_device_ = 0;
};

static_assert(zerocore::PlacementPolicy<PartialOffload>);
