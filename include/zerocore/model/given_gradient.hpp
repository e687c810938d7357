#pragma once

#include <cstdint>
#include <memory>

#include <zerocore/model/ids.hpp>
#include <zerocore/numeric/half.hpp>

namespace zerocore::detail {

/// A gradient that the framework owns.
struct GivenGradient {
  ParamId param;
  const void* data;
  std::int64_t size;
  DataType type;
  std::shared_ptr<void> owner{};  ///< If it is set, the engine may keep the memory, and write to it.
};

}  // namespace zerocore::detail
