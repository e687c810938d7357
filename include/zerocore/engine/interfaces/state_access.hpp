#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include <zerocore/engine/binding/arithmetic.hpp>
#include <zerocore/engine/binding/composition.hpp>
#include <zerocore/engine/interfaces/adapter_access.hpp>
#include <zerocore/engine/ranks/peers.hpp>
#include <zerocore/engine/state/step_state.hpp>

namespace zerocore::detail {

/// What a collective call is going to do with the state. It decides what must be true when the call is made.
enum class Purpose {
  other,         ///< Nothing. It may come at any time.
  read_weights,  ///< The masters first take in what the framework has written to the weights.
  save,          ///< No gradients may be pending, and all ranks must hold the same settings.
  overwrite,     ///< No gradients may be pending, and no handle may be live.
  restore,       ///< As `overwrite`, and it is allowed after a load that failed half-way.
};

/// All that checkpoints and traces see of the engine: a description of the state, and this rank's share of it in fp32.
class StateAccess {
 public:
  using Work = std::function<void()>;

  virtual ~StateAccess() = default;

  [[nodiscard]] virtual const Manifest& manifest() const = 0;
  [[nodiscard]] virtual const Layout& layout() const = 0;
  [[nodiscard]] virtual const Formats& formats() const = 0;
  [[nodiscard]] virtual std::span<const Moment> moments(const Chunk& chunk) const = 0;
  [[nodiscard]] virtual Composition& policies() const = 0;
  [[nodiscard]] virtual Progress& progress() = 0;
  [[nodiscard]] virtual Peers& peers() const = 0;
  [[nodiscard]] virtual Seconds timeout() const = 0;
  [[nodiscard]] virtual std::vector<ModelBuffer> model_buffers() const = 0;
  [[nodiscard]] virtual OutOfMemory host_shortage(std::int64_t bytes, const std::string& purpose) const = 0;

  /// Waits until all ranks have made this call, and then does the work. All that follows may be used only in there.
  virtual void collectively(const std::string& call, Purpose purpose, const Work& work) = 0;
  /// More work of a collective call, for which the ranks have waited already.
  virtual void proceed(const Work& work) = 0;
  /// Goes round the calls that overwrite weights, and tells the model of them.
  virtual void changing_weights(const Work& work) = 0;

  /// `first` counts from the start of the parameter. See Windows for the ranges that are allowed.
  virtual void read(const Piece& piece, StateField field, std::int64_t first, std::span<float> values) = 0;
  /// Throws if this rank's disk has failed, so that what was read is wrong; with `on_all_ranks`, if any rank's has.
  virtual void require_sound(bool on_all_ranks) = 0;

  /// Has every rank overwrite its share, and spreads the new weights. If any rank fails, the state counts as partly
  /// loaded on all.
  virtual void replace(const std::string& call, const Work& overwrite) = 0;
  /// These two are for use in `replace`. The second is for masters that have no history: see Windows::start_from.
  virtual void write(const Piece& piece, StateField field, std::int64_t first, std::span<float> values) = 0;
  virtual void start_from(const Piece& piece, std::int64_t first, std::span<float> values) = 0;
  /// Forgets what has happened since the last step, and takes the scaler's scale anew.
  virtual void restart_step() = 0;
  /// The call that failed with the state partly replaced. It is empty if none has.
  [[nodiscard]] virtual const std::string& partly_loaded_by() const = 0;
};

}  // namespace zerocore::detail
