// Trains a small byte-level language model with cuBLAS, on a GPU for each MPI rank. examples/run cuda starts it.
#include <algorithm>
#include <iostream>
#include <optional>
#include <random>
#include <zerocore/mpi.hpp>

#include "common/flags.hpp"
#include "common/job.hpp"
#include "common/progress.hpp"
#include "common/report.hpp"
#include "common/schedule.hpp"
#include "common/step_log.hpp"
#include "common/text.hpp"
#include "cuda/trainer.cuh"
#include "gpt/corpus.hpp"

namespace mlp {
namespace {

using namespace example;

void choose_gpu(const Job& job) {
  int gpus = 0;
  if (const cudaError_t result = cudaGetDeviceCount(&gpus); result != cudaSuccess) {
    throw std::runtime_error(std::string("this example needs an NVIDIA GPU: ") + cudaGetErrorString(result));
  }
  if (gpus < job.ranks)
    throw std::invalid_argument("--ranks can be at most the number of GPUs, " + std::to_string(gpus));
  check(cudaSetDevice(job.rank));
}

void train(const Job& job, const Flags& flags, const gpt::Corpus& corpus) {
  Sizes sizes;
  sizes.batch = static_cast<int>(std::min<std::int64_t>(sizes.batch, corpus.size() - sizes.context));
  Trainer trainer(sizes, flags.stage, zc::NcclComm(zc::MpiComm(MPI_COMM_WORLD)));

  const std::int64_t steps = flags.steps.value_or(2000);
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
    const double rate = 1e-3 * rate_factor(step, steps);
    const auto [result, loss] = trainer.step(corpus.read(start(random), trainer.window()), rate);
    const StepRecord record{step,
                            std::int64_t{sizes.batch} * job.ranks,
                            job.mean(loss),
                            rate,
                            result.grad_norm(),
                            result.loss_scale(),
                            result.applied()};
    if (log) log->write(record);
    if (progress) progress->record(record);
  }

  if (!progress) return;
  const zc::MemoryUsage memory = trainer.optimizer().memory();
  std::cout << "\nThe loss is " << with_decimals(progress->loss(), 3) << " nats per byte. The text's bigram entropy is "
            << with_decimals(corpus.bigram_entropy(), 3) << ".\nThe optimizer holds "
            << as_size(memory.bytes(zc::Memory::device)) << " on each GPU and "
            << as_size(memory.bytes(zc::Memory::host)) << " on the host." << std::endl;
}

}  // namespace
}  // namespace mlp

int main(int argc, char** argv) {
  return example::run_job([&](const example::Job& job) {
    const example::Flags flags = example::parse_flags(argc, argv);
    if (flags.precision != "bf16") throw std::invalid_argument("this example's --precision can only be bf16");
    const auto corpus =
        flags.data ? gpt::Corpus::from_file(*flags.data) : gpt::Corpus::from_project(ZEROCORE_SOURCE_DIR);
    mlp::choose_gpu(job);
    mlp::train(job, flags, corpus);
  });
}
