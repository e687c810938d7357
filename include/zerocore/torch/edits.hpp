#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <zerocore/engine/ranks/peers.hpp>
#include <zerocore/layout/layout.hpp>
#include <zerocore/torch/binding.hpp>
#include <zerocore/torch/former_values.hpp>

namespace zerocore::detail::libtorch {

/// Takes what the program has written to a module's weights into the masters, or refuses it on all ranks. Elements that
/// were left as they were keep their masters' extra bits. See AdapterHooks.
class Edits {
 public:
  explicit Edits(Binding& binding) : binding_(binding) {}

  [[nodiscard]] FormerValues& former_values() { return former_; }

  [[nodiscard]] bool pending() {
    if (const auto param = former_.find_write()) {
      refusal_ = binding_.parameters[*param].sentence(
          "was written through a view that was made before its optimizer, which does not reach it. "
          "Take the view afterwards, or clone() what is to be kept apart");
    }
    bool edited = false;
    for (Parameter& parameter : binding_.parameters) {
      if (!parameter.is_bound()) continue;
      if (parameter.is_displaced()) refusal_ = parameter.put_back();
      const auto* const autograd = torch::autograd::impl::get_autograd_meta(parameter.tensor());
      if (autograd != nullptr && autograd->grad_.defined()) refuse_own_gradient(parameter);
      if (parameter.memory().has_lost_track()) {
        refusal_ =
            parameter.sentence("could not be checked for writes, since LibTorch failed, so any write to it was undone");
      }
      parameter.memory().look_for_edits();
      edited = edited || parameter.memory().is_edited();
    }
    return edited || !refusal_.empty();
  }

  void settle() {
    Peers& peers = binding_.core().peers();
    const Awaiting awaiting{"compare its writes to the module with the others'"};
    const std::string refusal = peers.first_text(std::exchange(refusal_, {}), awaiting);
    if (!refusal.empty()) throw UsageError(refusal);

    BitSet edited(binding_.parameters.size());
    for (std::size_t index = 0; index < binding_.parameters.size(); ++index) {
      Parameter& parameter = binding_.parameters[index];
      if (parameter.is_bound() && parameter.memory().is_edited()) edited.insert(index);
    }
    peers.unite(edited, awaiting);
    std::string first_refusal;
    for (const ParamId param : edited.list<ParamId>()) {
      try {
        take(param);
      } catch (const UsageError& error) {
        binding_.parameters[param.index()].memory().end_edits(false);
        if (first_refusal.empty()) first_refusal = text(error.what(), ". That write was undone");
      }
    }
    if (!first_refusal.empty()) throw UsageError(first_refusal);
  }

 private:
  void take(ParamId param) {
    WeightMemory& memory = binding_.parameters[param.index()].memory();
    const Manifest& manifest = binding_.core().manifest();
    if (manifest.spec(param).part.parts > 1 || !manifest.owners(manifest.unit(param)).empty()) {
      binding_.parameters[param.index()].refuse(
          "was written in place, but no rank has all of it or some have none: give the optimizer's write() the whole");
    }
    if (binding_.core().layout().chunk_of(param).weight_packing.bits > 0) {
      binding_.parameters[param.index()].refuse(
          "was written in place, but under weight_bits it is only close to its master: use the optimizer's read() and "
          "write()");
    }
    const OrdinaryMode ordinary;
    binding_.core().edit_masters(param, [&](std::span<float> masters) {
      memory.apply_edits(at::from_blob(masters.data(), {std::ssize(masters)}));
    });
    memory.end_edits(true);
  }

  /// No pass has collected it, so the step would ignore it.
  void refuse_own_gradient(const Parameter& parameter) {
    if (!std::exchange(torch::autograd::impl::get_autograd_meta(parameter.tensor())->grad_, {})
             .to_dense()
             .any()
             .item<bool>())
      return;
    refusal_ = parameter.sentence(
        "was given a gradient outside a backward pass, which was dropped. "
        "Hand one over with a backward pass from (parameter * gradient).sum()");
  }

  Binding& binding_;
  FormerValues former_;
  std::string refusal_;
};

}  // namespace zerocore::detail::libtorch
