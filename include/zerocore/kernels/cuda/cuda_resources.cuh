#pragma once

#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <type_traits>
#include <utility>
#include <vector>

#include <zerocore/binding/step_queue.hpp>
#include <zerocore/kernels/cuda/algorithms.cuh>
#include <zerocore/kernels/cuda/cuda_events.hpp>
#include <zerocore/kernels/cuda/launcher.cuh>
#include <zerocore/run_within.hpp>

namespace zerocore::detail {

/// The streams, events and workspaces of one optimizer on a CudaDevice. Every launch uses some buffer, and the engine
/// has waited for all of those by the time that this is destroyed.
class CudaResources final : public StreamControl {
 public:
  CudaStream upload = make_stream();
  CudaStream download = make_stream();
  CudaStream network = make_stream();
  std::array<CudaEvents, 4> events;
  gpu::Launcher on_compute;
  gpu::Launcher on_network{network.get()};
  gpu::ThrustRunner algorithms;

  CudaResources(cudaStream_t model, int device)
      : on_compute(model), algorithms(device), model_(model), device_(device) {}

  static std::shared_ptr<CudaResources> make(cudaStream_t model, int device) {
    return {new CudaResources(model, device), [](CudaResources* own) {
              if (!own->closing_) return delete own;
              run_within(*own->closing_, [own] {
                cudaSetDevice(own->device_);
                delete own;
              });
            }};
  }

  void free(Memory memory, void* pointer) {
    gpu::Workspace freed(static_cast<std::byte*>(pointer), {memory});
    if (closing_) left_.push_back(std::move(freed));
  }

  std::shared_ptr<StepQueue> make_queue(Engine& engine) override { return make_step_queue(engine, *this); }

  void call_in_stream(void (*function)(void*), void* argument) override {
    const OnDevice current(device_);
    check_cuda(cudaLaunchHostFunc(model_, function, argument), "queuing a step's decision");
  }

  std::function<bool()> mark() override {
    const OnDevice current(device_);
    const std::shared_ptr event = std::shared_ptr<CudaEvent::element_type>(make_event());
    check_cuda(cudaEventRecord(event.get(), model_), "recording an event");
    return [event, device = device_] {
      const OnDevice asked(device);
      return has_happened(event.get());
    };
  }

  void reuse_tables() override { on_compute.reuse_lasting(); }

  void require_capturable() const override {
    if (model_ != cudaStreamLegacy && (model_ != nullptr || null_stream_is_per_thread)) return;
    throw UsageError("CUDA cannot capture the legacy default stream: give CudaDevice a stream of your own");
  }

  void begin_capture() override {
    const OnDevice current(device_);
    check_cuda(cudaStreamBeginCapture(model_, cudaStreamCaptureModeThreadLocal), "beginning a capture");
    set_capture(std::make_unique<CudaGraph>(model_, device_));
  }

  std::unique_ptr<Graph> end_capture() override {
    const OnDevice current(device_);
    std::unique_ptr<CudaGraph> made = set_capture(nullptr);
    cudaGraph_t captured = nullptr;
    check_cuda(cudaStreamEndCapture(model_, &captured), "ending a capture");
    const CudaOwner<cudaGraph_t> owner(captured);
    cudaGraphExec_t executable = nullptr;
    check_cuda(cudaGraphInstantiateWithFlags(&executable, captured, 0), "instantiating a graph");
    made->executable.reset(executable);
    return made;
  }

  void close(Seconds timeout) override { closing_ = timeout; }

 private:
  struct CudaGraph final : Graph {
    cudaStream_t stream;
    int device;
    gpu::PinnedTables tables;
    CudaOwner<cudaGraphExec_t> executable;

    CudaGraph(cudaStream_t model, int index) : stream(model), device(index) {}

    void launch() override {
      const OnDevice current(device);
      check_cuda(cudaGraphLaunch(executable.get(), stream), "launching a graph");
    }
  };

  /// Returns the one before.
  std::unique_ptr<CudaGraph> set_capture(std::unique_ptr<CudaGraph> graph) {
    for (CudaEvents& of_stream : events) of_stream.set_capturing(graph != nullptr);
    for (gpu::Launcher* launcher : {&on_compute, &on_network}) launcher->capture_into(graph ? &graph->tables : nullptr);
    return std::exchange(capture_, std::move(graph));
  }

  cudaStream_t model_;
  int device_;
  std::unique_ptr<CudaGraph> capture_;
  std::optional<Seconds> closing_;
  std::vector<gpu::Workspace> left_;  ///< What was freed since `close`.
};

}  // namespace zerocore::detail
