#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <zerocore/calls/kept_weights.hpp>
#include <zerocore/engine/interfaces/adapter_access.hpp>

namespace zerocore::detail {

/// The engine, as the LibTorch adapter sees it.
class EngineAdapter final : public AdapterAccess {
 public:
  explicit EngineAdapter(Engine& engine) : engine_(engine) {}

  void set_hooks(AdapterHooks hooks) override { engine_.context_.adapter = std::move(hooks); }
  [[nodiscard]] Peers& peers() const override { return engine_.context_.peers; }
  [[nodiscard]] DataType precision() const override { return engine_.context_.formats.precision; }

  [[nodiscard]] bool needs_gather_at_each_use(UnitId unit) const override {
    return engine_.context_.settings.defer_update || engine_.weights_.is_sharded(unit);
  }

  [[nodiscard]] bool can_gather_alone(UnitId unit) const override {
    return peers().size() == 1 || (!engine_.weights_.is_sharded(unit) && !engine_.deferred_.owes_all_gather(unit));
  }

  bool pin(UnitId unit) override {
    if (engine_.weights_.is_pinned(unit)) return false;
    engine_.weights_.pin(unit);
    return true;
  }

  void unpin(UnitId unit) noexcept override { KeptWeights(engine_).unpin(unit); }

  [[nodiscard]] bool has_gradient(ParamId param) const override {
    return engine_.step_.present.contains(param.index());
  }

  void refuse_step(bool only_if_empty, const std::function<std::string()>& reason) override {
    std::string& refusal = only_if_empty ? engine_.step_.refusal_if_empty : engine_.step_.refusal;
    if (refusal.empty()) refusal = reason();
  }

  ZEROCORE_DETAIL_RARE void edit_masters(ParamId param, const std::function<void(std::span<float>)>& edit) override {
    const Manifest& manifest = engine_.context_.manifest;
    const auto values = std::make_shared<std::vector<float>>(to_size(manifest.size(param)));
    engine_.masters_.read(param, values);
    edit(*values);
    engine_.masters_.require_same_and_finite(param, *values,
                                             "the write in place to " + in_quotes(manifest.name(param)));
    engine_.masters_.write(param, *values);
  }

 private:
  Engine& engine_;
};

}  // namespace zerocore::detail
