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
#include <zerocore/torch/scaled_loss.hpp>
#include <zerocore/torch/torch_block.hpp>

namespace zerocore::detail::libtorch {

/// This rank's part of a whole parameter's values.
inline std::vector<float> own_part(const Manifest& manifest, ParamId param, std::vector<float> whole) {
  const TensorPart& part = manifest.spec(param).part;
  if (part.parts == 1 || whole.empty()) return whole;
  std::vector<float> own(to_size(manifest.size(param)));
  interleaving(manifest, param).extract(part.index, 0, own, whole.data());
  return own;
}

/// A module's time with one optimizer.
class Attachment {
 public:
  Attachment(const OptimizerRef& optimizer, Frontend& module, c10::Stream stream, std::vector<Parameter> parameters)
      : binding_{optimizer, module, stream, std::move(parameters)} {}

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
                     [this, param] { binding_.in_backward([&] { collector_->collect(param); }); },
                     {[this, param] { note_touched_gradient(param); },
                      [this, param] { return binding_.module.shown_gradient(param); }});
      former.release_if_unseen(storage);
    }
    former.begin();
    for (std::size_t index = 0; index < blocks.size(); ++index) {
      on_demand_.push_back(blocks[index] != nullptr && optimizer().holds(UnitId(index)) &&
                           binding_.core().needs_gather_at_each_use(UnitId(index)));
    }
    for (std::size_t index = 0; index < blocks.size(); ++index) {
      const UnitId unit(index);
      if (!optimizer().holds(unit)) {
        for_each_bound(unit, [](ParamId, Parameter& parameter) { parameter.leave_to_other_ranks(); });
      } else {
        on_demand_[index] ? connect(*blocks[index], calls_, unit) : optimizer().keep_gathered(unit);
      }
    }
    if (std::ranges::count(on_demand_, true) > 0) calls_->observe_nodes();
  }

  [[nodiscard]] OptimizerBase& optimizer() const { return *binding_.optimizer; }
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
    collector_->begin();
    binding_.thread = ActingFor::caller();
    const auto pass = std::make_shared<RunningPass>();
    try {
      const c10::DebugInfoGuard running(RunningPass::kind(), pass);
      const float scale = optimizer().loss_scale();
      (scale == 1 ? loss : loss * scale).backward({}, retain_graph);
      collector_->finish();
      calls_->release_all();  // those of an earlier failure, in a backward pass that did not come through here
    } catch (...) {
      collector_->abandon();
      calls_->release_all();
      BlockCalls::release_after_failure(pass.get());
      throw;
    }
  }

  [[nodiscard]] at::Tensor scale(const at::Tensor& loss) {
    binding_.thread = ActingFor::caller();
    const float factor = optimizer().loss_scale();
    // The product of a 16-bit loss would overflow before the gradients do.
    at::Tensor scaled = (loss.element_size() == 2 ? loss.to(at::kFloat) : loss) * factor;
    if (scaled.grad_fn())
      scaled.grad_fn()->add_tensor_pre_hook(std::make_unique<ScaledLoss>(collector_, binding_, factor));
    return scaled;
  }

  /// Collective.
  void give_back_masters() {
    for (std::size_t index = 0; index < optimizer().manifest().unit_count(); ++index) {
      for_each_bound(UnitId(index), [&](ParamId param, Parameter& parameter) {
        std::vector<float> master = own_part(optimizer().manifest(), param, optimizer().read(param));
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
          if (!parameter.memory().is_present() && optimizer().holds(unit) && binding_.core().can_gather_alone(unit))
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
  void note_touched_gradient(ParamId param) {
    if (!binding_.core().has_gradient(param)) return;
    binding_.core().refuse_step(
        false, [&] { return binding_.parameters[param.index()].sentence(binding_.module.advice().touched_gradient); });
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
  std::shared_ptr<GradientCollector> collector_ = std::make_shared<GradientCollector>(binding_);
  std::shared_ptr<BlockCalls> calls_ = std::make_shared<BlockCalls>(binding_);
};

}  // namespace zerocore::detail::libtorch
