// Where the library's kernels come from. Each rule's are compiled in a file of their own, from rule.cpp.in.
#pragma once

#include <memory>

#include <zerocore/engine/binding/default_kernels.hpp>
#include <zerocore/runtime/any_optimizer.hpp>

#include "choices.hpp"

namespace zerocore {
class CudaDevice;
}

namespace zerocore::detail::runtime {

std::unique_ptr<Codec> codec(const Stored& stored);
std::unique_ptr<Codec> untrainable_codec(Config::Precision precision);

/// `Gpu` is CudaDevice, or void for the host.
template <class Gpu>
std::unique_ptr<GradientKernels> gradient_kernels(Gpu* gpu, Config::Precision precision, Config::Sums sums);

/// `bound` is a BoundRule of `R`.
template <class Gpu, Config::Rule R>
std::unique_ptr<StateKernels> state_kernels(Gpu* gpu, const Stored& stored, const AnyRule& bound);

template <class Gpu>
std::unique_ptr<StateKernels> state_kernels(Gpu* gpu, Config::Rule rule, const Stored& stored, const AnyRule& bound) {
  std::unique_ptr<StateKernels> kernels;
  Rules::visit(rule, [&]<class R>(R) {
    if constexpr (R::built) kernels = state_kernels<Gpu, R::value>(gpu, stored, bound);
  });
  return kernels;
}

/// Throws a UsageError in a build without oneDNN.
std::unique_ptr<MatrixKernels> host_matrix_kernels();

/// Gives a composition that has the host's kernels a GPU, NCCL and the GPU's kernels.
void add_gpu(Given& given, const Config& config);

}  // namespace zerocore::detail::runtime
