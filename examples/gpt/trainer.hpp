#pragma once

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <random>
#include <string>
#include <zerocore/mpi.hpp>
#include <zerocore/runtime.hpp>
#include <zerocore/trace.hpp>

#include "common/flags.hpp"
#include "common/job.hpp"
#include "common/step_record.hpp"
#include "gpt/corpus.hpp"
#include "gpt/recipe.hpp"
#include "gpt/sharded_model.hpp"

namespace gpt {

/// The model and its optimizer. Every rank makes the same calls.
class Trainer {
 public:
  Trainer(const example::Job& job, const example::Flags& flags, Model& model, const Corpus& corpus)
      : job_(job),
        corpus_(corpus),
        model_(model),
        recipe_(flags, job.ranks),
        net_(model, recipe_.config),
        opt_(net_, recipe_.config, zc::MpiComm{MPI_COMM_WORLD}, zc::ChromeTrace(flags.trace ? 200'000 : 0)) {}

  [[nodiscard]] const zc::Config& config() const { return recipe_.config; }
  [[nodiscard]] zc::OptimizerBase& optimizer() { return opt_; }

  /// Trains for one step, of 1 to `steps`.
  example::StepRecord step(std::int64_t step, std::int64_t steps) {
    recipe_.set_rates(opt_, step, steps);
    const double loss = run_passes(step);
    const zc::StepResult result = opt_.step({.gradient_factor = recipe_.batch.gradient_factor});

    return {.step = step,
            .tokens = recipe_.batch.accumulation_steps * recipe_.batch.micro_size * Corpus::context * job_.ranks,
            .loss = job_.mean(loss),
            .learning_rate = opt_.learning_rate(),
            .grad_norm = result.grad_norm(),
            .loss_scale = result.loss_scale(),
            .applied = result.applied()};
  }

  /// Times a few steps that are vetoed, and so leave no trace. All ranks get the same answer.
  double seconds_per_step() {
    constexpr int rehearsals = 20;
    const auto rehearse = [&] {
      run_passes(0);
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
  static constexpr double temperature = 0.7;

  /// Returns their mean loss on this rank.
  double run_passes(std::int64_t step) {
    const std::int64_t passes = recipe_.batch.accumulation_steps;
    const std::uint64_t stream = recipe_.config.options.seed << 8 | static_cast<unsigned>(job_.rank);
    double loss = 0;
    for (std::int64_t pass = 0; pass < passes; ++pass) {
      const Batch batch = corpus_.batch(step * passes + pass, stream, recipe_.batch.micro_size);
      net_.forward(opt_, batch);
      net_.backward(opt_, batch);
      loss += model_.loss(batch);
    }
    return loss / static_cast<double>(passes);
  }

  example::Job job_;
  const Corpus& corpus_;
  Model& model_;
  Recipe recipe_;
  ShardedModel net_;
  zc::AnyOptimizer opt_;
};

}  // namespace gpt
