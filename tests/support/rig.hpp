#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>

#include <zerocore/step_result.hpp>

#include "support/setup.hpp"

namespace zerocore {
class OptimizerBase;
class Weights;
class Gradients;
class Pass;
class PreparedStep;
}  // namespace zerocore

namespace harness {

/// How a gradient is handed over: added to what `view` shows, written over it, or through `add`.
enum class By { view, overwrite, add };

/// One rank's optimizer, of any composition, seen through floats in the host's memory. Its calls are the optimizer's.
/// Each of its handles owns the library's, which ends with the last copy.
class Rig {
 public:
  struct Weights {
    Rig* rig;
    std::shared_ptr<zc::Weights> handle;

    [[nodiscard]] Values values(std::size_t param) const;
    [[nodiscard]] const void* address(std::size_t param) const;
  };

  struct Gradients {
    Rig* rig;
    std::shared_ptr<zc::Gradients> handle;

    void give(std::size_t param, std::span<const float> gradient, By by = By::add) const;
    /// These two take a view, so the parameter then has a gradient.
    [[nodiscard]] Values values(std::size_t param) const;
    [[nodiscard]] void* address(std::size_t param) const;
    void mark_unused(std::size_t param) const;
    void commit() const;
  };

  struct Pass {
    Rig* rig;
    std::shared_ptr<zc::Pass> handle;

    [[nodiscard]] Gradients open(std::size_t unit) const;
    void finish() const;
  };

  struct PreparedStep {
    std::shared_ptr<zc::PreparedStep> handle;

    [[nodiscard]] const zc::StepResult& preview() const;
    zc::StepResult apply() const;
    zc::StepResult skip() const;
  };

  Rig(const Composition& composition, Description model) : arithmetic_(composition), model_(std::move(model)) {}
  Rig(const Rig&) = delete;
  Rig& operator=(const Rig&) = delete;
  virtual ~Rig() = default;

  virtual zc::OptimizerBase& optimizer() = 0;
  virtual void set_group(std::size_t index, const Group& group) = 0;

  [[nodiscard]] const Description& model() const { return model_; }
  [[nodiscard]] int rank();
  [[nodiscard]] int ranks();
  [[nodiscard]] float loss_scale();
  [[nodiscard]] zc::MemoryUsage memory();
  [[nodiscard]] std::int64_t step_count(std::size_t param);

  [[nodiscard]] Weights gather(std::size_t unit);
  [[nodiscard]] Pass begin_pass();
  zc::StepResult step(const zc::StepOptions& options = {});
  [[nodiscard]] PreparedStep prepare_step(const zc::StepOptions& options = {});
  zc::StepResult discard_gradients();
  void set_frozen(std::size_t param, bool frozen);
  [[nodiscard]] Values read(std::size_t param);
  void write(std::size_t param, std::span<const float> values);
  void barrier(std::optional<zc::Seconds> timeout = {});

  /// Gathers a parameter's unit for a moment.
  [[nodiscard]] Values weights(std::size_t param) { return gather(model_.tensors[param].unit).values(param); }
  /// A whole pass that gives one parameter a gradient.
  void give(std::size_t param, std::span<const float> gradient, By by = By::add);

 protected:
  // A device with a memory of its own overrides these three, with work in the order of the model's stream.

  /// Returns once the bytes have arrived.
  virtual void copy_out(std::span<std::byte> host, const void* device);
  /// It may take effect later, but `host` is valid only during the call.
  virtual void copy_in(void* device, std::span<const std::byte> host);
  /// Calls `use` on a copy of these bytes in the device's memory, which must outlast the work that `use` enqueues.
  virtual void lend(std::span<const std::byte> host, const std::function<void(const void*)>& use);

 private:
  template <class Visit>
  auto with_type(std::size_t param, const Visit& visit) const;
  Values fetch(std::size_t param, const void* device);

  Arithmetic arithmetic_;
  Description model_;
};

/// Runs `body` on each of the setup's ranks, with a fresh optimizer. A failed check names the composition and setup.
void run(const Composition& composition, const Description& model, const Setup& setup,
         const std::function<void(Rig&)>& body);

}  // namespace harness
