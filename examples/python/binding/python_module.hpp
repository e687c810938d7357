#pragma once

#include <torch/csrc/utils/pybind.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>
#include <zerocore/torch.hpp>

#include "binding.hpp"

namespace binding {

namespace libtorch = zc::detail::libtorch;

/// A block whose calls Python's hooks begin and end. They nest.
class Layer : public libtorch::Block {
 public:
  void enter() { calls_.push_back(begin_call(*this)); }

  void leave(const std::vector<at::Tensor>& results) {
    if (calls_.empty()) return;
    const std::unique_ptr<libtorch::BlockCall> call = std::move(calls_.back());
    calls_.pop_back();
    for (std::size_t i = 0; call && i < results.size(); ++i) call->returns(results[i]);
  }

 private:
  std::vector<std::unique_ptr<libtorch::BlockCall>> calls_;
};

/// An nn.Module, as the adapter sees it. It shares the module's tensors, so all of the adapter's checks hold.
///
/// The garbage collector cannot see through it, so its callbacks must refer to the module weakly.
class PythonModule final : public libtorch::Frontend {
 public:
  /// Says whether a parameter has a gradient in the optimizer.
  std::function<bool(zc::ParamId)> has_gradient;

  PythonModule(const py::list& parameters, py::function buffers, py::function show_gradient)
      : buffers_(std::move(buffers)), show_gradient_(std::move(show_gradient)) {
    for (const py::handle given : parameters) {
      const auto& layer = layers_.emplace_back(given.attr("layer").cast<std::shared_ptr<Layer>>());
      parameters_.push_back({given.attr("name").cast<std::string>(), given.attr("tensor").cast<at::Tensor>(),
                             layer.get(), given.attr("layer_name").cast<std::string>(),
                             given.attr("keep_fp32").cast<bool>()});
    }
    shown_.resize(parameters_.size());
  }

  std::vector<libtorch::NamedParameter> parameters() override { return parameters_; }

  libtorch::Buffers buffers() override {
    const py::gil_scoped_acquire gil;
    libtorch::Buffers all;
    for (const auto& [name, buffer] : py::dict(buffers_()))
      all.insert(name.cast<std::string>(), buffer.cast<at::Tensor>());
    return all;
  }

  [[nodiscard]] const libtorch::Advice& advice() const override {
    static constexpr libtorch::Advice in_python{
        .not_gathered =
            "at stage 3 a view of a weight lasts only until its layer returns, or the weights change. "
            "Keep a clone(), or use it inside `with opt.gathered(module):`",
        .lost_with_optimizer = "keep a clone() of it. To go on using the model itself, call opt.close() on all ranks",
        .unscaled = "write opt.scale(loss).backward(), and use no GradScaler",
        .touched_gradient =
            "had its .grad assigned, as by another module's or optimizer's zero_grad(), while its "
            "gradient was in the optimizer. To drop gradients, call opt.zero_grad() on all ranks",
        .displaced = "as by .to(), .half() or an assignment to .data"};
    return in_python;
  }

  const at::Tensor* shown_gradient(zc::ParamId param) override {
    if (!has_gradient || !has_gradient(param)) return nullptr;
    const py::gil_scoped_acquire gil;
    const py::object shown = show_gradient_(param.index());
    return shown.is_none() ? nullptr : &(shown_[param.index()] = shown.cast<at::Tensor>());
  }

  [[noreturn]] void rethrow_in_backward() override {
    try {
      throw;
    } catch (const zc::Error&) {
      const py::gil_scoped_acquire gil;
      set_python_error();
      throw py::error_already_set();
    }
  }

 private:
  std::vector<std::shared_ptr<Layer>> layers_;
  std::vector<libtorch::NamedParameter> parameters_;
  py::function buffers_;
  py::function show_gradient_;
  std::vector<at::Tensor> shown_;
};

}  // namespace binding
