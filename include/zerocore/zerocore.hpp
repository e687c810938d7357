#pragma once

// The optimizer, and every policy that needs only the standard library.

#include <zerocore/comm/thread_comm.hpp>
#include <zerocore/plan.hpp>
#include <zerocore/policies.hpp>
#include <zerocore/scaler/static_scale.hpp>
#include <zerocore/sharded_optimizer.hpp>
#include <zerocore/storage/cast_on_gather.hpp>
#include <zerocore/update/sgd.hpp>
