#pragma once

// A check for each kind of policy, for what its concept promises and a compiler cannot see. Each returns if the policy
// conforms, and otherwise throws testing::NonConforming, so it fits any test framework. The built-in policies pass
// them.

#include <zerocore/testing/check_communicator.hpp>
#include <zerocore/testing/check_device.hpp>
#include <zerocore/testing/check_layerwise_rule.hpp>
#include <zerocore/testing/check_loss_scaler.hpp>
#include <zerocore/testing/check_matrix_rule.hpp>
#include <zerocore/testing/check_norm_reducer.hpp>
#include <zerocore/testing/check_observer.hpp>
#include <zerocore/testing/check_placement.hpp>
#include <zerocore/testing/check_shard_strategy.hpp>
#include <zerocore/testing/check_storage.hpp>
#include <zerocore/testing/check_update_rule.hpp>
