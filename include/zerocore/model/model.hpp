#pragma once

#include <cstdint>
#include <span>

#include <zerocore/model/manifest.hpp>

namespace zerocore {

class OptimizerRef;
class Weights;

/// How the optimizer talks to a model. By default it calls members of the same names; specialise this for a type that
/// cannot be edited. The first two functions are required.
template <class M>
struct ModelTraits {
  /// For the optimizer. A specialisation does not have it.
  using CallsMembers = void;

  /// Registers the model's units and parameters. All ranks must register the same.
  static auto describe(M& model, Manifest& manifest) requires requires { model.describe(manifest); }
  { model.describe(manifest); }

  /// Fills elements [offset, offset + out.size()) of a parameter. Each element is asked of one rank only, so random
  /// values must depend on the offset: see `fill_normal`.
  static auto initialize(M& model, ParamId param, std::int64_t offset, std::span<float> out) requires requires {
    model.initialize(param, offset, out);
  }
  { model.initialize(param, offset, out); }

  /// A unit's first handle has been made. Its views stay valid until `weights_left`.
  static auto weights_arrived(M& model, const Weights& weights) requires requires { model.weights_arrived(weights); }
  { model.weights_arrived(weights); }

  /// A unit's last handle has gone. It must not throw.
  static auto weights_left(M& model, UnitId unit) requires requires { model.weights_left(unit); }
  { model.weights_left(unit); }

  /// A step, a write, a load or an import may be about to change weights. It must not throw.
  static auto weights_changing(M& model) requires requires { model.weights_changing(); }
  { model.weights_changing(); }

  /// The last act of the optimizer's constructor, for a model that calls the optimizer itself.
  static auto attached(M& model, const OptimizerRef& optimizer) requires requires { model.attached(optimizer); }
  { model.attached(optimizer); }

  /// The first act of the optimizer's destructor, even if `attached` threw. It must neither throw nor communicate.
  static auto detaching(M& model) requires requires { model.detaching(); }
  { model.detaching(); }
};

/// A type that lists its parameters and gives their first values.
template <class M>
concept Model = requires(M& model, Manifest& manifest, ParamId param, std::int64_t offset, std::span<float> out) {
  ModelTraits<M>::describe(model, manifest);
  ModelTraits<M>::initialize(model, param, offset, out);
};

}  // namespace zerocore
