// Trains a small mixture of experts on MPI ranks. examples/run moe builds and starts it.
#include <iostream>
#include <string>
#include <zerocore/mpi.hpp>
#include <zerocore/runtime.hpp>

#include "common/schedule.hpp"
#include "common/text.hpp"
#include "common/training.hpp"
#include "gpt/corpus.hpp"
#include "moe/model.hpp"

namespace moe {
namespace {

using namespace example;

void train(const Job& job, const Flags& flags, const gpt::Corpus& corpus) {
  const ExpertGroup group(job);
  Model model(group, flags.seed);
  zc::Config config = flags.policies();
  config.options.max_grad_norm = 1;
  zc::AnyOptimizer optimizer(model, config, zc::MpiComm(MPI_COMM_WORLD), zc::ChromeTrace(flags.trace ? 1'000'000 : 0));
  Training training(job, flags, optimizer);
  if (job.leads()) {
    print_fact("Text", corpus.name() + ", " + as_size(corpus.size()));
    print_fact("Model", "2 layers of 4 experts and " + with_commas(optimizer.manifest().element_count()) +
                            " parameters, in " + to_string(config.precision));
    print_fact("Ranks", std::to_string(job.ranks) + " at stage " + std::to_string(config.stage) + ", with " +
                            std::to_string(group.size()) + "-way expert parallelism");
  }

  // The ranks divide one batch, so their number changes only the rounding.
  const auto step = [&](Position now) {
    const gpt::Batch batch = corpus.batch(now.step, flags.seed, 16);
    const int tokens = static_cast<int>(batch.inputs.size());
    optimizer.set_learning_rate(0.01 * rate_factor(now.step, now.steps));
    const double loss = model.train(optimizer, batch, tokens * job.rank / job.ranks,
                                    tokens * (job.rank + 1) / job.ranks, static_cast<double>(job.ranks) / tokens);
    const zc::StepResult result = optimizer.step();
    return StepRecord{
        now.step,        tokens, job.mean(loss), optimizer.learning_rate(), result.grad_norm(), result.loss_scale(),
        result.applied()};
  };
  if (!training.run([] { return 300; }, step)) return;
  if (const auto& progress = training.progress()) {
    std::cout << "\nThe loss is " << with_decimals(progress->loss(), 3)
              << " nats per byte. The text's bigram entropy is " << with_decimals(corpus.bigram_entropy(), 3) << "."
              << std::endl;
  }
}

}  // namespace
}  // namespace moe

int main(int argc, char** argv) {
  return example::run_job([&](const example::Job& job) {
    const example::Flags flags = example::parse_flags(argc, argv, {"checkpoint"});
    if (flags.checkpoint) example::catch_stop_signals();
    moe::train(job, flags,
               flags.data ? gpt::Corpus::from_file(*flags.data) : gpt::Corpus::from_project(ZEROCORE_SOURCE_DIR));
  });
}
