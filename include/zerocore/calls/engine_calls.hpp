#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <new>
#include <string>
#include <utility>

#include <zerocore/calls/engine_adapter.hpp>
#include <zerocore/calls/engine_state.hpp>
#include <zerocore/engine/flow/first_values.hpp>
#include <zerocore/engine/flow/warm_up.hpp>

namespace zerocore::detail {

/// Checks each call from outside, and hands it to the engine's parts.
class EngineCalls final : public Engine {
 public:
  using Engine::Engine;

  /// The end of construction, on all ranks: checks that they agree, connects them, and fills the state.
  ZEROCORE_DETAIL_RARE void start(ModelHooks hooks, const char* remedy) {
    run([&] {
      context_.peers.require_same(
          [&](Fingerprint& fingerprint) {
            add_construction(fingerprint, context_);
            add_step_settings(fingerprint, context_.policies, context_.manifest, progress_.frozen);
          },
          remedy);
      agreement_.rounds().join_family();
      context_.splits.connect();
      warm_up_links(context_);
      context_.peers.together("construct its optimizer", [&] { mover_.settle(); });
      homes_.connect();
      FirstValues(context_, shards_, windows_, hooks.initialize).fill(weights_);
      homes_.require_sound();
    });
    model_ = std::move(hooks);
  }

  StateAccess& state_access() override { return state_; }
  AdapterAccess& adapter_access() override { return adapter_; }

  [[nodiscard]] const Manifest& manifest() const override { return context_.manifest; }
  [[nodiscard]] int rank() const override { return context_.peers.rank(); }
  [[nodiscard]] int ranks() const override { return context_.peers.size(); }
  [[nodiscard]] Composition& policies() const override { return context_.policies; }
  ThreadGate& gate() override { return context_.gate; }
  [[nodiscard]] MemoryUsage memory() const override { return context_.allocator.usage(); }
  [[nodiscard]] Memory device_memory() const override { return context_.streams.device_memory(); }
  [[nodiscard]] float loss_scale() const override { return step_.loss_scale; }
  [[nodiscard]] bool resident(UnitId unit) const override { return !weights_.is_sharded(checked(unit)); }

  [[nodiscard]] bool frozen(ParamId param) const override {
    return !manifest().spec(param).trainable || progress_.frozen.contains(param.index());
  }

  [[nodiscard]] std::int64_t step_count(ParamId param) const override {
    return manifest().spec(param).trainable ? progress_.steps[param.index()] : 0;
  }

  Weights gather(UnitId unit) override { return KeptWeights(*this).gather(unit); }

  void keep_gathered(UnitId unit) override {
    const ThreadGate::Call inside(context_.gate);
    KeptWeights(*this).pin(unit);
    if (std::ranges::count(kept_, unit) == 0) kept_.push_back(unit);
  }

  void stop_keeping(UnitId unit) override {
    const ThreadGate::Call inside(context_.gate);
    if (std::erase(kept_, unit) > 0) KeptWeights(*this).unpin(unit);
  }

  ZEROCORE_DETAIL_RARE void set_frozen(const char* call, ParamId param, bool freezing) override {
    if (!manifest().spec(param).trainable) {
      if (freezing) return;
      throw UsageError("parameter " + quoted_name(param) +
                       " has trainable = false, so it cannot be unfrozen: declare it trainable, and freeze() it until "
                       "it is to train");
    }
    run([&] {
      require_not_prepared(call);
      require_no_pass(call);
      if (step_.committed) throw UsageError(text(call, " was called with gradients pending: step() first"));
      freezing ? progress_.frozen.insert(param.index()) : progress_.frozen.erase(param.index());
    });
  }

  ZEROCORE_DETAIL_RARE std::vector<float> read(ParamId param) override {
    return read_collectively("read(" + quoted_name(param) + ")", param, [&](const Values& values) {
      agreement_.settle_edits();
      masters_.read(param, values);
    });
  }

  ZEROCORE_DETAIL_RARE std::vector<float> read_moment(ParamId param, std::string_view name) override {
    const std::string call = "read_moment(" + quoted_name(param) + ", " + in_quotes(name) + ")";
    const std::span<const Moment> moments = context_.moments(context_.layout.chunk_of(param));
    const auto found = std::ranges::find(moments, name, &Moment::name);
    if (found == moments.end()) {
      std::string names;
      for (const Moment& moment : moments) names += (names.empty() ? "" : ", ") + in_quotes(moment.name);
      throw UsageError(text(call, " names no moment of that parameter: it has ", names.empty() ? "none" : names));
    }
    const StateField field{static_cast<int>(found - moments.begin())};
    return read_collectively(call, param, [&](const Values& values) { masters_.read(param, values, field); });
  }

  ZEROCORE_DETAIL_RARE std::vector<float> read_gradient(ParamId param) override {
    const std::string call = "read_gradient(" + quoted_name(param) + ")";
    const ThreadGate::Call inside(context_.gate);
    const auto require_gradient = [&] {
      if (!stepper_.is_prepared()) throw UsageError(call + " must come between prepare_step() and apply() or skip()");
      if (!stepper_.needs_verdict())
        throw UsageError(call + " was called in a step that overflowed or was discarded: see its preview()");
    };
    run(require_gradient);
    return read_collectively(call, param, [&](const Values& values) {
      if (!step_.present.contains(param.index())) return values->clear();
      masters_.read_gradient(param, values, sums_.type_of(context_.layout.locate(param).chunk), stepper_.unscale());
    });
  }

  ZEROCORE_DETAIL_RARE void use_average(bool using_average) override {
    const char* const call = using_average ? "use_average(true)" : "use_average(false)";
    if (!context_.formats.averages) throw UsageError(text(call, " needs a moving average: set Options::average_decay"));
    const auto change = [&] {
      require_not_prepared(call);
      require_no_pass(call);
      require_no_weights(call);
      rendezvous_between_steps(call);
      average_.use(using_average);
      homes_.require_sound();
    };
    KeptWeights(*this).changing([&] { run(change); });
  }

  ZEROCORE_DETAIL_RARE void write(ParamId param, std::span<const float> values) override {
    const std::string call = "write(" + quoted_name(param) + ")";
    if (std::ssize(values) != manifest().whole_size(param)) {
      throw UsageError(
          text(call, " was given ", values.size(), " values for ", manifest().whole_size(param), " elements"));
    }
    const auto change = [&] {
      require_at_rest(call);
      rendezvous_between_steps(call);
      masters_.require_same_and_finite(param, values, call);
      masters_.write(param, values);
    };
    KeptWeights(*this).changing([&] { run(change); });
  }

  ZEROCORE_DETAIL_RARE void sleep(const SleepOptions& options) override {
    const char* const call = options.keep_weights ? "sleep({.keep_weights = true})" : "sleep()";
    const auto change = [&] {
      require_not_prepared(call);
      require_no_pass(call);
      require_no_weights(call);
      rendezvous_between_steps(call);
      sleeper_.begin(options.keep_weights);
    };
    KeptWeights(*this).changing([&] { run(change); });
  }

  ZEROCORE_DETAIL_RARE void wake() override {
    if (!asleep()) return;
    const auto change = [&] {
      require_no_weights("wake()");
      agreement_.rendezvous("wake()");
      sleeper_.end();
    };
    KeptWeights(*this).changing([&] { run(change, SleepState::asleep); });
  }

  [[nodiscard]] bool asleep() const override { return context_.sleep_state != SleepState::awake; }

  ZEROCORE_DETAIL_RARE void barrier(std::optional<Seconds> timeout) override {
    const ThreadGate::Call inside(context_.gate);
    const Peers::ScopedTimeout limit(context_.peers, timeout);
    run([&] { agreement_.rendezvous("barrier()"); }, SleepState::asleep);
  }

  ZEROCORE_DETAIL_RARE void forget_model() noexcept override {
    const ThreadGate::Call inside(context_.gate, {});
    if (model_.detaching) model_.detaching();
    for (const UnitId unit : std::exchange(kept_, {})) KeptWeights(*this).unpin(unit);
    model_ = {};
    context_.adapter = {};
  }

  void acquire(UnitId unit) override {
    const auto fetch = [this, known = own(unit)] {
      agreement_.gather(known);
      weights_.acquire(known);
    };
    run(fetch, SleepState::asleep_with_weights);
  }

  [[nodiscard]] const std::byte* address(UnitId unit, ParamId param, DataType type) const override {
    require_in_unit(param, unit);
    require_type(param, type);
    return weights_.address(param);
  }

  void release(UnitId unit) noexcept override {
    if (model_.weights_left && weights_.is_only_handle(unit)) model_.weights_left(unit);
    without_throwing([&] { weights_.release(unit); });
  }

  void begin_pass() override {
    run([&] {
      require_not_prepared("begin_pass()");
      require_own_weights("begin_pass()");
      ++open_passes_;
    });
  }

  void finish_pass() override {
    run([&] {
      sums_.finish_reductions();
      --open_passes_;
    });
  }

  void drop_pass() noexcept override {
    step_.abandoned = true;
    --open_passes_;
  }

  std::shared_ptr<OpenGradients> open(UnitId unit) override {
    return run([this, known = own(unit)] {
      auto opened = std::make_shared<OpenGradients>(gradients_.open(known));
      ++open_gradients_;
      return opened;
    });
  }

  std::byte* view(OpenGradients& opened, ParamId param, DataType type) override {
    require_gradient(opened, param, type);
    return run([&] { return gradients_.view(opened, param); });
  }

  void add(OpenGradients& opened, std::span<const GivenGradient> given) override {
    for (const auto& [param, data, size, type] : given) {
      require_gradient(opened, param, type);
      if (size == context_.layout.size(param)) continue;
      throw UsageError(text("parameter ", quoted_name(param), " has ", context_.layout.size(param),
                            " elements, but add() was given ", size,
                            ": pass its whole gradient, or this rank's tensor-parallel part"));
    }
    run([&] {
      for (const GivenGradient& gradient : given) {
        if (gradient.size == 0 || context_.streams.can_read(gradient.data)) continue;
        throw UsageError("add() was given a gradient for " + quoted_name(gradient.param) +
                         " that is not in the memory of the optimizer's GPU: copy it there, or write it into view()");
      }
      gradients_.add(opened, given);
    });
  }

  void mark_unused(OpenGradients& opened, ParamId param) override {
    require_in_unit(param, opened.unit);
    run([&] { gradients_.mark_unused(opened, param); });
  }

  void commit(OpenGradients& opened) override {
    run([&] {
      agreement_.commit(opened);
      close(opened);
    });
  }

  void drop(OpenGradients& opened) noexcept override {
    without_throwing([&] { gradients_.drop(opened); });
    close(opened);
  }

  ZEROCORE_DETAIL_RARE StepResult prepare_step(const char* call, const StepOptions& options, bool discarding,
                                               bool in_halves) override {
    return run([&] {
      require_at_rest(call);
      stepper_.prepare(options, discarding, in_halves);
      return StepResult(stepper_.record());
    });
  }

  [[nodiscard]] bool is_prepared() const override { return stepper_.is_prepared(); }

  ZEROCORE_DETAIL_RARE StepResult conclude_step(const char* call, bool vetoing) override {
    require_no_weights(call);
    const auto act = [&] { return run([&] { return stepper_.conclude(vetoing); }); };
    return stepper_.needs_verdict() ? KeptWeights(*this).changing(act) : act();
  }

  [[nodiscard]] double partial_norm() const override { return stepper_.partial_norm(); }
  void set_grad_norm(double norm) override { stepper_.set_grad_norm(norm); }

 private:
  using Values = std::shared_ptr<std::vector<float>>;

  /// Finds room for a whole parameter before the collective call, so that a rank which has none fails before the others
  /// wait for it.
  ZEROCORE_DETAIL_RARE std::vector<float> read_collectively(const std::string& call, ParamId param,
                                                            const std::function<void(const Values&)>& fill) {
    const auto values = std::make_shared<std::vector<float>>();
    try {
      values->resize(to_size(manifest().whole_size(param)));
    } catch (const std::bad_alloc&) {
      throw context_.allocator.shortage(Memory::host, 4 * manifest().whole_size(param), "the result of " + call);
    }
    run([&] {
      agreement_.rendezvous(call);
      fill(values);
    });
    return std::move(*values);
  }

  [[nodiscard]] UnitId checked(UnitId unit) const {
    static_cast<void>(manifest().name(unit));
    return unit;
  }

  [[nodiscard]] UnitId own(UnitId unit) const {
    if (manifest().lives_on(unit, rank())) return unit;
    throw UsageError(text("unit ", in_quotes(manifest().name(unit)), " does not live on rank ", rank(),
                          ", so it cannot be gathered or opened there: ask holds() first, or use read()"));
  }

  [[nodiscard]] std::string quoted_name(ParamId param) const { return in_quotes(manifest().name(param)); }

  void require_in_unit(ParamId param, UnitId unit) const {
    if (manifest().unit(param) == unit) return;
    throw UsageError(text("parameter ", quoted_name(param), " belongs to unit ",
                          in_quotes(manifest().name(manifest().unit(param))), ", but this handle is for unit ",
                          in_quotes(manifest().name(unit)), ": gather or open the parameter's own unit"));
  }

  void require_type(ParamId param, DataType type) const {
    const DataType actual = context_.layout.chunk(context_.layout.locate(param).chunk).type;
    if (type == actual) return;
    throw UsageError(text("parameter ", quoted_name(param), " has the type ", name_of(actual),
                          manifest().spec(param).keep_fp32 ? " (keep_fp32)" : "", ", but was used as ", name_of(type),
                          ": change the type in view() or add()"));
  }

  void require_gradient(const OpenGradients& opened, ParamId param, DataType type) const {
    require_in_unit(param, opened.unit);
    if (!manifest().spec(param).trainable) {
      throw UsageError("parameter " + quoted_name(param) +
                       " has trainable = false, so it has no gradient; use freeze() for one that may train later");
    }
    require_type(param, type);
  }

  void close(OpenGradients& opened) noexcept {
    opened.parts.clear();
    --open_gradients_;
  }

  EngineState state_{*this};
  EngineAdapter adapter_{*this};
};

}  // namespace zerocore::detail
