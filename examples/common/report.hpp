// What an example prints before and after its progress table.
#pragma once

#include <cstdint>
#include <string>

#include "common/flags.hpp"
#include "common/job.hpp"

namespace example {

/// Prints one line of a two-column summary.
void print_fact(const std::string& label, const std::string& fact);

/// Prints how the work is split, and what that saves in weights, gradient sums and optimizer state.
void print_sharding(const Job& job, const Flags& flags, std::int64_t bytes_per_rank, std::int64_t bytes_unsharded);

/// Prints generated text, which may be any bytes, set off from the lines around it.
void print_sample(const std::string& bytes);

}  // namespace example
