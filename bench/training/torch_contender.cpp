// zerocore's entry in the race that compare.py describes: torch_contender NAME FOLDER.
#include <ATen/DeviceAccelerator.h>

#include <chrono>
#include <filesystem>
#include <fstream>
#include <stdexcept>
#include <string>

#include <zerocore/runtime.hpp>
#if defined(CONTENDER_WITH_MPI)
#include <zerocore/mpi.hpp>
#endif

#include "bench/peers/protocol.hpp"
#include "bench/training/decoder.hpp"

namespace {

template <class... Comm>
void compete(const std::filesystem::path& folder, const Comm&... comm) {
  namespace zc = zerocore;
  using Clock = std::chrono::steady_clock;
  const auto task = nlohmann::json::parse(std::ifstream(folder / "task.json"));
  const auto shape = task.at("shape").get<decoder::Shape>();
  const bool on_gpu = task.at("device") == "cuda";
  const at::Device device = on_gpu ? at::Device(at::kCUDA, 0) : at::kCPU;

  at::manual_seed(0);
  const at::Tensor tokens = torch::randint(shape.vocabulary, {shape.batch, shape.length + 1}, at::kLong).to(device);
  decoder::Decoder net(shape, device);
  zc::TorchModel model(net);
  zc::AnyOptimizer optimizer(model,
                             {.precision = zc::Config::parse<zc::Config::Precision>(task.value("precision", "bf16")),
                              .stage = task.value("stage", 2),
                              .device = on_gpu ? zc::Config::Device::cuda : zc::Config::Device::host,
                              .options = {.groups = {{.lr = task.at("rate").get<double>()}}, .max_grad_norm = 1.0}},
                             comm...);
  if (on_gpu) {
    at::accelerator::emptyCache();
    at::accelerator::resetPeakStats(0);
  }

  const auto now = [&] {
    if (on_gpu) at::accelerator::synchronizeDevice(0);
    return Clock::now();
  };
  const auto peak_bytes = [&] {
    if (!on_gpu) return bench::peak_resident_bytes();
    return at::accelerator::getDeviceStats(0).allocated_bytes[0].peak + optimizer.memory().bytes(zc::Memory::device);
  };
  bench::serve(folder, optimizer.rank(), [&](const std::string& order) -> bench::Reply {
    Clock::time_point start;
    at::Tensor loss;
    for (int step = 0; step < (on_gpu ? 2 : 1); ++step) {
      optimizer.barrier();
      start = now();
      loss = net.loss(tokens);
      model.backward(loss);
      if (order == "update") start = now();
      if (!optimizer.step().applied()) throw std::runtime_error("a step was skipped, so its time means nothing");
    }
    return {zc::Seconds(now() - start).count(), peak_bytes(), loss.item<double>()};
  });
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) return 2;
#if defined(CONTENDER_WITH_MPI)
  MPI_Init(nullptr, nullptr);
  compete(argv[2], zerocore::MpiComm{MPI_COMM_WORLD});
  MPI_Finalize();
#else
  compete(argv[2]);
#endif
}
