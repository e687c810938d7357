// Core's calls that gather, read and change weights.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include <zerocore/core/core.hpp>
#include <zerocore/engine/argument_checks.hpp>
#include <zerocore/engine/engine.hpp>
#include <zerocore/handles/weights.hpp>

namespace zerocore::detail {

ZEROCORE_DETAIL_CORE bool Core::resident(UnitId unit) const {
  static_cast<void>(manifest().name(unit));  // checks the id
  return !engine_->weights.is_sharded(unit);
}

ZEROCORE_DETAIL_CORE Weights Core::gather(UnitId unit) {
  const ThreadGate::Call inside(gate());
  Weights weights(shared_from_this(), unit);
  if (engine_->hooks.weights_arrived && engine_->weights.is_only_handle(unit))
    engine_->hooks.weights_arrived(engine_->hooks.model, weights);
  return weights;
}

ZEROCORE_DETAIL_CORE void Core::acquire(UnitId unit) {
  require_own_unit(engine_->context, unit);
  engine_->run(allowed::gather, "gather()", [&] {
    engine_->agreement.gather(unit);
    engine_->weights.acquire(unit);
  });
}

ZEROCORE_DETAIL_CORE const std::byte* Core::address(UnitId unit, ParamId param, DataType type) const {
  require_in_unit(manifest(), param, unit);
  require_type(engine_->context, param, type);
  return engine_->weights.address(param);
}

ZEROCORE_DETAIL_CORE void Core::release(UnitId unit) noexcept {
  if (engine_->hooks.weights_left && engine_->weights.is_only_handle(unit))
    engine_->hooks.weights_left(engine_->hooks.model, unit);
  engine_->without_throwing([&] { engine_->weights.release(unit); });
}

ZEROCORE_DETAIL_CORE void Core::keep_gathered(UnitId unit) {
  const ThreadGate::Call inside(gate());
  pin(gather(unit).unit());
  if (std::ranges::count(engine_->kept, unit) == 0) engine_->kept.push_back(unit);
}

ZEROCORE_DETAIL_CORE void Core::stop_keeping(UnitId unit) {
  const ThreadGate::Call inside(gate());
  if (std::erase(engine_->kept, unit) > 0) unpin(unit);
}

ZEROCORE_DETAIL_CORE bool Core::pin(UnitId unit) { return engine_->weights.pin(unit); }

ZEROCORE_DETAIL_CORE void Core::unpin(UnitId unit) noexcept {
  if (engine_->weights.pin_to_handle(unit)) release(unit);
}

ZEROCORE_DETAIL_RARE_CORE void Core::changing_weights(Work change) {
  const ThreadGate::Call inside(gate());
  if (engine_->hooks.weights_changing) engine_->hooks.weights_changing(engine_->hooks.model);
  for (const UnitId unit : engine_->kept) unpin(unit);
  const auto keep_again = [&] {
    if (engine_->context.life.state() == State::asleep) return;
    for (const UnitId unit : engine_->kept) pin(gather(unit).unit());
  };
  try {
    change();
  } catch (...) {
    // An optimizer that is broken or partly loaded refuses to gather, and the first error says why.
    engine_->without_throwing(keep_again);
    throw;
  }
  keep_again();
}

/// Finds room for a whole parameter before the collective call, so that a rank which has none fails before the others
/// wait for it.
ZEROCORE_DETAIL_RARE inline std::vector<float> read_whole(Engine& engine, const std::string& call, ParamId param,
                                                          FunctionRef<void(const Masters::Values&)> fill) {
  const std::int64_t size = engine.context.manifest.whole_size(param);
  const auto values = std::make_shared<std::vector<float>>();
  try {
    values->resize(to_size(size));
  } catch (const std::bad_alloc&) {
    throw engine.context.allocator.shortage(Memory::host, 4 * size, "the result of " + call);
  }
  engine.run(allowed::work, call, [&] {
    engine.agreement.rendezvous(call);
    fill(values);
  });
  return std::move(*values);
}

ZEROCORE_DETAIL_RARE_CORE std::vector<float> Core::read(ParamId param) { return read_field(param, {}); }

ZEROCORE_DETAIL_RARE_CORE std::vector<float> Core::read_field(ParamId param, StateField field) {
  return read_whole(*engine_, text("read(", Quoted{manifest().name(param)}, ")"), param, [&](const auto& values) {
    engine_->agreement.settle_edits();
    engine_->masters.read(param, values, field);
  });
}

ZEROCORE_DETAIL_RARE_CORE std::vector<float> Core::read_moment(ParamId param, std::string_view name) {
  const std::string call = text("read_moment(", Quoted{manifest().name(param)}, ", ", Quoted{name}, ")");
  if (!name.empty() && name == row_moment(param)) {
    std::vector<float> rows;
    collectively(call, Purpose::other, [&] { rows = read_row_moment(param, true); });
    return rows;
  }
  std::string others;
  StateField field{0};
  for (const Moment& moment : engine_->context.moments(engine_->context.layout.chunk_of(param))) {
    if (moment.name == name)
      return read_whole(*engine_, call, param, [&](const auto& all) { engine_->masters.read(param, all, field); });
    others += text(field.moment++ == 0 ? "" : ", ", Quoted{moment.name});
  }
  if (!row_moment(param).empty()) others += text(others.empty() ? "" : ", ", Quoted{row_moment(param)});
  fail<UsageError>(call, " names no moment of that parameter: it has ", others.empty() ? "none" : others.c_str());
}

ZEROCORE_DETAIL_RARE_CORE std::vector<float> Core::read_gradient(ParamId param) {
  Engine& e = *engine_;
  const std::string call = text("read_gradient(", Quoted{manifest().name(param)}, ")");
  const ThreadGate::Call inside(gate());
  e.run(allowed::work, call, [&] {
    if (!e.stepper.is_prepared()) fail<UsageError>(call, " must come between prepare_step() and apply() or skip()");
    if (!e.stepper.needs_verdict())
      fail<UsageError>(call, " was called in a step that overflowed or was discarded: see its preview()");
  });
  return read_whole(e, call, param, [&](const Masters::Values& values) {
    if (!e.step.present.contains(param.index())) return values->clear();
    e.masters.read_gradient(param, values, e.sums.type_of(e.context.layout.locate(param).chunk), e.stepper.unscale());
  });
}

ZEROCORE_DETAIL_RARE_CORE void Core::change_between_steps(const CallKind& kind, std::string_view call, Work change) {
  changing_weights([&] {
    engine_->run(kind, call, [&] {
      engine_->meet_between_steps(call);
      change();
    });
  });
}

ZEROCORE_DETAIL_RARE_CORE void Core::write(ParamId param, std::span<const float> values) {
  write_field(param, {}, values);
}

ZEROCORE_DETAIL_RARE_CORE void Core::write_field(ParamId param, StateField field, std::span<const float> values) {
  const std::string call = text("write(", Quoted{manifest().name(param)}, ")");
  if (std::ssize(values) != manifest().whole_size(param))
    fail<UsageError>(call, " was given ", values.size(), " values for ", manifest().whole_size(param), " elements");
  change_between_steps(allowed::change, call, [&] { engine_->masters.write(param, values, call, field); });
}

ZEROCORE_DETAIL_RARE_CORE void Core::use_average(bool using_average) {
  const char* const call = using_average ? "use_average(true)" : "use_average(false)";
  if (!engine_->context.formats.averages) fail<UsageError>(call, " needs a moving average: set Options::average_decay");
  change_between_steps(allowed::set_aside, call, [&] {
    engine_->average.use(using_average);
    engine_->homes.require_sound();
  });
}

ZEROCORE_DETAIL_RARE_CORE void Core::sleep(const SleepOptions& options) {
  const char* const call = options.keep_weights ? "sleep({.keep_weights = true})" : "sleep()";
  change_between_steps(allowed::set_aside, call, [&] { engine_->sleep.begin(options.keep_weights); });
}

ZEROCORE_DETAIL_RARE_CORE void Core::wake() {
  if (!asleep()) return;
  changing_weights([&] {
    engine_->run(allowed::wake, "wake()", [&] {
      engine_->agreement.rendezvous("wake()");
      engine_->sleep.end();
    });
  });
}

ZEROCORE_DETAIL_CORE bool Core::asleep() const { return engine_->context.life.is_asleep(); }

}  // namespace zerocore::detail
