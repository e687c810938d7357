// Where the library's kernels come from. Each rule's are compiled in a file of their own, from rule.cpp.in.
#pragma once

#include <zerocore/binding/default_kernels.hpp>
#include <zerocore/runtime/any_optimizer.hpp>

#include <zerocore/runtime/choices.hpp>

namespace zerocore {
class CudaDevice;
}

namespace zerocore::detail::runtime {

Codec* codec(Composition& owner, const Stored& stored);
Codec* untrainable_codec(Composition& owner, Config::Precision precision);

/// `Gpu` is CudaDevice, or void for the host.
template <class Gpu>
GradientKernels* gradient_kernels(Composition& owner, Gpu* gpu, Config::Precision precision, Config::Sums sums);

/// `bound` is a BoundRule of `R`.
template <class Gpu, Config::Rule R>
StateKernels* state_kernels(Composition& owner, Gpu* gpu, const Stored& stored, const AnyRule& bound);

template <class Gpu>
StateKernels* state_kernels(Composition& owner, Gpu* gpu, Config::Rule rule, const Stored& stored,
                            const AnyRule& bound) {
  StateKernels* kernels = nullptr;
  Rules::visit(rule, [&]<class R>(R) {
    if constexpr (R::built) kernels = state_kernels<Gpu, R::value>(owner, gpu, stored, bound);
  });
  return kernels;
}

DeviceAlgorithms* device_algorithms(Composition& owner, CudaDevice& gpu, const Stored& stored);

/// In a build without oneDNN, it refuses a model that has matrices.
MatrixPhaseFactory* host_matrices(Composition& owner);

/// Gives a composition that has the host's kernels a GPU, NCCL and the GPU's kernels.
void add_gpu(Given& given, const Config& config);

}  // namespace zerocore::detail::runtime
