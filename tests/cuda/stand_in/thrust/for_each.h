// As much of Thrust as the CUDA example's own kernels need.
#pragma once

#include <stdexcept>

#include "../machine.hpp"
#include "execution_policy.h"
#include "iterator/counting_iterator.h"

#define __device__

namespace thrust {

template <class T, class Body>
void for_each_n(cuda::Policy policy, counting_iterator<T> from, T count, Body body) {
  const cudaError_t result = stand_in::launch(policy.stream, [=] {
    for (T i = count; i-- > 0;) body(from.first + i);
  });
  if (result != cudaSuccess) throw std::runtime_error(cudaGetErrorString(result));
}

}  // namespace thrust
