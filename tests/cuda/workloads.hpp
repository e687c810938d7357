// Steps in which the model itself copies nothing and never waits, so that the stand-in counts only the optimizer.
#pragma once

#include <numeric>

#include "cuda/gpus.hpp"
#include "cuda/stand_in/machine.hpp"
#include "engine/fixtures.hpp"

namespace gpus {

/// Leaves the gradients of `units` at zeros, which is a gradient all the same. By default they are all the units.
inline void quiet_pass(harness::Rig& rig, harness::Indices units = {}) {
  if (units.empty()) {
    units.resize(rig.model().units());
    std::iota(units.begin(), units.end(), 0);
  }
  for (const std::size_t unit : units) static_cast<void>(rig.gather(unit));
  const auto pass = rig.begin_pass();
  for (auto unit = units.rbegin(); unit != units.rend(); ++unit) {
    const auto weights = rig.gather(*unit);
    const auto gradients = pass.open(*unit);
    for (std::size_t param = 0; param < rig.model().tensors.size(); ++param) {
      if (rig.model().tensors[param].unit == *unit) static_cast<void>(gradients.address(param));
    }
    gradients.commit();
  }
  pass.finish();
}

/// What one such step adds to this rank's counters.
struct Cost {
  std::size_t allocations, copied_bytes, pageable_copies, launches, host_waits;
};

inline Cost quiet_step(const stand_in::Machine& machine, harness::Rig& rig, const harness::Indices& units = {}) {
  const stand_in::Counters before = machine.counters(rig.rank());
  quiet_pass(rig, units);
  CHECK(rig.step().applied());
  const stand_in::Counters after = machine.counters(rig.rank());
  return {after.allocations - before.allocations,
          after.uploaded_bytes + after.downloaded_bytes - before.uploaded_bytes - before.downloaded_bytes,
          after.pageable_copies - before.pageable_copies, after.launches - before.launches,
          after.host_waits - before.host_waits};
}

/// Units of one parameter each.
inline harness::Description tower(std::size_t units, std::int64_t size) {
  return harness::sized_model(std::vector(units, size), true);
}

/// Masters, moments, sums and weights of the default arithmetic.
inline constexpr std::int64_t state_bytes_per_element = 16;

}  // namespace gpus
