// One rank's run, with its log and progress.
#pragma once

#include <algorithm>
#include <functional>
#include <iostream>
#include <optional>
#include <random>

#include "common/flags.hpp"
#include "common/gpu.cuh"
#include "common/progress.hpp"
#include "common/report.hpp"
#include "common/schedule.hpp"
#include "common/step_log.hpp"
#include "common/text.hpp"
#include "cuda/trainer.cuh"
#include "gpt/corpus.hpp"

namespace mlp {

struct Run {
  Sizes sizes{};
  std::int64_t usual_steps = 2000;
  double peak_rate = 1e-3;
};

/// `mean` averages a number over the ranks.
inline void train(const example::Job& job, const example::Flags& flags, Run run, const zc::NcclComm& comm,
                  const std::function<double(double)>& mean) {
  using namespace example;
  if (flags.policies().precision != zc::Config::Precision::bf16)
    throw std::invalid_argument("this example's --precision can only be bf16");
  if (flags.master || flags.seed != 0) throw std::invalid_argument("this example takes no --master or --seed");
  const auto corpus = flags.data ? gpt::Corpus::from_file(*flags.data) : gpt::Corpus::from_project(ZEROCORE_SOURCE_DIR);
  choose_gpu(job);
  Sizes& sizes = run.sizes;
  sizes.batch = static_cast<int>(std::min<std::int64_t>(sizes.batch, corpus.size() - sizes.context));
  Trainer trainer(sizes, flags.policies().stage, comm, flags.gradient_bits, flags.weight_bits);

  const std::int64_t steps = flags.steps.value_or(run.usual_steps);
  std::optional<StepLog> log;
  std::optional<Progress> progress;
  if (job.leads()) {
    if (flags.log) log.emplace(*flags.log);
    print_fact("Text", corpus.name() + ", " + as_size(corpus.size()));
    progress.emplace(steps);
  }

  std::mt19937_64 random(static_cast<unsigned>(job.rank));
  std::uniform_int_distribution<std::int64_t> start(0, corpus.size() - trainer.window());
  for (std::int64_t step = 1; step <= steps; ++step) {
    const double rate = run.peak_rate * rate_factor(step, steps);
    const auto [result, loss] = trainer.step(corpus.read(start(random), trainer.window()), rate);
    const StepRecord record{step,
                            std::int64_t{sizes.batch} * job.ranks,
                            mean(loss),
                            rate,
                            result.grad_norm(),
                            result.loss_scale(),
                            result.applied()};
    if (log) log->write(record);
    if (progress) progress->record(record);
  }

  const double head_norm = trainer.head_norm();  // on all ranks, since it gathers
  if (!progress) return;
  const zc::MemoryUsage memory = trainer.optimizer().memory();
  std::cout << "\nThe loss is " << with_decimals(progress->loss(), 3) << " nats per byte. The text's bigram entropy is "
            << with_decimals(corpus.bigram_entropy(), 3) << ".\nThe last layer's norm is "
            << with_decimals(head_norm, 2) << ".\nThe optimizer holds " << as_size(memory.bytes(zc::Memory::device))
            << " on each GPU and " << as_size(memory.bytes(zc::Memory::host)) << " on the host." << std::endl;
}

}  // namespace mlp
