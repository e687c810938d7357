#pragma once

#include <ATen/core/Dict.h>
#include <torch/types.h>

#include <string>
#include <vector>
#include <zerocore/model/ids.hpp>

namespace zerocore::detail::libtorch {

class Block;

using Buffers = c10::Dict<std::string, at::Tensor>;

/// A parameter under one of its names.
struct NamedParameter {
  std::string name;
  at::Tensor tensor;
  Block* block = nullptr;  ///< The innermost around it, if any.
  std::string block_name{};
  bool needs_fp32 = false;
};

/// The ends of the errors that tell the user what to write instead.
struct Advice {
  const char* not_gathered;
  const char* lost_with_optimizer;
  const char* unscaled;
  const char* touched_gradient;
  const char* displaced;
};

/// A module, in whichever language it is written.
class Frontend {
 public:
  virtual ~Frontend() = default;

  [[nodiscard]] virtual std::vector<NamedParameter> parameters() = 0;
  /// With the parameters of whole numbers.
  [[nodiscard]] virtual Buffers buffers() = 0;
  [[nodiscard]] virtual const Advice& advice() const = 0;

  /// What `grad()` gives outside a backward pass. Null leaves it undefined.
  [[nodiscard]] virtual const at::Tensor* shown_gradient(ParamId) { return nullptr; }
  /// Throws the exception that is being handled, in a form that survives autograd's engine.
  [[noreturn]] virtual void rethrow_in_backward() { throw; }
};

}  // namespace zerocore::detail::libtorch
