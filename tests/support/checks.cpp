#include "support/checks.hpp"
#include "support/doctest.hpp"

#include <zerocore/optimizer_base.hpp>

#include <algorithm>
#include <cmath>
#include <iomanip>

namespace harness {

using zc::detail::text;

Reference reference_for(const Composition& composition, const Description& model, const Setup& setup) {
  const zc::Options<Group>& options = setup.options;
  return {model, composition, {setup.ranks, options.groups, options.max_grad_norm, setup.scaling, options.skip_limit}};
}

Values exact_gradient(std::size_t size, std::uint64_t seed, int ranks, float scale) {
  Values gradient(size);
  for (std::size_t i = 0; i < size; ++i) {
    gradient[i] = static_cast<float>((static_cast<int>(scramble(seed, i) % 7) - 3) * ranks) * scale / 64;
  }
  return gradient;
}

Values exact_gradient(const Description& model, std::size_t param, std::uint64_t seed, float scale) {
  const Tensor& tensor = model.tensors[param];
  return exact_gradient(tensor.part_size(), seed, static_cast<int>(model.owners_of(tensor.unit).size()) / tensor.parts,
                        scale);
}

Indices indices(const std::vector<zc::ParamId>& params) {
  Indices result(params.size());
  std::ranges::transform(params, result.begin(), &zc::ParamId::index);
  return result;
}

namespace {

template <class Round>
std::string difference(const Values& actual, const Values& master, const Values& doubt, double tolerance,
                       const Round& round) {
  if (actual.size() != master.size()) return text("there are ", actual.size(), " elements, not ", master.size());
  for (std::size_t i = 0; i < actual.size(); ++i) {
    const double slack = tolerance * (1 + std::abs(master[i])) + doubt[i];
    if (actual[i] >= round(master[i] - slack) && actual[i] <= round(master[i] + slack)) continue;
    return text(std::setprecision(9), "element ", i, " is ", actual[i], ", where the master should be ", master[i]);
  }
  return {};
}

std::string listed(const Indices& params) {
  std::string list;
  for (const std::size_t param : params) list += text(' ', param);
  return list;
}

}  // namespace

std::string master_difference(const Values& actual, const Values& master, double tolerance) {
  return difference(actual, master, Values(master.size()), tolerance, std::identity());
}

std::string master_difference(const Values& actual, const Reference& reference, std::size_t param, double tolerance) {
  return difference(actual, reference.master(param), reference.doubt(param), tolerance, std::identity());
}

std::string weight_difference(const Values& actual, const Reference& reference, std::size_t param, double tolerance) {
  return difference(actual, reference.master(param), reference.doubt(param), tolerance,
                    [&](double value) { return reference.weight_for(param, value); });
}

std::string weight_difference(const Rig::Weights& weights, const Reference& reference, std::size_t param,
                              double tolerance) {
  const Description& model = weights.rig->model();
  const Values own = weights.values(param);
  Values whole = reference.master(param);
  for (float& value : whole) value = reference.weight_for(param, value);
  const Indices positions = model.tensors[param].positions(model.part_of(param, model.rank));
  for (std::size_t i = 0; i < own.size(); ++i) whole[positions[i]] = own[i];
  return weight_difference(whole, reference, param, tolerance);
}

std::string step_difference(const zc::StepResult& actual, const Reference::Step& expected) {
  const bool norms_agree =
      actual.grad_norm() == expected.grad_norm || std::abs(actual.grad_norm() / expected.grad_norm - 1) < 1e-6;
  if (norms_agree && to_string(actual.outcome()) == expected.outcome && actual.loss_scale() == expected.loss_scale &&
      indices(actual.non_finite()) == expected.non_finite &&
      indices(actual.without_gradient()) == expected.without_gradient) {
    return {};
  }
  return text("the step was \"", actual, "\", but should be ", expected.outcome, ": grad norm ", expected.grad_norm,
              ", loss scale ", expected.loss_scale, "; non-finite:", listed(expected.non_finite),
              "; without gradient:", listed(expected.without_gradient));
}

Twin::Twin(Rig& subject, const Composition& composition, const Setup& setup)
    : rig(subject),
      reference(reference_for(composition, rig.model(), setup)),
      tolerance_(composition.tolerance),
      units_(rig.model().units()) {
  for (std::size_t p = 0; p < rig.model().tensors.size(); ++p) units_[rig.model().tensors[p].unit].push_back(p);
}

void Twin::pass(const Uses& uses, const Edit& edit) {
  const Description model = rig.model().seen_from(rig.rank(), rig.ranks());
  Indices used;
  for (std::size_t unit = 0; unit < units_.size(); ++unit) {
    if (!model.holds(unit, rig.rank())) continue;
    if (!uses || std::ranges::any_of(units_[unit], [&](std::size_t p) { return uses(rig.rank(), p); })) {
      used.push_back(unit);
    }
  }
  std::vector<std::optional<Values>> own(rig.model().tensors.size());
  for (std::size_t p = 0; p < own.size(); ++p) {
    const Tensor& tensor = rig.model().tensors[p];
    for (int rank = 0; rank < rig.ranks() && tensor.trainable; ++rank) {
      Values gradient = exact_gradient(model, p, ++draws_, rig.loss_scale());
      if (!model.holds(tensor.unit, rank) || (uses && !uses(rank, p))) continue;
      if (edit) edit(rank, p, gradient);
      reference.give(p, gradient, model.part_of(p, rank));
      if (rank == rig.rank()) own[p] = std::move(gradient);
    }
  }

  for (const std::size_t unit : used) check_weights(unit, rig.gather(unit));
  const Rig::Pass backward = rig.begin_pass();
  std::ranges::reverse(used);
  for (const std::size_t unit : used) {
    const Rig::Weights weights = rig.gather(unit);
    const Rig::Gradients gradients = backward.open(unit);
    for (const std::size_t p : units_[unit]) {
      if (own[p]) gradients.give(p, *own[p], static_cast<By>(scramble(draws_, p) % 3));
    }
    gradients.commit();
  }
  backward.finish();
}

zc::StepResult Twin::step(const zc::StepOptions& options) {
  const Reference::Step expected = reference.step(Reference::Ending::apply, options.gradient_factor);
  zc::StepResult result = rig.step(options);
  CHECK(step_difference(result, expected) == "");
  CHECK_FALSE(expected.stalled);
  return result;
}

void Twin::check_state() {
  CHECK(rig.loss_scale() == reference.loss_scale());
  for (std::size_t unit = 0; unit < units_.size(); ++unit) {
    if (rig.optimizer().holds(zc::UnitId(unit))) check_weights(unit, rig.gather(unit));
  }
  for (std::size_t p = 0; p < rig.model().tensors.size(); ++p) {
    const auto masters = rig.read(p);  // first: doctest races when several threads throw through an INFO
    INFO("parameter ", rig.model().tensors[p].name);
    CHECK(master_difference(masters, reference, p, tolerance_) == "");
    CHECK(rig.step_count(p) == reference.step_count(p));
  }
}

void Twin::check_weights(std::size_t unit, const Rig::Weights& weights) {
  for (const std::size_t p : units_[unit]) {
    INFO("parameter ", rig.model().tensors[p].name);
    CHECK(weight_difference(weights, reference, p, tolerance_) == "");
    CHECK(reinterpret_cast<std::uintptr_t>(weights.address(p)) % 256 == 0);
  }
}

void run_twins(const Composition& composition, const Description& model, const Setup& setup,
               const std::function<void(Twin&)>& body) {
  run(composition, model, setup, [&](Rig& rig) {
    Twin twin(rig, composition, setup);
    body(twin);
    twin.check_state();
  });
}

}  // namespace harness
