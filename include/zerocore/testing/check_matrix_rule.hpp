#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>
#include <type_traits>
#include <vector>

#include <zerocore/engine/step/matrix_work.hpp>
#include <zerocore/testing/rule_trial.hpp>

namespace zerocore {
namespace detail {

/// Transforms one matrix in place, on the host. Its scratch starts as NaN.
template <class Rule>
void transform_on_host(const Rule& rule, const typename Rule::Hyper& hyper, std::span<float> matrix, std::int64_t rows,
                       std::span<float> row_moments) {
  const auto buffer_of = [](auto* data) { return Buffer(new Allocation{reinterpret_cast<std::byte*>(data)}); };
  std::vector<float> scratch(matrix.size() * Rule::scratch_count, std::numeric_limits<float>::quiet_NaN());
  std::vector<GradientStats> stats(to_size(rows) + 2);
  Streams streams(nullptr, HostLoops(InstructionSet::portable, 1), {});
  // A dependent void, so that only a program which calls this needs the library of products.
  BoundMatrixKernels<std::enable_if_t<MatrixRule<Rule>>> kernels(nullptr);
  const StreamMatrixWork::Buffers buffers{buffer_of(matrix.data()),
                                          buffer_of(scratch.data()),
                                          buffer_of(stats.data()),
                                          {row_moments.empty() ? nullptr : buffer_of(row_moments.data())}};
  StreamMatrixWork work(streams, kernels, buffers, DataType::f32,
                        {buffers.matrices->data, rows, std::ssize(matrix) / rows, 1}, Rule::scratch_count);
  try {
    work.finish(rule.transform(hyper, work, work.given()));
  } catch (const UsageError& error) {
    promise(false, error.what());
  }
}

}  // namespace detail

namespace testing {

/// Hyper and the moments are held to what `check_update_rule` asks. `direction` must treat each element by itself.
/// `transform` must take wide, tall and one-row matrices within its scratch, and write each before it reads it. With
/// this `hyper`, the rule must lower the loss and leave zeros finite. It needs <zerocore/muon.hpp>, for the products.
template <MatrixRule U>
void check_matrix_rule(const U& rule, const typename U::Hyper& hyper = {}) {
  using Trial = detail::RuleTrial<U>;
  using Block = typename Trial::Block;
  detail::check_declarations<U>(hyper);
  for (const std::int64_t rows : {16, 48, 1}) {
    std::vector<float> row_moments;
    Trial::check([&](Trial& trial, std::int64_t step) {
      if (step == 1 && requires { U::row_moment; }) row_moments.assign(detail::to_size(rows), 0);
      const typename U::Coefficients coefficients = rule.prepare({hyper, step});
      std::vector<float> matrix = trial.values([&](Block block) { return U::direction(coefficients, block); });
      detail::transform_on_host(rule, hyper, matrix, rows, row_moments);
      trial.update([&](Block& block, std::size_t at) {
        static_cast<void>(U::direction(coefficients, block));
        U::apply(coefficients, block, detail::ProbeLanes::load(&matrix[at]));
      });
    });
  }
}

}  // namespace testing
}  // namespace zerocore
