#pragma once

#include <cstdint>
#include <memory>

#include <zerocore/checkpoint.hpp>
#include <zerocore/runtime.hpp>

namespace zc = zerocore;

using Format = zc::Config::Precision;

struct Choice {
  int stage = 3;
  Format format = Format::f32;
  zc::MissingGradient missing_gradient = zc::MissingGradient::skip;
  bool defer_update = false;
};

/// Group 1 has no decay. The large epsilon keeps rounding noise in a gradient that is near zero from being amplified.
inline const zc::Options<zc::AdamW::Hyper> settings{
    .groups = {{.lr = 0.01, .eps = 1e-3, .weight_decay = 0.1}, {.lr = 0.02, .eps = 1e-3, .weight_decay = 0}},
    .max_grad_norm = 0.5};

/// It has been moved since it was built.
template <class Model>
std::shared_ptr<zc::OptimizerBase> make_optimizer(Model& model, const Choice& choice, const zc::ThreadComm& comm) {
  zc::Config config{.precision = choice.format,
                    .stage = choice.stage,
                    .options = {.groups = {},
                                .max_grad_norm = settings.max_grad_norm,
                                .threads = 1,
                                .timeout = std::chrono::minutes(1),
                                .missing_gradient = choice.missing_gradient,
                                .defer_update = choice.defer_update}};
  for (const auto& h : settings.groups)
    config.options.groups.push_back({h.lr, h.beta1, h.beta2, h.eps, h.weight_decay});
  return std::make_shared<zc::AnyOptimizer>(zc::AnyOptimizer(model, config, comm));
}
