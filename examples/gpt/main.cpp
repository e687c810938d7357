// Trains a small byte-level GPT on MPI ranks. examples/run builds and starts it.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <iostream>
#include <sstream>
#include <string>

#include "common/flags.hpp"
#include "common/job.hpp"
#include "common/report.hpp"
#include "common/stop.hpp"
#include "common/text.hpp"
#include "common/training.hpp"
#include "gpt/corpus.hpp"
#include "gpt/model.hpp"
#include "gpt/trainer.hpp"

namespace gpt {
namespace {

using namespace example;

/// A slow machine still gets enough steps to learn, and a fast one not so many that it learns a small text by heart.
std::int64_t steps_in_a_minute(double seconds_per_step) {
  return 100 * std::llround(std::clamp(55 / seconds_per_step, 400.0, 3000.0) / 100);
}

std::int64_t count_parameters(const Model& model) {
  std::size_t count = 0;
  for (const Tensor& tensor : model.tensors()) count += tensor.size();
  return static_cast<std::int64_t>(count);
}

void train(const Job& job, const Flags& flags, const Corpus& corpus) {
  const Config config;
  Model model(config);
  Trainer trainer(job, flags, model, corpus);
  Training training(job, flags, trainer.optimizer());
  if (job.leads()) {
    print_fact("Text", corpus.name() + ", " + as_size(corpus.size()));
    print_fact("Model", "a GPT of " + std::to_string(config.blocks) + " blocks and " +
                            with_commas(count_parameters(model)) + " parameters, in " +
                            to_string(trainer.config().precision));
    print_sharding(trainer.optimizer(), trainer.config());
    if (trainer.config().deepspeed)
      std::cout << '\n' << printable((std::ostringstream() << *trainer.config().deepspeed).str());
  }

  const bool finished = training.run([&] { return steps_in_a_minute(trainer.seconds_per_step()); },
                                     [&](Position now) { return trainer.step(now.step, now.steps); });
  if (!finished) return;
  if (const auto& progress = training.progress()) {
    std::cout << "\nAfter " << as_duration(progress->seconds()) << " the loss is " << with_decimals(progress->loss(), 3)
              << " nats per byte. The text's bigram entropy is " << with_decimals(corpus.bigram_entropy(), 3) << "."
              << std::endl;
  }
  const std::string sample = trainer.generate(flags.sample);
  if (!sample.empty()) print_sample(sample);
}

}  // namespace
}  // namespace gpt

int main(int argc, char** argv) {
  return example::run_job([&](const example::Job& job) {
    const example::Flags flags = example::parse_flags(argc, argv, {"checkpoint", "config", "optimizer"});
    if (flags.checkpoint) example::catch_stop_signals();
    const auto corpus =
        flags.data ? gpt::Corpus::from_file(*flags.data) : gpt::Corpus::from_project(ZEROCORE_SOURCE_DIR);
    gpt::train(job, flags, corpus);
  });
}
