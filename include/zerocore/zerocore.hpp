#pragma once

// The optimizer, and every policy that needs only the standard library.

#include <zerocore/comm/thread_comm.hpp>
#include <zerocore/model/random_weights.hpp>
#include <zerocore/norm/max_norm.hpp>
#include <zerocore/norm/model_parallel_norm.hpp>
#include <zerocore/placement/auto_placement.hpp>
#include <zerocore/plan.hpp>
#include <zerocore/policies.hpp>
#include <zerocore/scaler/static_scale.hpp>
#include <zerocore/sharded_optimizer.hpp>
#include <zerocore/sharding/hybrid_shard.hpp>
#include <zerocore/sharding/tensor_shard.hpp>
#include <zerocore/step_together.hpp>
#include <zerocore/storage/cast_on_gather.hpp>
#include <zerocore/storage/compact_moments.hpp>
#include <zerocore/storage/no_master.hpp>
#include <zerocore/storage/split24_master.hpp>
#include <zerocore/update/lamb.hpp>
#include <zerocore/update/lion.hpp>
#include <zerocore/update/sgd.hpp>
#include <zerocore/version.hpp>
