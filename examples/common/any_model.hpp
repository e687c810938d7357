// A Model behind virtual functions. The file that builds its optimizer then needs no LibTorch, which nvcc is slow over.
#pragma once

#include <cstdint>
#include <span>
#include <zerocore/model/model.hpp>
#include <zerocore/optimizer_base.hpp>

namespace example {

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

/// `M` has all the optional hooks.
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

}  // namespace example
