#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include <zerocore/torch/gradient_collector.hpp>
#include <zerocore/torch/torch_block.hpp>

namespace zerocore::detail::libtorch {

/// A module's time with one optimizer.
class Attachment {
 public:
  Attachment(const OptimizerRef& optimizer, c10::Stream stream, std::vector<Parameter> parameters)
      : binding_{optimizer, stream, std::move(parameters)} {}

  /// Takes the module's memory away. `blocks` has each unit's, or null.
  void bind(std::span<Block* const> blocks) {
    for (std::size_t index = 0; index < binding_.parameters.size(); ++index) {
      const ParamId param(index);
      binding_.parameters[index].bind(with_type(optimizer(), param, [](auto type) { return scalar_type(type); }),
                                      std::make_unique<GradientHook>(collector_, param));
    }
    for (std::size_t index = 0; index < blocks.size(); ++index) {
      const UnitId unit(index);
      const bool on_demand = blocks[index] != nullptr && !optimizer().resident(unit);
      on_demand ? connect(*blocks[index], calls_, unit) : optimizer().keep_gathered(unit);
    }
  }

  void weights_arrived(const Weights& weights) {
    for_each_bound(weights.unit(), [&](ParamId param, Parameter& parameter) {
      with_type(optimizer(), param, [&]<class T>(T) { parameter.arrive(weights.view<T>(param).data()); });
    });
  }

  void weights_left(UnitId unit) {
    for_each_bound(unit, [](ParamId, Parameter& parameter) { parameter.leave(); });
  }

  void weights_changing() {
    for (Parameter& parameter : binding_.parameters) parameter.outdate_graphs();
  }

  void backward(const at::Tensor& loss, bool retain_graph) {
    collector_.begin();
    try {
      binding_.require_stream();
      for (Parameter& parameter : binding_.parameters) parameter.require_untouched();
      const float scale = optimizer().loss_scale();
      (scale == 1 ? loss : loss * scale).backward({}, retain_graph);
      collector_.finish();
      calls_->release_all();  // those of an earlier failure, in a backward pass that did not come through here
    } catch (...) {
      collector_.abandon();
      calls_->release_all();
      throw;
    }
  }

  /// A meeting.
  void give_back_masters() {
    for (std::size_t index = 0; index < optimizer().manifest().unit_count(); ++index) {
      for_each_bound(UnitId(index), [&](ParamId param, Parameter& parameter) {
        std::vector<float> master = optimizer().read(param);
        parameter.unbind(at::from_blob(master.data(), {std::ssize(master)}));
      });
      optimizer().stop_keeping(UnitId(index));
    }
  }

  /// Gives the module the weights that this rank can get alone.
  void give_back_weights() noexcept {
    calls_->release_all();
    for (std::size_t index = 0; index < optimizer().manifest().unit_count(); ++index) {
      const UnitId unit(index);
      try {
        std::optional<Weights> weights;
        for_each_bound(unit, [&](ParamId, Parameter& parameter) {
          if (!parameter.is_present() && optimizer().ranks() == 1) weights = optimizer().gather(unit);
          parameter.is_present() ? parameter.unbind(parameter.tensor()) : parameter.abandon();
        });
      } catch (...) {
        for_each_bound(unit, [](ParamId, Parameter& parameter) { parameter.abandon(); });
      }
    }
  }

 private:
  [[nodiscard]] OptimizerBase& optimizer() const { return *binding_.optimizer; }

  template <class Visit>
  void for_each_bound(UnitId unit, const Visit& visit) {
    for (const ParamId param : optimizer().manifest().parameters(unit)) {
      if (Parameter& parameter = binding_.parameters[param.index()]; parameter.is_bound()) visit(param, parameter);
    }
  }

  Binding binding_;
  GradientCollector collector_{binding_};
  std::shared_ptr<BlockCalls> calls_ = std::make_shared<BlockCalls>(binding_);
};

}  // namespace zerocore::detail::libtorch
