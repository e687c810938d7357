#pragma once

#include <torch/csrc/autograd/custom_function.h>

#include <vector>

namespace gpt2 {

/// `x @ weight` in fp32, of matrices in any precision. Most CPUs have no 16-bit products, and LibTorch's stand-in for
/// them is slow. Casting outside would make autograd keep an fp32 copy of every weight until the backward pass.
struct Product : torch::autograd::Function<Product> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& x, const at::Tensor& weight) {
    context->save_for_backward({x, weight});
    return x.to(at::kFloat).mm(weight.to(at::kFloat));
  }

  /// Autograd rounds each gradient to the type of its tensor.
  static std::vector<at::Tensor> backward(torch::autograd::AutogradContext* context,
                                          const std::vector<at::Tensor>& gradients) {
    const std::vector<at::Tensor> saved = context->get_saved_variables();
    const at::Tensor x = saved[0].to(at::kFloat);
    const at::Tensor& dy = gradients[0];
    std::vector<at::Tensor> result(2);
    if (context->needs_input_grad(0)) result[0] = dy.mm(saved[1].to(at::kFloat).t());
    // A gradient that is laid out as its weight is needs no transposing later.
    if (context->needs_input_grad(1)) result[1] = saved[1].is_contiguous() ? x.t().mm(dy) : dy.t().mm(x).t();
    return result;
  }
};

/// A GPU multiplies in the matrices' own precision.
inline at::Tensor product(const at::Tensor& x, const at::Tensor& weight) {
  return x.is_cpu() ? Product::apply(x, weight) : x.mm(weight);
}

}  // namespace gpt2
