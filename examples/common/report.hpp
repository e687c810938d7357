// What an example prints before and after its progress table.
#pragma once

#include <string>

#include <zerocore/runtime.hpp>

namespace example {

/// Prints one line of a two-column summary.
void print_fact(const std::string& label, const std::string& fact);

/// Prints how the work is split, and what that saves in weights, gradient sums and optimizer state.
void print_sharding(const zerocore::OptimizerBase& optimizer, zerocore::Config config);

/// Prints generated text, which may be any bytes, set off from the lines around it.
void print_sample(const std::string& bytes);

}  // namespace example
