#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <zerocore/checkpoint.hpp>
#include <zerocore/trace.hpp>

namespace example {

/// Refers to an optimizer of any policies that include ChromeTrace, with the calls that OptimizerBase lacks.
struct AnyOptimizer {
  template <class M, class P>
  explicit AnyOptimizer(zerocore::ShardedOptimizer<M, P>& optimizer)
      : base(optimizer),
        set_rate([&optimizer](double rate) {
          for (std::size_t group = 0; group < optimizer.group_count(); ++group) optimizer.group(group).lr = rate;
        }),
        save([&optimizer](const auto& folder, const auto& options) { zerocore::save(optimizer, folder, options); }),
        write_trace([&optimizer](const auto& file) { zerocore::write_trace(optimizer, file); }) {}

  zerocore::OptimizerBase& base;
  std::function<void(double)> set_rate;
  std::function<void(const std::filesystem::path&, const zerocore::SaveOptions&)> save;
  std::function<void(const std::filesystem::path&)> write_trace;
};

}  // namespace example
