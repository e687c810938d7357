#pragma once

#include <cstring>
#include <memory>
#include <string>
#include <utility>

#include <zerocore/device/host_device.hpp>
#include <zerocore/runtime.hpp>

#include "support/described.hpp"
#include "support/rig.hpp"

// Compositions on the host, from the compiled library.

namespace harness {

/// Its fresh memory holds NaN in every precision, so nothing can rely on zeros, or let padding reach a result.
struct PoisonedHost : zc::HostDevice {
  int rank;
  decltype(Setup::may_allocate) may_allocate;
  decltype(Setup::on_free) on_free;

  [[nodiscard]] void* allocate(zc::Memory memory, std::int64_t bytes) const {
    void* const data = !may_allocate || may_allocate(rank, bytes) ? HostDevice::allocate(memory, bytes) : nullptr;
    return data == nullptr ? nullptr : std::memset(data, 0xff, static_cast<std::size_t>(bytes));
  }

  void deallocate(zc::Memory memory, void* data, std::int64_t bytes) const {
    if (on_free) on_free(rank, bytes);
    HostDevice::deallocate(memory, data, bytes);
  }
};

inline zc::GroupConfig group_config(zc::Config::Rule rule, const Group& g) {
  if (rule == zc::Config::Rule::sgd) return {g.lr, {}, {}, {}, g.weight_decay, g.momentum, g.dampening, g.nesterov};
  if (rule == zc::Config::Rule::lion) return {g.lr, g.beta1, g.beta2, {}, g.weight_decay};
  return {g.lr, g.beta1, g.beta2, g.eps, g.weight_decay};
}

inline zc::Config with_setup(zc::Config config, const Setup& setup) {
  config.options = options_of<zc::GroupConfig>(setup, [&](const Group& g) { return group_config(config.rule, g); });
  config.scaler = zc::Config::Scaler::dynamic;
  config.scale = scale_options(setup.scaling);
  return config;
}

class RuntimeRig : public Rig {
 public:
  template <class Comm>
  RuntimeRig(const Composition& composition, const zc::Config& config, const Description& description,
             const Setup& setup, const Comm& comm)
      : Rig(composition, description),
        rule_(config.rule),
        optimizer_(described_, with_setup(config, setup), ChosenPlans(setup), ChosenObserver{setup.on_event},
                   PoisonedHost{{}, comm.rank(), setup.may_allocate, setup.on_free},
                   ChosenHomes{setup.offload, comm.rank()}, comm) {}

  zc::AnyOptimizer& optimizer() override { return optimizer_; }

  void set_group(std::size_t index, const Group& group) override {
    const zc::GroupConfig g = group_config(rule_, group);
    optimizer_.group(index) = {
        group.lr,           g.beta1.value_or(0),    g.beta2.value_or(0),     g.eps.value_or(0),
        group.weight_decay, g.momentum.value_or(0), g.dampening.value_or(0), g.nesterov.value_or(false)};
  }

 private:
  zc::Config::Rule rule_;
  DescribedModel described_{model()};
  zc::AnyOptimizer optimizer_;
};

/// On ranks that are threads.
Composition composition_of(const zc::Config& config);

}  // namespace harness
