#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include <zerocore/torch/edits.hpp>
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
    FormerValues& former = edits_.former_values();
    for (std::size_t index = 0; index < binding_.parameters.size(); ++index) {
      former.remember(index, binding_.parameters[index].tensor());
    }
    for (std::size_t index = 0; index < binding_.parameters.size(); ++index) {
      const ParamId param(index);
      Parameter& parameter = binding_.parameters[index];
      const c10::StorageImpl* storage = parameter.tensor().storage().unsafeGetStorageImpl();
      parameter.bind(with_type(optimizer(), param, [](auto type) { return scalar_type(type); }),
                     std::make_unique<GradientHook>(collector_, param),
                     [this, param] { note_touched_gradient(param); });
      former.release_if_unseen(storage);
    }
    former.begin();
    for (std::size_t index = 0; index < blocks.size(); ++index) {
      on_demand_.push_back(blocks[index] != nullptr && binding_.core().needs_gather_at_each_use(UnitId(index)));
    }
    for (std::size_t index = 0; index < blocks.size(); ++index) {
      on_demand_[index] ? connect(*blocks[index], calls_, UnitId(index)) : optimizer().keep_gathered(UnitId(index));
    }
    if (std::ranges::count(on_demand_, true) > 0) calls_->observe_nodes();
  }

  [[nodiscard]] Edits& edits() { return edits_; }

  void weights_arrived(const Weights& weights) {
    for_each_bound(weights.unit(), [&](ParamId param, Parameter& parameter) {
      with_type(optimizer(), param, [&]<class T>(T) { parameter.memory().arrive(weights.view<T>(param).data()); });
    });
  }

  void weights_left(UnitId unit) {
    for_each_bound(unit, [&](ParamId, Parameter& parameter) { parameter.leave(!on_demand_[unit.index()]); });
  }

  void weights_changing() {
    calls_->forget_calls();
    for (Parameter& parameter : binding_.parameters) parameter.outdate_graphs();
  }

  void backward(const at::Tensor& loss, bool retain_graph) {
    collector_.begin();
    binding_.thread = ActingFor::caller();
    const auto pass = std::make_shared<RunningPass>();
    try {
      const c10::DebugInfoGuard running(RunningPass::kind(), pass);
      binding_.require_stream();
      for (Parameter& parameter : binding_.parameters) parameter.require_fit_to_train();
      const float scale = optimizer().loss_scale();
      (scale == 1 ? loss : loss * scale).backward({}, retain_graph);
      collector_.finish();
      calls_->release_all();  // those of an earlier failure, in a backward pass that did not come through here
    } catch (...) {
      collector_.abandon();
      calls_->release_all();
      BlockCalls::release_after_failure(pass.get());
      throw;
    }
  }

  /// Collective.
  void give_back_masters() {
    for (std::size_t index = 0; index < optimizer().manifest().unit_count(); ++index) {
      for_each_bound(UnitId(index), [&](ParamId param, Parameter& parameter) {
        std::vector<float> master = optimizer().read(param);
        parameter.unbind(at::from_blob(master.data(), {std::ssize(master)}));
      });
      optimizer().stop_keeping(UnitId(index));
    }
    calls_->forget_calls();
  }

  /// Gives the module the weights that this rank can get alone.
  void give_back_weights() noexcept {
    calls_->release_all();
    for (std::size_t index = 0; index < optimizer().manifest().unit_count(); ++index) {
      const UnitId unit(index);
      try {
        std::optional<Weights> weights;
        for_each_bound(unit, [&](ParamId, Parameter& parameter) {
          if (!parameter.memory().is_present() && binding_.core().can_gather_alone(unit))
            weights = optimizer().gather(unit);
          parameter.memory().is_present() ? parameter.unbind(parameter.tensor()) : parameter.abandon();
        });
      } catch (...) {
        for_each_bound(unit, [](ParamId, Parameter& parameter) { parameter.abandon(); });
      }
    }
    calls_->forget_calls();
  }

 private:
  [[nodiscard]] OptimizerBase& optimizer() const { return *binding_.optimizer; }

  void note_touched_gradient(ParamId param) {
    if (!binding_.core().has_gradient(param)) return;
    binding_.core().refuse_step(false, [&] {
      return binding_.parameters[param.index()].sentence(
          "had zero_grad() or mutable_grad() called on it after model.backward(), but its gradient is in the "
          "optimizer by then. To drop gradients, call the optimizer's discard_gradients() on all ranks");
    });
  }

  template <class Visit>
  void for_each_bound(UnitId unit, const Visit& visit) {
    for (const ParamId param : optimizer().manifest().parameters(unit)) {
      if (Parameter& parameter = binding_.parameters[param.index()]; parameter.is_bound()) visit(param, parameter);
    }
  }

  Binding binding_;
  std::vector<bool> on_demand_;  ///< For each unit.
  Edits edits_{binding_};
  GradientCollector collector_{binding_};
  std::shared_ptr<BlockCalls> calls_ = std::make_shared<BlockCalls>(binding_);
};

}  // namespace zerocore::detail::libtorch
