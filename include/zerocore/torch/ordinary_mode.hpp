#pragma once

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

namespace zerocore::detail::libtorch {

/// While it lives, new tensors are ordinary ones and no graph is built, whatever mode the caller is in.
struct OrdinaryMode {
  c10::InferenceMode inference{false};
  c10::NoGradGuard no_grad;
};

}  // namespace zerocore::detail::libtorch
