#pragma once

// An optimizer whose policies are chosen at run time. Link the compiled library zerocore::runtime.

#include <zerocore/comm/single_rank.hpp>
#include <zerocore/comm/thread_comm.hpp>
#include <zerocore/model/random_weights.hpp>
#include <zerocore/runtime/any_optimizer.hpp>
#include <zerocore/step_together.hpp>
#include <zerocore/version.hpp>
