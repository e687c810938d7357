// Fine-tunes GPT-2 with LibTorch on MPI ranks. examples/run gpt2 builds it, and starts it as: gpt2 FOLDER [FLAG...]
#include <ATen/Parallel.h>
#include <sys/resource.h>

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <iostream>
#include <stdexcept>
#include <string>
#include <thread>
#include <zerocore/checkpoint.hpp>
#include <zerocore/mpi.hpp>
#include <zerocore/runtime.hpp>
#include <zerocore/torch.hpp>

#include "common/flags.hpp"
#include "common/job.hpp"
#include "common/progress.hpp"
#include "common/report.hpp"
#include "common/schedule.hpp"
#include "common/stop.hpp"
#include "common/text.hpp"
#include "common/training.hpp"
#include "gpt2/model.hpp"
#include "gpt2/task.hpp"

#if defined(GPT2_WITH_CUDA)
#include "common/gpu.cuh"
#endif

namespace gpt2 {
namespace {

namespace zc = zerocore;
using namespace example;

constexpr std::int64_t default_steps = 50;
constexpr int decayed_group = 0, undecayed_group = 1, matrix_group = 2;

zc::TorchOptions options_for(const Flags& flags) {
  const auto fuses_qkv = [](const std::string& name, const Tensor&) { return name.ends_with(".c_attn.weight"); };
  return {.group =
              [&](const std::string& name, const Tensor& tensor) {
                const bool is_hidden = flags.matrix_rule && name.find(".h.") != std::string::npos;
                return tensor.dim() < 2 ? undecayed_group : is_hidden ? matrix_group : decayed_group;
              },
          .keep_fp32 = [](const std::string& name, const Tensor&) { return name.find(".ln_") != std::string::npos; },
          .matrices =
              [=](const std::string& name, const Tensor& tensor) {
                return std::vector(fuses_qkv(name, tensor) ? 1 : 0, zc::MatrixShape{tensor.size(0), tensor.size(0), 3});
              },
          .along_columns = fuses_qkv};
}

/// The ranks take the sequences in turn, and start over at the end. The seed says where they start.
Tensor read_batch(const Task& task, const Job& job, std::uint64_t seed, std::int64_t step) {
  const std::int64_t first = static_cast<std::int64_t>(seed) * 7919;
  const Tensor tokens = torch::empty({task.batch, task.length + 1}, torch::kInt);
  const std::int64_t row_bytes = tokens.size(1) * tokens.element_size();
  std::ifstream file(task.tokens, std::ios::binary);
  for (std::int64_t row = 0; row < task.batch; ++row) {
    const std::int64_t sequence = (first + ((step - 1) * job.ranks + job.rank) * task.batch + row) % task.sequences;
    file.seekg(sequence * row_bytes).read(static_cast<char*>(tokens[row].data_ptr()), row_bytes);
  }
  if (!file) throw std::runtime_error("cannot read the tokens in '" + task.tokens + "'");
  return tokens.to(torch::kLong);
}

void import_pretrained(zc::OptimizerBase& optimizer, const Task& task) {
  const auto rename = [&](const std::string& name) {
    const std::string body = "transformer.";
    return is_adapter(name) ? "" : task.bare_names && name.starts_with(body) ? name.substr(body.size()) : name;
  };
  const zc::ImportResult result = zc::import_weights(optimizer, task.weights, {.allow_extra = true, .rename = rename});
  for (const std::string& name : result.extra()) {
    const bool is_causal_mask = name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias");
    if (!is_causal_mask) throw std::invalid_argument("the model has a tensor '" + name + "', which GPT-2 has not");
  }
}

/// Adapters go out alone, under PEFT's names.
void export_trained(zc::OptimizerBase& optimizer, const Task& task) {
  const auto rename = [&](const std::string& name) {
    if (task.lora > 0) return is_adapter(name) ? "base_model.model." + name : "";
    return name == "lm_head.weight" ? "" : name;
  };
  zc::export_weights(optimizer, task.output, {.rename = rename});
}

/// The most memory that any rank's process has had at once.
std::int64_t peak_bytes() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  std::int64_t bytes = usage.ru_maxrss * 1024;
  MPI_Allreduce(MPI_IN_PLACE, &bytes, 1, MPI_INT64_T, MPI_MAX, MPI_COMM_WORLD);
  return bytes;
}

void print_model(const zc::Manifest& manifest, const Task& task, const zc::Config& config) {
  std::int64_t trained = 0;
  for (std::size_t index = 0; index < manifest.parameter_count(); ++index) {
    if (manifest.spec(zc::ParamId(index)).trainable) trained += manifest.size(zc::ParamId(index));
  }
  print_fact("Text", with_commas(task.sequences) + " sequences of " + with_commas(task.length) + " tokens");
  print_fact("Model", "GPT-2 with " + with_commas(manifest.element_count()) + " parameters, of which " +
                          with_commas(trained) + " train, in " + to_string(config.precision));
}

void print_result(const Progress& progress, std::int64_t peak) {
  std::cout << "\nAfter " << as_duration(progress.seconds()) << " the loss is " << with_decimals(progress.loss(), 3)
            << " nats per token. The peak memory of a rank was " << as_size(peak) << "." << std::endl;
}

void print_gpu_memory(const zc::MemoryUsage& memory) {
  std::cout << "That is on the host. The optimizer holds " << as_size(memory.bytes(zc::Memory::device))
            << " on each GPU, and " << as_size(memory.bytes(zc::Memory::host)) << " of pinned memory." << std::endl;
}

/// LibTorch works on the default stream, which is a Config's default too.
zc::Config config_for(const Flags& flags, const Task& task) {
  zc::Config config = flags.policies();
  config.options.groups = {{.weight_decay = 0.1}, {.weight_decay = 0}};
  if (flags.matrix_rule) config.options.groups.push_back(flags.matrix_group(0.1));
  config.options.max_grad_norm = 1.0;
  if (task.on_gpu) {
    config.device = zc::Config::Device::cuda;
    config.placement =
        zc::Config::parse<zc::Config::Placement>(task.placement == "auto" ? "automatic" : task.placement);
  }
  return config;
}

void train(const Job& job, const Flags& flags, const Task& task) {
#if defined(GPT2_WITH_CUDA)
  if (task.on_gpu) choose_gpu(job);
#else
  if (task.on_gpu) throw std::invalid_argument("this program was built without CUDA");
#endif
  const at::Device device = task.on_gpu ? at::Device(at::kCUDA, static_cast<at::DeviceIndex>(job.rank)) : at::kCPU;
  Gpt2 net(task.config, task.lora);
  net.move_to(device);
  zc::TorchModel model(net, options_for(flags));
  const zc::Config config = config_for(flags, task);
  zc::AnyOptimizer optimizer(model, config, zc::MpiComm(MPI_COMM_WORLD), zc::ChromeTrace(flags.trace ? 200'000 : 0));
  import_pretrained(optimizer, task);
  Training training(job, flags, optimizer);
  if (job.leads()) {
    print_model(optimizer.manifest(), task, config);
    print_sharding(optimizer, config);
  }

  const auto take_step = [&](Position now) -> StepRecord {
    const double rate = task.rate * rate_factor(now.step, now.steps);
    optimizer.set_learning_rate(rate);

    const Tensor loss = net.loss(read_batch(task, job, flags.seed, now.step).to(device));
    model.backward(loss);
    const zc::StepResult result = optimizer.step();

    return {.step = now.step,
            .tokens = task.batch * task.length * job.ranks,
            .loss = job.mean(loss.item<double>()),
            .learning_rate = rate,
            .grad_norm = result.grad_norm(),
            .loss_scale = result.loss_scale(),
            .applied = result.applied()};
  };
  if (!training.run([] { return default_steps; }, take_step)) return;

  export_trained(optimizer, task);
  const std::int64_t peak = peak_bytes();
  if (!training.progress()) return;
  print_result(*training.progress(), peak);
  if (task.on_gpu) print_gpu_memory(optimizer.memory());
}

}  // namespace
}  // namespace gpt2

int main(int argc, char** argv) {
  return example::run_job([&](const example::Job& job) {
    if (argc < 2) throw std::invalid_argument("start this program with examples/run gpt2");
    const gpt2::Task task = gpt2::read_task(argv[1]);
    const example::Flags flags = example::parse_flags(argc - 1, argv + 1, {"checkpoint", "optimizer"});
    if (flags.checkpoint) example::catch_stop_signals();
    at::set_num_threads(std::max(static_cast<int>(std::thread::hardware_concurrency()) / job.ranks, 1));
    at::manual_seed(flags.seed);
    gpt2::train(job, flags, task);
  });
}
