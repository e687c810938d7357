#pragma once

#include <memory>

#include "examples/common/any_model.hpp"

namespace bench {

/// The default policies, on the current GPU and its default stream, or on the host.
std::shared_ptr<zerocore::OptimizerBase> make_optimizer(example::AnyModel& model, bool on_gpu, double rate);

}  // namespace bench
