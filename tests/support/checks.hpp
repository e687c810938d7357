#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "support/reference.hpp"
#include "support/rig.hpp"

// Comparisons of a Rig with the Reference. Each difference is put in words, and is empty where there is none.

namespace harness {

Reference reference_for(const Composition& composition, const Description& model, const Setup& setup);

/// Pseudo-random multiples of `ranks * scale / 64`, at most 3 of them. With a power of two for the scale, up to
/// 85 / ranks of these sum and average without rounding in any precision, in any order.
Values exact_gradient(std::size_t size, std::uint64_t seed, int ranks, float scale = 1);

/// For one part of a parameter. Its mean over the ranks that hold that part is exact.
Values exact_gradient(const Description& model, std::size_t param, std::uint64_t seed, float scale);

Indices indices(const std::vector<zc::ParamId>& params);

std::string master_difference(const Values& actual, const Values& master, double tolerance);
std::string master_difference(const Values& actual, const Reference& reference, std::size_t param, double tolerance);
/// Each weight must be the rounding of a value that is within the tolerance of its master.
std::string weight_difference(const Values& actual, const Reference& reference, std::size_t param, double tolerance);
/// The same for the part that a rig holds.
std::string weight_difference(const Rig::Weights& weights, const Reference& reference, std::size_t param,
                              double tolerance);
std::string step_difference(const zc::StepResult& actual, const Reference::Step& expected);

/// A rig and a reference of its own, kept in step. Every rank makes the same calls here, with all ranks' gradients.
class Twin {
 public:
  Twin(Rig& rig, const Composition& composition, const Setup& setup);

  /// Whether a rank has a gradient for a parameter.
  using Uses = std::function<bool(int rank, std::size_t param)>;
  /// May alter a rank's gradient before it is given.
  using Edit = std::function<void(int rank, std::size_t param, Values& gradient)>;

  /// A forward and a backward pass with exact gradients. A rank keeps away from the units that it does not use.
  void pass(const Uses& uses = {}, const Edit& edit = {});
  /// Steps both, and checks that the results agree.
  zc::StepResult step(const zc::StepOptions& options = {});
  /// Checks every master, weight and step count, and the scale.
  void check_state();

  Rig& rig;
  Reference reference;

 private:
  void check_weights(std::size_t unit, const Rig::Weights& weights);

  double tolerance_;
  std::vector<Indices> units_;
  std::uint64_t draws_ = 0;
};

/// Like `run`, and checks the state at the end.
void run_twins(const Composition& composition, const Description& model, const Setup& setup,
               const std::function<void(Twin&)>& body);

}  // namespace harness
