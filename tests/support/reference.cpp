#include "support/reference.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "support/rounding.hpp"

namespace harness {

float round_to(Format format, double value, bool ties_away) {
  if (format == Format::f32 || !std::isfinite(value) || value == 0) return static_cast<float>(value);
  const int digits = format == Format::f16 ? 11 : 8;
  const int largest_exponent = format == Format::f16 ? 15 : 127;
  const double spacing = std::ldexp(1.0, std::max(std::ilogb(value), 1 - largest_exponent) - digits + 1);
  const double rounded = (ties_away ? std::round(value / spacing) : std::nearbyint(value / spacing)) * spacing;
  const bool too_large = std::ilogb(rounded) > largest_exponent;
  return static_cast<float>(too_large ? rounded * std::numeric_limits<double>::infinity() : rounded);
}

Reference::Reference(Description model, Arithmetic arithmetic, Settings settings)
    : model_(std::move(model)),
      arithmetic_(arithmetic),
      settings_(std::move(settings)),
      scale_(settings_.scaling.initial) {
  for (std::size_t p = 0; p < model_.tensors.size(); ++p) {
    Values values(model_.tensors[p].size());
    params_.push_back({values, values, values, values, std::vector<bool>(values.size())});
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = model_.initial(p, i);
    write(p, values);
  }
}

void Reference::write(std::size_t param, std::span<const float> values) {
  std::ranges::fill(params_[param].doubt, 0.0F);
  std::ranges::transform(values, params_[param].master.begin(), [&](float value) {
    if (!model_.tensors[param].trainable) return weight_for(param, value);
    return static_cast<float>(round_by_chance(value, master_digits(model_.tensors[param]), 0.5));
  });
}

float Reference::weight_for(std::size_t param, double master) const {
  const Tensor& tensor = model_.tensors[param];
  return round_to(arithmetic_.format(tensor), master, arithmetic_.ties_away && tensor.trainable);
}

void Reference::give(std::size_t param, std::span<const float> gradient, int part) {
  if (params_[param].frozen) return;
  std::optional<std::vector<double>>& sum = params_[param].sum;
  if (!sum) sum.emplace(model_.tensors[param].size());
  const Format format = arithmetic_.format(model_.tensors[param]);
  // The ranks that hold the parts see the same data, and so count as one.
  const Indices positions = model_.tensors[param].positions(part);
  for (std::size_t i = 0; i < gradient.size(); ++i)
    (*sum)[positions[i]] += double{round_to(format, gradient[i])} * model_.tensors[param].parts;
}

Reference::Step Reference::step(Ending ending, double gradient_factor) {
  const double unscale = gradient_factor / scale_ / settings_.ranks;
  Step step = ending == Ending::discard ? Step{"discarded", loss_scale()} : measure(unscale);
  if (step.outcome == "overflowed") {
    adjust_scale(true);
    const bool may_cure = scale_ < step.loss_scale || scale_ > settings_.scaling.min;
    futile_skips_ = may_cure ? 0 : futile_skips_ + 1;
    step.stalled = futile_skips_ >= settings_.skip_limit;
  } else if (ending == Ending::veto) {
    step.outcome = "vetoed";
  } else if (ending == Ending::apply) {
    const double clip = settings_.max_grad_norm ? std::min(1.0, *settings_.max_grad_norm / (step.grad_norm + 1e-6)) : 1;
    for (std::size_t p = 0; p < params_.size(); ++p) {
      if (params_[p].sum) update(params_[p], group(static_cast<std::size_t>(model_.tensors[p].group)), unscale * clip);
    }
    adjust_scale(false);
    futile_skips_ = 0;
  }
  for (Param& param : params_) param.sum.reset();
  return step;
}

Reference::Step Reference::measure(double unscale) {
  Step step{"applied", loss_scale()};
  double total = 0;
  for (std::size_t p = 0; p < params_.size(); ++p) {
    if (!params_[p].sum) {
      if (model_.tensors[p].trainable && !params_[p].frozen) step.without_gradient.push_back(p);
      continue;
    }
    double squares = 0;
    for (const double sum : *params_[p].sum) squares += sum * unscale * sum * unscale;
    if (!std::isfinite(squares)) step.non_finite.push_back(p);
    total += squares;
  }
  if (!step.non_finite.empty()) step.outcome = "overflowed";
  step.grad_norm = step.non_finite.empty() ? std::sqrt(total) : std::numeric_limits<double>::infinity();
  return step;
}

// The algorithms in the documentation of torch.optim, on fp32 state.
void Reference::update(Param& param, const Group& group, double factor) const {
  const auto t = static_cast<double>(++param.steps);
  const double mean_correction = 1 - std::pow(group.beta1, t);
  const double square_correction = 1 - std::pow(group.beta2, t);
  for (std::size_t i = 0; i < param.master.size(); ++i) {
    double w = param.master[i];
    double m = param.first_moment[i];
    double v = param.second_moment[i];
    double g = (*param.sum)[i] * factor;
    if (arithmetic_.rule == Rule::adamw || arithmetic_.rule == Rule::lion) {
      w -= group.lr * group.weight_decay * w;
    } else {
      g += group.weight_decay * w;
    }
    if (arithmetic_.rule == Rule::lion) {  // Algorithm 2 of Chen et al., 2023
      const double blend = group.beta1 * m + (1 - group.beta1) * g;
      if (std::abs(blend) < 1e-6 && (m != 0 || g != 0)) param.doubt[i] += static_cast<float>(2 * group.lr);
      m = group.beta2 * m + (1 - group.beta2) * g;
      g = blend > 0 ? 1 : blend < 0 ? -1 : 0;
    } else if (arithmetic_.rule != Rule::sgd) {
      m = group.beta1 * m + (1 - group.beta1) * g;
      v = group.beta2 * v + (1 - group.beta2) * g * g;
      g = m / mean_correction / (std::sqrt(v / square_correction) + group.eps);
    } else if (group.momentum != 0) {
      m = param.steps == 1 ? g : group.momentum * m + (1 - group.dampening) * g;
      g = group.nesterov ? g + group.momentum * m : m;
    }
    if (param.tied[i]) param.doubt[i] += static_cast<float>(group.lr / 2);
    param.master[i] = static_cast<float>(w - group.lr * g);
    param.first_moment[i] = static_cast<float>(m);
    param.second_moment[i] = static_cast<float>(v);
  }
  const Tensor& tensor = model_.tensors[static_cast<std::size_t>(&param - params_.data())];
  if (arithmetic_.compact_moments) {
    round_moments(param.first_moment, false, param.tied, tensor, chances(tensor, param.steps, 1));
    round_moments(param.second_moment, true, param.tied, tensor, chances(tensor, param.steps, 2));
  }
  if (master_digits(tensor) == 24) return;
  const std::vector<double> chance = chances(tensor, param.steps, 0);
  for (std::size_t i = 0; i < param.master.size(); ++i) {
    const double exact = param.master[i], error = param.doubt[i] + 4e-7 * std::abs(exact) + 1e-5 * group.lr;
    const auto rounded = [&](double value) { return round_by_chance(value, master_digits(tensor), chance[i]); };
    param.master[i] = static_cast<float>(rounded(exact));
    param.doubt[i] =
        static_cast<float>(std::max(rounded(exact + error) - rounded(exact), rounded(exact) - rounded(exact - error)));
  }
}

void Reference::adjust_scale(bool overflowed) {
  const Scaling& scaling = settings_.scaling;
  clean_steps_ = overflowed ? 0 : clean_steps_ + 1;
  if (overflowed && ++overflows_ >= scaling.hysteresis) scale_ = std::max(scaling.min, scale_ * scaling.backoff);
  if (clean_steps_ < scaling.interval) return;
  scale_ = std::min(scaling.max, scale_ * scaling.growth);
  clean_steps_ = overflows_ = 0;
}

}  // namespace harness
