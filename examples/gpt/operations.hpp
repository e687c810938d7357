// The operations of a transformer, each with its derivative. An activation has one row per token, and `d_x` is the
// gradient of the loss with respect to `x`.
#pragma once

#include <Eigen/Core>
#include <cmath>
#include <span>
#include <vector>

#include "gpt/model.hpp"

namespace gpt {

using Eigen::Index;
using Matrix = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
using Row = Eigen::Array<float, 1, Eigen::Dynamic>;
using In = Eigen::Ref<const Matrix>;
using Out = Eigen::Ref<Matrix>;

// Every product is one of these three, as each new kind of operand costs Eigen seconds of compile time.
inline void a_times_b(const In& a, const In& b, Out out) { out.noalias() = a * b; }
inline void a_times_bt(const In& a, const In& b, Out out) { out.noalias() = a * b.transpose(); }
inline void at_times_b(const In& a, const In& b, Out out) { out.noalias() = a.transpose() * b; }

inline Eigen::Map<const Row> as_row(std::span<const float> values) { return {values.data(), std::ssize(values)}; }
inline Eigen::Map<Row> as_row(std::span<float> values) { return {values.data(), std::ssize(values)}; }
inline Eigen::Map<const Row> row(const Matrix& matrix, Index i) { return {&matrix(i, 0), matrix.cols()}; }
inline Eigen::Map<Row> row(Matrix& matrix, Index i) { return {&matrix(i, 0), matrix.cols()}; }

inline Eigen::Map<const Matrix> as_matrix(std::span<const float> values, Index columns) {
  return {values.data(), std::ssize(values) / columns, columns};
}
inline Eigen::Map<Matrix> as_matrix(std::span<float> values, Index columns) {
  return {values.data(), std::ssize(values) / columns, columns};
}

/// The floor on the exponent keeps denormals, which are slow, out of the products that follow.
inline void softmax(Eigen::Map<Row> scores) {
  scores = (scores - scores.maxCoeff()).max(-40.0F).exp();
  scores *= 1 / scores.sum();
}

/// y = x Wᵀ + b. Its tensors are W and b.
class Linear {
 public:
  const Matrix& forward(const Matrix& x, Weights weights) {
    x_ = &x;
    y_.resize(x.rows(), std::ssize(weights[1]));
    a_times_bt(x, as_matrix(weights[0], x.cols()), y_);
    for (Index i = 0; i < y_.rows(); ++i) row(y_, i) += as_row(weights[1]);
    return y_;
  }

  const Matrix& backward(const Matrix& d_y, Weights weights, Gradients gradients) {
    at_times_b(d_y, *x_, as_matrix(gradients[0], x_->cols()));
    as_row(gradients[1]).setZero();
    for (Index i = 0; i < d_y.rows(); ++i) as_row(gradients[1]) += row(d_y, i);
    d_x_.resizeLike(*x_);
    a_times_b(d_y, as_matrix(weights[0], x_->cols()), d_x_);
    return d_x_;
  }

 private:
  const Matrix* x_ = nullptr;
  Matrix y_, d_x_;
};

/// Gives each row mean 0 and variance 1. Its tensors are the gain and the bias that then apply.
class LayerNorm {
 public:
  const Matrix& forward(const Matrix& x, Weights weights) {
    normal_.resizeLike(x);
    y_.resizeLike(x);
    inverse_deviation_.resize(x.rows());
    for (Index i = 0; i < x.rows(); ++i) {
      auto normal = row(normal_, i);
      normal = row(x, i) - row(x, i).mean();
      inverse_deviation_[i] = 1 / std::sqrt((normal * normal).mean() + 1e-5F);
      normal *= inverse_deviation_[i];
      row(y_, i) = normal * as_row(weights[0]) + as_row(weights[1]);
    }
    return y_;
  }

  const Matrix& backward(const Matrix& d_y, Weights weights, Gradients gradients) {
    as_row(gradients[0]).setZero();
    as_row(gradients[1]).setZero();
    d_x_.resizeLike(d_y);
    for (Index i = 0; i < d_y.rows(); ++i) {
      const auto normal = row(normal_, i);
      as_row(gradients[0]) += row(d_y, i) * normal;
      as_row(gradients[1]) += row(d_y, i);
      auto d_x = row(d_x_, i);
      d_x = row(d_y, i) * as_row(weights[0]);
      d_x = (d_x - d_x.mean() - normal * (d_x * normal).mean()) * inverse_deviation_[i];
    }
    return d_x_;
  }

 private:
  Matrix normal_, y_, d_x_;
  Row inverse_deviation_;
};

/// y = max(x, 0)².
class SquaredRelu {
 public:
  const Matrix& forward(const Matrix& x) {
    x_ = &x;
    return y_ = x.cwiseMax(0.0F).cwiseAbs2();
  }

  const Matrix& backward(const Matrix& d_y) { return d_x_ = 2 * x_->cwiseMax(0.0F).cwiseProduct(d_y); }

 private:
  const Matrix* x_ = nullptr;
  Matrix y_, d_x_;
};

/// Causal self-attention on rows that hold a query, a key and a value side by side. Position enters as a penalty
/// on distance with a slope for each head (ALiBi), which needs no parameters and works from the first step.
class Attention {
 public:
  explicit Attention(const Config& config)
      : width_(config.width), heads_(config.heads), scale_(1 / std::sqrt(static_cast<float>(head_width()))) {}

  const Matrix& forward(const Matrix& qkv, Index length) {
    qkv_ = &qkv;
    length_ = length;
    y_.resize(qkv.rows(), width_);
    attention_.resize(qkv.rows() * heads_, length);
    const Row position = Row::LinSpaced(length, 0, static_cast<float>(length - 1));
    for (Index i = 0; i < qkv.rows() / length * heads_; ++i) {
      const float slope = std::exp2(1 - static_cast<float>(i % heads_));
      a_times_bt(slice(qkv, i, query), slice(qkv, i, key), attention_of(i));
      for (Index t = 0; t < length; ++t) {
        auto scores = row(attention_, i * length + t);
        scores = scores * scale_ + position * slope;
        scores.tail(length - t - 1).setZero();
        softmax({scores.data(), t + 1});
      }
      a_times_b(attention_of(i), slice(qkv, i, value), slice(y_, i));
    }
    return y_;
  }

  const Matrix& backward(const Matrix& d_y) {
    d_qkv_.resizeLike(*qkv_);
    d_scores_.resize(length_, length_);
    for (Index i = 0; i < d_y.rows() / length_ * heads_; ++i) {
      at_times_b(attention_of(i), slice(d_y, i), slice(d_qkv_, i, value));
      a_times_bt(slice(d_y, i), slice(*qkv_, i, value), d_scores_);
      for (Index t = 0; t < length_; ++t) {
        const auto attention = row(attention_, i * length_ + t);
        auto d_scores = row(d_scores_, t);
        d_scores = attention * (d_scores - (d_scores * attention).sum()) * scale_;
      }
      a_times_b(d_scores_, slice(*qkv_, i, key), slice(d_qkv_, i, query));
      at_times_b(d_scores_, slice(*qkv_, i, query), slice(d_qkv_, i, key));
    }
    return d_qkv_;
  }

 private:
  static constexpr Index query = 0, key = 1, value = 2;

  [[nodiscard]] Index head_width() const { return width_ / heads_; }

  /// `i` counts the heads of the first sequence, then those of the next.
  template <class M>
  Eigen::Block<M> slice(M& matrix, Index i, Index part = 0) const {
    return matrix.block(i / heads_ * length_, part * width_ + i % heads_ * head_width(), length_, head_width());
  }
  Eigen::Block<Matrix> attention_of(Index i) { return attention_.block(i * length_, 0, length_, length_); }

  Index width_, heads_, length_ = 0;
  float scale_;
  const Matrix* qkv_ = nullptr;
  Matrix attention_, y_, d_scores_, d_qkv_;
};

}  // namespace gpt
