#pragma once

#include <vector>

#include <zerocore/kernels/state_kernels.hpp>
#include <zerocore/layout/formats.hpp>

namespace zerocore::detail {

/// A parameter's arrays, in a chunk of this format.
inline std::vector<StateField> fields_in(const ChunkFormat& format) {
  std::vector<StateField> fields(1);
  for (int moment = 0; moment < format.moments; ++moment) fields.push_back({moment});
  if (format.averages) fields.push_back(StateField::average());
  return fields;
}

}  // namespace zerocore::detail
