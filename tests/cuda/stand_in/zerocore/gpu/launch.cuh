// Queues the same functors on the stand-in's stream. It runs their threads backwards: none may count on another.
#pragma once

#include <zerocore/gpu/instructions.cuh>
#include <zerocore/numeric/instruction_set.hpp>
#include <zerocore/numeric/kernel.hpp>

namespace zerocore::detail::gpu {

template <class Body>
cudaError_t for_each(cudaStream_t stream, std::int64_t count, const Body& body) {
  return stand_in::launch(stream, [=] {
    [[maybe_unused]] const KernelArithmetic arithmetic;
    for (std::int64_t i = count; i-- > 0;) body(i);
  });
}

template <int Threads, class Term>
cudaError_t sum_groups(cudaStream_t stream, int groups, const Term& term, GradientStats* sums) {
  if (groups == 0) return cudaErrorInvalidValue;
  return for_each(stream, groups, [=](std::int64_t group) {
    GradientStats sum;
    for (int thread = Threads; thread-- > 0;) sum += term(static_cast<int>(group), thread);
    entry(sums, group) = sum;
  });
}

}  // namespace zerocore::detail::gpu
