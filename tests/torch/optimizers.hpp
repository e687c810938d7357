// Optimizers for any model that has all the hooks. They are compiled apart from LibTorch, since each takes long.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include <zerocore/comm/thread_comm.hpp>
#include <zerocore/model/model.hpp>
#include <zerocore/optimizer_base.hpp>
#include <zerocore/update/adam.hpp>

namespace zc = zerocore;

struct AnyModel {
  virtual ~AnyModel() = default;
  virtual void describe(zc::Manifest& manifest) = 0;
  virtual void initialize(zc::ParamId param, std::int64_t offset, std::span<float> out) = 0;
  virtual void weights_arrived(const zc::Weights& weights) = 0;
  virtual void weights_left(zc::UnitId unit) = 0;
  virtual void weights_changing() = 0;
  virtual void attached(const zc::OptimizerRef& optimizer) = 0;
  virtual void detaching() = 0;
};

template <class M>
class Erased final : public AnyModel {
  using Traits = zc::ModelTraits<M>;

 public:
  explicit Erased(M& model) : model_(model) {}

  void describe(zc::Manifest& manifest) override { Traits::describe(model_, manifest); }
  void initialize(zc::ParamId param, std::int64_t offset, std::span<float> out) override {
    Traits::initialize(model_, param, offset, out);
  }
  void weights_arrived(const zc::Weights& weights) override { Traits::weights_arrived(model_, weights); }
  void weights_left(zc::UnitId unit) override { Traits::weights_left(model_, unit); }
  void weights_changing() override { Traits::weights_changing(model_); }
  void attached(const zc::OptimizerRef& optimizer) override { Traits::attached(model_, optimizer); }
  void detaching() override { Traits::detaching(model_); }

 private:
  M& model_;
};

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
void export_to(zc::OptimizerBase& optimizer, const std::string& path);
void import_from(zc::OptimizerBase& optimizer, const std::string& path);
