#pragma once

#include <algorithm>
#include <cstddef>

#include <zerocore/model/manifest.hpp>
#include <zerocore/options.hpp>

namespace zerocore::detail {

ZEROCORE_DETAIL_RARE inline void check_settings(const Settings& settings) {
  if (const auto& norm = settings.max_grad_norm; norm && !(*norm > 0))
    fail<UsageError>("max_grad_norm is ", *norm, ", but must be positive; leave it unset not to clip");
  if (const auto& decay = settings.average_decay; decay && !(*decay >= 0 && *decay < 1))
    fail<UsageError>("average_decay is ", *decay, ", but must be at least 0 and below 1");
  positive("skip_limit", settings.skip_limit);
  const auto not_negative = [](const char* name, std::int64_t value) {
    if (value < 0) fail<UsageError>(name, " is ", value, ", but must be at least 0");
  };
  not_negative("chunk_bytes", settings.chunk_bytes);
  not_negative("prefetch_depth", settings.prefetch_depth);
  not_negative("ranks_per_node", settings.ranks_per_node);
  const auto quantises = [](const char* name, int bits) {
    if (bits != 0 && bits != 4 && bits != 8) fail<UsageError>(name, " is ", bits, ", but must be 8, 4, or 0 for exact");
  };
  quantises("gradient_bits", settings.gradient_bits);
  quantises("weight_bits", settings.weight_bits);
  if (settings.threads < 0 || settings.threads > 4096)
    fail<UsageError>("threads is ", settings.threads, ", but must be 0 to 4096");
  if (const auto& set = settings.instruction_set; set && std::ranges::count(available_instruction_sets(), *set) == 0)
    fail<UsageError>("instruction_set is ", to_string(*set), ", which this processor does not have");
}

ZEROCORE_DETAIL_RARE inline void check_groups(const Manifest& manifest, std::size_t groups) {
  if (groups == 0) throw UsageError("the options have no groups: give at least one");
  for (std::size_t index = 0; index < manifest.parameter_count(); ++index) {
    const ParamSpec& spec = manifest.spec(ParamId(index));
    if (to_size(spec.group) < groups) continue;
    fail<UsageError>("parameter ", Quoted{spec.name}, " is in the unknown group ", spec.group,
                     ": the options have groups 0 to ", groups - 1);
  }
}

}  // namespace zerocore::detail
