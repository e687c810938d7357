// Optimizers for any model that has all the hooks. They are compiled apart from LibTorch, since each takes long.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include <zerocore/comm/thread_comm.hpp>
#include <zerocore/optimizer_base.hpp>
#include <zerocore/update/adam.hpp>

#include "common/any_model.hpp"

namespace zc = zerocore;

using example::AnyModel;
using example::Erased;

enum class Format { f32, bf16, f16 };

struct Choice {
  int stage = 3;
  Format format = Format::f32;
  zc::MissingGradient missing_gradient = zc::MissingGradient::skip;
};

/// Group 1 has no decay. The large epsilon keeps rounding noise in a gradient that is near zero from being amplified.
inline const zc::Options<zc::AdamW::Hyper> settings{
    .groups = {{.lr = 0.01, .eps = 1e-3, .weight_decay = 0.1}, {.lr = 0.02, .eps = 1e-3, .weight_decay = 0}},
    .max_grad_norm = 0.5};

/// It has been moved since it was built.
std::shared_ptr<zc::OptimizerBase> make_optimizer(AnyModel& model, const Choice& choice, const zc::ThreadComm& comm);

// For an optimizer of Format::f32.
void save_checkpoint(zc::OptimizerBase& optimizer, const std::string& folder, std::span<const std::byte> user_data);
std::vector<std::byte> load_checkpoint(zc::OptimizerBase& optimizer, const std::string& folder);
void export_to(zc::OptimizerBase& optimizer, const std::string& path, bool buffers = true);
void import_from(zc::OptimizerBase& optimizer, const std::string& path);
