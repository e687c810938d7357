#pragma once

#include <cstdint>

#include <zerocore/model/ids.hpp>
#include <zerocore/numeric/half.hpp>

namespace zerocore::detail {

/// A gradient that the framework owns.
struct GivenGradient {
  ParamId param;
  const void* data;
  std::int64_t size;
  DataType type;
};

}  // namespace zerocore::detail
