#pragma once

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <random>
#include <string>
#include <zerocore/mpi.hpp>
#include <zerocore/trace.hpp>
#include <zerocore/zerocore.hpp>

#include "common/flags.hpp"
#include "common/job.hpp"
#include "common/schedule.hpp"
#include "common/step_record.hpp"
#include "gpt/corpus.hpp"
#include "gpt/sharded_model.hpp"

namespace gpt {

/// The model and its optimizer, in precision `T`. Every rank makes the same calls.
template <class T, class Moments>
class Trainer {
 public:
  Trainer(const example::Job& job, const example::Flags& flags, Model& model, const Corpus& corpus)
      : job_(job),
        corpus_(corpus),
        model_(model),
        net_(model),
        opt_(net_, options(), zc::MpiComm{MPI_COMM_WORLD}, zc::ZeroStage{flags.stage},
             zc::ChromeTrace(flags.trace ? 200'000 : 0)) {}

  [[nodiscard]] std::int64_t bytes_per_rank() const { return opt_.memory().state_bytes(); }
  [[nodiscard]] std::int64_t bytes_unsharded() const {
    return zc::plan<Policies>(opt_.manifest(), job_.ranks, options(), zc::ZeroStage{0}).state_bytes();
  }

  [[nodiscard]] auto& optimizer() { return opt_; }

  /// Trains for one step, of 1 to `steps`.
  example::StepRecord step(std::int64_t step, std::int64_t steps) {
    const double rate = peak_rate * example::rate_factor(step, steps);
    opt_.group(decayed).lr = opt_.group(undecayed).lr = rate;

    const Batch batch = corpus_.batch(step, job_.rank);
    net_.forward(opt_, batch);
    net_.backward(opt_, batch);
    const zc::StepResult result = opt_.step();

    return {.step = step,
            .tokens = std::ssize(batch.inputs) * job_.ranks,
            .loss = job_.mean(model_.loss(batch)),
            .learning_rate = rate,
            .grad_norm = result.grad_norm(),
            .loss_scale = result.loss_scale(),
            .applied = result.applied()};
  }

  /// Times a few steps that are vetoed, and so leave no trace. All ranks get the same answer.
  double seconds_per_step() {
    constexpr int rehearsals = 20;
    const Batch batch = corpus_.batch(0, job_.rank);
    const auto rehearse = [&] {
      net_.forward(opt_, batch);
      net_.backward(opt_, batch);
      opt_.prepare_step().skip();
    };
    rehearse();  // the first allocates
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < rehearsals; ++i) rehearse();
    return job_.mean(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / rehearsals);
  }

  /// The leading rank writes `length` bytes alone, while the others serve it their shards and return nothing.
  std::string generate(std::int64_t length) {
    std::string text;
    if (job_.leads()) {
      std::mt19937 random;
      Batch seen{.length = 1, .inputs = {static_cast<std::uint8_t>(corpus_.read(0, 1).front())}};
      while (std::ssize(text) < length) {
        net_.forward(opt_, seen);
        const auto odds = model_.prediction();
        std::discrete_distribution<int> next(vocabulary, 0, vocabulary, [&](double byte) {
          return std::pow(odds[static_cast<std::size_t>(byte)], 1 / temperature);
        });
        seen.inputs.push_back(static_cast<std::uint8_t>(next(random)));
        text.push_back(static_cast<char>(seen.inputs.back()));
        if (seen.length < Corpus::context) {
          ++seen.length;
        } else {
          seen.inputs.erase(seen.inputs.begin());
        }
      }
    }
    opt_.barrier();
    return text;
  }

 private:
  static constexpr double peak_rate = 3e-3, temperature = 0.7;

  using Master = typename zc::Policies<zc::Precision<T>>::Master;
  using Policies = zc::Policies<zc::Precision<T>, zc::Sharding<zc::ZeroStage>, zc::Comm<zc::MpiComm>,
                                zc::Storage<Master, Moments>, zc::Observer<zc::ChromeTrace>>;

  static zc::Options<zc::AdamW::Hyper> options() {
    return {.groups = {{.beta2 = 0.99, .weight_decay = 0.1}, {.beta2 = 0.99, .weight_decay = 0}}, .max_grad_norm = 1.0};
  }

  example::Job job_;
  const Corpus& corpus_;
  Model& model_;
  ShardedModel<T> net_;
  zc::ShardedOptimizer<ShardedModel<T>, Policies> opt_;
};

}  // namespace gpt
