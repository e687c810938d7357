#pragma once

#include <torch/nn/module.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/instancenorm.h>

#include <string>
#include <vector>
#include <zerocore/torch/frontend.hpp>
#include <zerocore/torch/torch_block.hpp>

namespace zerocore::detail::libtorch {

class CppModule final : public Frontend {
 public:
  explicit CppModule(torch::nn::Module& module) : module_(module) {}

  std::vector<NamedParameter> parameters() override {
    std::vector<NamedParameter> all;
    visit(module_, "", {}, all);
    return all;
  }

  Buffers buffers() override {
    Buffers all;
    for (const auto& buffer : module_.named_buffers()) all.insert(buffer.key(), buffer.value());
    for (const auto& parameter : module_.named_parameters()) {
      if (!parameter.value().is_floating_point()) all.insert(parameter.key(), parameter.value());
    }
    return all;
  }

  [[nodiscard]] const Advice& advice() const override {
    static constexpr Advice in_cpp{
        .not_gathered = "use it, and views of it, only inside the forward() or with_weights() of its TorchBlock",
        .lost_with_optimizer = "at stage 3, call TorchModel::restore_module() on all ranks before that ends",
        .unscaled = "call model.backward(loss), or model.scale(loss).backward()",
        .touched_gradient =
            "had zero_grad() or mutable_grad() called on it after a backward pass, but its gradient is in "
            "the optimizer by then. To drop gradients, call the optimizer's discard_gradients() on all ranks",
        .displaced = "as by to(), set_data() or torch::load()"};
    return in_cpp;
  }

 private:
  /// LibTorch's norms take 16-bit inputs, but their parameters must have the type of their running statistics.
  static bool has_float_statistics(const torch::nn::Module& module) {
    namespace nn = torch::nn;
    const auto is_one_of = [&]<class... Norms>() {
      const auto is_float = [](const auto* norm) {
        return norm != nullptr && norm->running_mean.defined() && norm->running_mean.scalar_type() == at::kFloat;
      };
      return (is_float(dynamic_cast<const Norms*>(&module)) || ...);
    };
    return is_one_of.operator()<nn::BatchNorm1dImpl, nn::BatchNorm2dImpl, nn::BatchNorm3dImpl, nn::InstanceNorm1dImpl,
                                nn::InstanceNorm2dImpl, nn::InstanceNorm3dImpl>();
  }

  /// `next` names the block around the module.
  static void visit(torch::nn::Module& module, const std::string& path, NamedParameter next,
                    std::vector<NamedParameter>& all) {
    if (auto* block = dynamic_cast<Block*>(&module)) {
      next.block = block;
      next.block_name = path.empty() ? module.name() : path;
    }
    const std::string prefix = path.empty() ? "" : path + ".";
    for (const auto& parameter : module.named_parameters(/*recurse=*/false))
      all.push_back(
          {prefix + parameter.key(), parameter.value(), next.block, next.block_name, has_float_statistics(module)});
    for (const auto& child : module.named_children()) visit(*child.value(), prefix + child.key(), next, all);
  }

  torch::nn::Module& module_;
};

}  // namespace zerocore::detail::libtorch
