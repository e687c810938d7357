#include "support/reference.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include <zerocore/numeric/kernel.hpp>
#include <zerocore/numeric/random_bits.hpp>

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
    return model_.tensors[param].trainable ? value : weight_for(param, value);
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

/// The library's random numbers, in [0, 1), for a moment of a parameter. They are an input, as its gradients are.
static std::vector<double> chances(const std::string& name, std::int64_t step, int moment, std::size_t size) {
  using namespace zerocore::detail;
  const std::uint32_t counter = counter_of(parameter_key(0, name), step, 0);
  std::vector<double> all;
  while (all.size() < size) {
    std::uint32_t words[ProbeLanes::size];
    RandomBits<ProbeLanes::Bits>(counter, std::ssize(all)).draw(1 + moment).store(words);
    for (const std::uint32_t word : words) all.push_back(word * 0x1p-32);
  }
  return all;
}

// As docs/policies/storage.md describes Int8Moments.
static void quantize(Values& moments, std::vector<bool>& tied, double levels, double power,
                     const std::vector<double>& chance) {
  for (std::size_t first = 0; first < moments.size(); first += 32) {
    const std::size_t last = std::min(first + 32, moments.size());
    double largest = 0;
    for (std::size_t i = first; i < last; ++i) largest = std::max<double>(largest, std::abs(moments[i]));
    bool scale_is_tied = false;
    for (std::size_t i = first; i < last; ++i) scale_is_tied |= tied[i] && std::abs(moments[i]) > 0.9 * largest;

    for (std::size_t i = first; i < last; ++i) {
      if (moments[i] == 0) continue;
      const auto code = [&](double share) {
        const double exact = levels * std::pow(std::min(std::abs(share), 1.0), 1 / power), below = std::floor(exact);
        const double low = std::pow(below, power), high = std::pow(below + 1, power);
        return below + (std::pow(exact, power) - low > chance[i] * (high - low) ? 1 : 0);
      };
      const double share = moments[i] / largest;
      const double error = power == 4 ? 1e-5 * share : 4e-6;  // squares do not cancel
      if (scale_is_tied || code(share - error) != code(share + error)) tied[i] = true;
      const double kept = std::max(code(share), power == 4 ? 1.0 : 0);
      moments[i] = std::copysign(static_cast<float>(largest * std::pow(kept / levels, power)), moments[i]);
    }
  }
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
  if (!arithmetic_.int8_moments) return;
  const std::string& name = model_.tensors[static_cast<std::size_t>(&param - params_.data())].name;
  quantize(param.first_moment, param.tied, 127, 2, chances(name, param.steps, 0, param.master.size()));
  quantize(param.second_moment, param.tied, 255, 4, chances(name, param.steps, 1, param.master.size()));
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
