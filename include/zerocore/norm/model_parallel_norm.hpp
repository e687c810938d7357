#pragma once

#include <functional>
#include <utility>

#include <zerocore/comm/single_rank.hpp>
#include <zerocore/hook_checks.hpp>
#include <zerocore/norm/l2_norm.hpp>

namespace zerocore {

/// The norm of a model that is split over tensor- or pipeline-parallel ranks, each with an optimizer for its own part.
/// Those optimizers also overflow, veto and discard together.
template <Communicator C, NormReducer Inner = L2Norm>
class ModelParallelNorm {
  static_assert(detail::check_comm_hooks<C>() && detail::check_state_hooks<Inner>());

 public:
  /// `parts` joins one rank of each part of the model. `is_replicated` is true of a parameter that its rank 0 holds
  /// too, with the same gradient; only that copy counts. It is first called at the first step.
  explicit ModelParallelNorm(C parts, std::function<bool(ParamId)> is_replicated = {}, Inner inner = {})
      : parts_(std::move(parts)), is_replicated_(std::move(is_replicated)), inner_(std::move(inner)) {}

  [[nodiscard]] double measure(const GradientPiece& piece) const {
    return parts_.rank() != 0 && is_replicated_ && is_replicated_(piece.parameter) ? 0 : inner_.measure(piece);
  }
  [[nodiscard]] double combine(double a, double b) const { return inner_.combine(a, b); }
  [[nodiscard]] double finish(double total) const { return inner_.finish(total); }
  C& peers() { return parts_; }
  void fields([[maybe_unused]] Fields& fields) {
    if constexpr (detail::HasFields<Inner>) inner_.fields(fields);
  }

 private:
  C parts_;
  std::function<bool(ParamId)> is_replicated_;
  Inner inner_;
};

static_assert(NormReducer<ModelParallelNorm<SingleRank>>);

}  // namespace zerocore
