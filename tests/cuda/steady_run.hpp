// A model that never waits for the GPU, beside the reference. Its gradients are in buffers that it reads in its stream.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include <zerocore/kernels/cuda/pinned_tables.hpp>
#include <zerocore/optimizer_base.hpp>

#include "cuda/gpus.hpp"
#include "cuda/model_stream.hpp"
#include "engine/fixtures.hpp"
#include "support/described.hpp"

namespace gpus {

/// Counts the small messages by which ranks agree.
struct CountingComm : zc::ThreadComm {
  std::shared_ptr<std::atomic<int>> exchanges = std::make_shared<std::atomic<int>>();

  auto start(const zc::Exchange& exchange) {
    *exchanges += exchange.sends.empty() ? 0 : 1;
    return ThreadComm::start(exchange);
  }
};

class SteadyRun {
 public:
  const harness::Description model;
  ModelStream stream;
  CountingComm comm;
  harness::Reference reference;

  /// The loss scale is constant unless the setup lets it fall.
  SteadyRun(harness::Description description, const harness::Setup& setup, const zc::ThreadComm& host)
      : model(std::move(description)),
        comm{host},
        reference(harness::reference_for(composition({}), model, setup)),
        optimizer_(make_optimizer(described_, setup, stream.get(), zc::NcclComm(comm))) {
    for (const harness::Tensor& tensor : model.tensors)
      inputs_.push_back(zc::detail::gpu::reserve_workspace(zc::Memory::device, std::int64_t(4 * tensor.size() + 4)));
  }
  SteadyRun(const SteadyRun&) = delete;
  SteadyRun& operator=(const SteadyRun&) = delete;
  ~SteadyRun() { zc::detail::cuda_succeeded(cudaStreamSynchronize(stream.get())); }

  zc::OptimizerBase& optimizer() { return *optimizer_; }
  void destroy() { optimizer_.reset(); }

  /// Queues the next gradients for the buffers, and gives every rank's to the reference. `uses` is asked about units.
  void feed(const harness::Twin::Uses& uses = {}, const harness::Twin::Edit& edit = {}) {
    for (std::size_t p = 0; p < model.tensors.size(); ++p) {
      const harness::Tensor& tensor = model.tensors[p];
      for (int rank = 0; rank < comm.size() && tensor.trainable; ++rank) {
        harness::Values values = harness::exact_gradient(tensor.size(), ++draws_, comm.size(), reference.loss_scale());
        if (edit) edit(rank, p, values);
        if (!uses || uses(rank, tensor.unit)) reference.give(p, values);
        if (rank != comm.rank() || values.empty()) continue;
        std::vector<zc::bf16> narrow;
        for (const float value : values) narrow.emplace_back(value);
        stream.upload(inputs_[p].get(),
                      tensor.keep_fp32 ? std::as_bytes(std::span(values)) : std::as_bytes(std::span(narrow)));
      }
    }
  }

  void forward() {
    for (std::size_t unit = 0; unit < model.units(); ++unit) static_cast<void>(optimizer_->gather(zc::UnitId(unit)));
  }

  void backward(const harness::Twin::Uses& uses = {}) {
    zc::Pass pass = optimizer_->begin_pass();
    for (std::size_t unit = model.units(); unit-- > 0;) {
      if (uses && !uses(comm.rank(), unit)) continue;
      const zc::Weights weights = optimizer_->gather(zc::UnitId(unit));
      zc::Gradients gradients = pass.open(zc::UnitId(unit));
      std::vector<zc::ParamGradient> all;
      for (const zc::ParamId param : optimizer_->manifest().parameters(zc::UnitId(unit))) {
        const harness::Tensor& tensor = model.tensors[param.index()];
        const void* const data = inputs_[param.index()].get();
        if (tensor.keep_fp32) all.emplace_back(param, std::span(static_cast<const float*>(data), tensor.size()));
        if (!tensor.keep_fp32 && tensor.trainable)
          all.emplace_back(param, std::span(static_cast<const zc::bf16*>(data), tensor.size()));
      }
      gradients.add(all);
      gradients.commit();
    }
    pass.finish();
  }

  /// Leaves the result unread until `check`.
  void step(const harness::Twin::Uses& uses = {}, const harness::Twin::Edit& edit = {}) {
    feed(uses, edit);
    forward();
    backward(uses);
    expect(optimizer_->step());
  }

  [[nodiscard]] zc::CapturedStep capture(const std::function<void(const float*)>& also = {}) {
    return optimizer_->capture_step([&](const float* loss_scale) {
      forward();
      if (also) also(loss_scale);
      backward();
      optimizer_->step();
    });
  }

  void expect(const zc::StepResult& result, double gradient_factor = 1) {
    unread_.emplace_back(result, reference.step(harness::Reference::Ending::apply, gradient_factor));
  }

  void set_rate(double rate) {
    optimizer_->set_learning_rate(0, rate);
    reference.group(0).lr = rate;
  }

  void check_results() {
    for (const auto& [actual, expected] : std::exchange(unread_, {}))
      CHECK(harness::step_difference(actual, expected) == "");
  }

  /// The results, and then every master, step count and bf16 weight.
  void check() {
    check_results();
    for (std::size_t p = 0; p < model.tensors.size(); ++p) {
      const zc::ParamId param(p);
      CHECK(optimizer_->step_count(param) == reference.step_count(p));
      CHECK(harness::master_difference(optimizer_->read(param), reference, p, tolerance) == "");
      const zc::Weights weights = optimizer_->gather(optimizer_->manifest().unit(param));
      std::vector<zc::bf16> seen(model.tensors[p].size());
      if (model.tensors[p].keep_fp32 || seen.empty()) continue;
      stream.download(std::as_writable_bytes(std::span(seen)), weights.view<zc::bf16>(param).data());
      harness::Values values;
      for (const zc::bf16 weight : seen) values.push_back(static_cast<float>(weight));
      CHECK(harness::weight_difference(values, reference, p, tolerance) == "");
    }
    CHECK(optimizer_->loss_scale() == reference.loss_scale());
  }

 private:
  static constexpr double tolerance = 4e-6;

  harness::DescribedModel described_{model};
  std::vector<zc::detail::gpu::Workspace> inputs_;
  std::unique_ptr<zc::OptimizerBase> optimizer_;
  std::uint64_t draws_ = 0;
  std::vector<std::pair<zc::StepResult, harness::Reference::Step>> unread_;
};

inline void run_steadily(const harness::Description& model, const harness::Setup& setup,
                         const std::function<void(SteadyRun&)>& body) {
  launch(setup.ranks, [&](const zc::ThreadComm& comm) {
    INFO("rank ", comm.rank(), " on ", setup);
    SteadyRun run(model, setup, comm);
    body(run);
  });
}

/// One rank, each stage on three, and replicas of shards. All clip.
inline std::vector<harness::Setup> steady_setups() {
  std::vector<harness::Setup> all{harness::busy_setup(1, {.stage = 2}),
                                  harness::busy_setup(4, {.stage = 3, .shards = 2})};
  for (int stage = 0; stage <= 3; ++stage) all.push_back(harness::busy_setup(3, {.stage = stage}));
  for (harness::Setup& setup : all) setup.options.max_grad_norm = 0.5;
  return all;
}

}  // namespace gpus
