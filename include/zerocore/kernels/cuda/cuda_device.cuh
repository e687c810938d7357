#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>

#include <zerocore/binding/composition.hpp>
#include <zerocore/device/compute_device.hpp>
#include <zerocore/kernels/cuda/cuda_resources.cuh>
#include <zerocore/kernels/cuda/late_update.cuh>
#include <zerocore/kernels/kernel_launch.hpp>
#include <zerocore/numeric/affinity.hpp>
#include <zerocore/storage/fp32.hpp>

namespace zerocore {

/// The model computes on the GPU that is current when this is constructed. Weights and gradients are in its memory, and
/// are ready for work that is queued on the model's stream. The host's share of the state is in pinned memory.
class CudaDevice {
 public:
  struct Options {
    /// Where the model's own work runs. It must outlive the optimizer. With cudaStreamPerThread, each call works on the
    /// stream of the thread that makes it, after what earlier calls queued on other threads' streams.
    cudaStream_t stream = cudaStreamLegacy;
  };

  /// Throws an Error that says so where there is no GPU or no driver.
  CudaDevice() : CudaDevice(Options{}) {}
  explicit CudaDevice(const Options& options) : index_(detail::current_cuda_device()), model_stream_(options.stream) {}

  [[nodiscard]] int index() const { return index_; }

  [[nodiscard]] void* allocate(Memory memory, std::int64_t bytes) const {
    const detail::OnDevice current(index_);
    return detail::cuda_allocate(memory, bytes);
  }

  void deallocate(Memory memory, void* pointer, std::int64_t) const {
    const detail::OnDevice current(index_);
    own_ ? own_->free(memory, pointer) : detail::CudaFree{memory}(pointer);
  }

  // The rest is for the engine. See AcceleratorDevice.

  [[nodiscard]] cudaStream_t model_stream() const { return model_stream_; }

  /// Those of the GPU's NUMA node, which toolkits before 12.2 cannot tell.
  [[nodiscard]] detail::CoreSet nearest_cores() const {
    int node = -1;
#if CUDART_VERSION >= 12020
    if (!detail::cuda_succeeded(cudaDeviceGetAttribute(&node, cudaDevAttrHostNumaId, index_))) node = -1;
#endif
    return node < 0 ? detail::CoreSet() : detail::cores_of_numa_node(node);
  }

  /// Creates the streams and the workspace. Copies that were made before this stay apart.
  DeviceQueue open() {
    const detail::OnDevice current(index_);
    own_ = detail::CudaResources::make(model_stream_, index_);
    return {index_, cuda_stream(StreamRole::network)};
  }

  void copy(StreamRole stream, void* to, const void* from, std::int64_t bytes) {
    const detail::OnDevice current(index_);
    detail::check_cuda(cudaMemcpyAsync(to, from, detail::to_size(bytes), cudaMemcpyDefault, cuda_stream(stream)),
                       "copying");
  }

  void zero(StreamRole stream, void* to, std::int64_t bytes) {
    const detail::OnDevice current(index_);
    detail::check_cuda(cudaMemsetAsync(to, 0, detail::to_size(bytes), cuda_stream(stream)), "clearing memory");
  }

  EventId record(StreamRole stream) {
    if (stream == StreamRole::compute) follow_caller();
    const detail::OnDevice current(index_);
    return events(stream).record(cuda_stream(stream));
  }

  void wait(StreamRole waiting, StreamRole awaited, EventId event) {
    const detail::OnDevice current(index_);
    events(awaited).make_wait(cuda_stream(waiting), event);
    if (waiting == StreamRole::compute && is_per_thread())
      events(waiting).record(model_stream_);  // for `follow_caller`
  }

  void follow_caller() {
    if (!is_per_thread()) return;
    const detail::OnDevice current(index_);
    events(StreamRole::compute).make_wait(model_stream_, events(StreamRole::compute).latest());
  }

  bool is_complete(StreamRole stream, EventId event) {
    const detail::OnDevice current(index_);
    return events(stream).reached(event);
  }

  [[nodiscard]] std::int64_t free_bytes() const {
    const detail::OnDevice current(index_);
    std::size_t free = 0;
    std::size_t total = 0;
    detail::check_cuda(cudaMemGetInfo(&free, &total), "asking for the free memory");
    return static_cast<std::int64_t>(free);
  }

  [[nodiscard]] bool can_read(const void* pointer) const {
    const detail::OnDevice current(index_);
    cudaPointerAttributes where{};
    detail::check_cuda(cudaPointerGetAttributes(&where, pointer), "looking up a pointer");
    return where.type == cudaMemoryTypeDevice ? where.device == index_ : where.type != cudaMemoryTypeUnregistered;
  }

  template <class Kernel, bool Measured>
  void launch(StreamRole stream, const KernelLaunch<Kernel, Measured>& kernels) {
    const detail::OnDevice current(index_);
    launcher(stream).template run<Measured>(kernels.tasks());
  }

  detail::StreamControl& stream_control() { return *own_; }

  template <class Update, class Rule>
  std::unique_ptr<detail::LateUpdate> late_update(const detail::BoundRule<Rule>& rule,
                                                  std::span<const detail::Task<Update>> tasks) {
    return std::make_unique<detail::gpu::BoundLateUpdate<Update, Rule>>(own_->on_compute, index_, rule, tasks);
  }

  /// For the masters of a StateView.
  template <class View>
  detail::DeviceAlgorithms* algorithms(detail::Composition& owner) {
    using Masters = detail::StateView<typename View::WeightType, typename View::MasterType, Fp32Moments>;
    return owner.make<detail::gpu::ThrustAlgorithms<Masters>>(own_->algorithms);
  }

 private:
  [[nodiscard]] bool is_per_thread() const {
    return model_stream_ == cudaStreamPerThread || (model_stream_ == nullptr && detail::null_stream_is_per_thread);
  }

  [[nodiscard]] cudaStream_t cuda_stream(StreamRole stream) const {
    const std::array streams{model_stream_, own_->upload.get(), own_->download.get(), own_->network.get()};
    return streams.at(static_cast<std::size_t>(stream));
  }
  detail::CudaEvents& events(StreamRole stream) { return own_->events.at(static_cast<std::size_t>(stream)); }
  detail::gpu::Launcher& launcher(StreamRole stream) {
    return stream == StreamRole::compute ? own_->on_compute : own_->on_network;
  }

  int index_;
  cudaStream_t model_stream_;
  std::shared_ptr<detail::CudaResources> own_;
};

static_assert(AcceleratorDevice<CudaDevice>);

}  // namespace zerocore
