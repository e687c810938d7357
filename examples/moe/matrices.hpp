// The optimizer's weights and gradients, in any precision, as matrices of floats.
#pragma once

#include <algorithm>
#include <zerocore/optimizer_base.hpp>

#include "moe/dispatch.hpp"

namespace moe {

namespace zc = zerocore;

template <class Visit>
void with_type(const zc::OptimizerBase& optimizer, zc::ParamId param, const Visit& visit) {
  if (optimizer.has_type<zc::bf16>(param)) visit(zc::bf16{});
  if (optimizer.has_type<zc::f16>(param)) visit(zc::f16{});
  if (optimizer.has_type<float>(param)) visit(float{});
}

inline Matrix matrix_of(const zc::OptimizerBase& optimizer, const zc::Weights& weights, zc::ParamId param) {
  const auto& shape = optimizer.manifest().spec(param).shape;
  Matrix matrix(shape[0], shape[1]);
  with_type(optimizer, param, [&]<class T>(T) {
    std::ranges::transform(weights.view<T>(param), matrix.data(), [](T value) { return static_cast<float>(value); });
  });
  return matrix;
}

inline void give(const zc::OptimizerBase& optimizer, zc::Gradients& open, zc::ParamId param, const Matrix& gradient) {
  with_type(optimizer, param, [&]<class T>(T) {
    std::transform(gradient.data(), gradient.data() + gradient.size(), open.view<T>(param).begin(),
                   [](float value) { return static_cast<T>(value); });
  });
}

/// Of each row.
inline Matrix softmax(const Matrix& scores) {
  Matrix result = (scores.colwise() - scores.rowwise().maxCoeff()).array().exp();
  result.array().colwise() /= result.rowwise().sum().eval().array();
  return result;
}

}  // namespace moe
