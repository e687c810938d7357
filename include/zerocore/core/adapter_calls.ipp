// Core's calls for the LibTorch adapter, and the Python package on top of it.
#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <zerocore/core/core.hpp>
#include <zerocore/engine/engine.hpp>

namespace zerocore::detail {

ZEROCORE_DETAIL_CORE void Core::set_hooks(AdapterHooks hooks) { engine_->context.adapter = std::move(hooks); }

ZEROCORE_DETAIL_CORE bool Core::needs_gather_at_each_use(UnitId unit) const {
  return engine_->context.settings.defer_update || engine_->weights.is_sharded(unit);
}

ZEROCORE_DETAIL_CORE bool Core::can_gather_alone(UnitId unit) const {
  return engine_->context.peers.size() == 1 ||
         (!engine_->weights.is_sharded(unit) && !engine_->deferred.owes_all_gather(unit));
}

ZEROCORE_DETAIL_CORE bool Core::has_gradient(ParamId param) const {
  return engine_->step.present.contains(param.index());
}

ZEROCORE_DETAIL_CORE void Core::refuse_step(bool only_if_empty, FunctionRef<std::string()> reason) {
  std::string& refusal = only_if_empty ? engine_->step.refusal_if_empty : engine_->step.refusal;
  if (refusal.empty()) refusal = reason();
}

ZEROCORE_DETAIL_RARE_CORE void Core::edit_masters(ParamId param, FunctionRef<void(std::span<float>)> edit) {
  const auto values = std::make_shared<std::vector<float>>(to_size(manifest().size(param)));
  engine_->masters.read(param, values);
  edit(*values);
  engine_->masters.write(param, *values, text("the write in place to ", Quoted{manifest().name(param)}));
}

ZEROCORE_DETAIL_CORE bool Core::has_committed() const { return engine_->step.committed; }
ZEROCORE_DETAIL_CORE bool Core::has_abandoned() const { return engine_->step.abandoned; }

ZEROCORE_DETAIL_RARE_CORE bool Core::serve_during(std::string_view call) {
  const ThreadGate::Call inside(gate());
  Rounds& rounds = engine_->agreement.rounds();
  const std::optional<RequestKind> awaited = rounds.awaited_from_outside();
  if (!awaited) return false;
  engine_->run(allowed::wait, call, [&] {
    *awaited == RequestKind::rendezvous ? void(engine_->agreement.rendezvous(call)) : rounds.serve_from_outside();
  });
  return true;
}

ZEROCORE_DETAIL_CORE void Core::enter_outside_collective(std::string_view call) {
  Agreement& agreement = engine_->agreement;
  agreement.is_bound() ? engine_->run(allowed::wait, call, [&] { agreement.leave_script(); })
                       : agreement.leave_script();
}

ZEROCORE_DETAIL_CORE void Core::leave_outside_collective() { engine_->agreement.rounds().leave_outside_collective(); }

}  // namespace zerocore::detail
