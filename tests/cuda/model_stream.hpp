#pragma once

#include <cstring>
#include <memory>
#include <span>

#include <zerocore/kernels/cuda/cuda_handles.hpp>

namespace gpus {

/// A framework's stream. What it writes is written late, as by a backward pass that the host has only queued.
class ModelStream {
 public:
  ModelStream() { reserve(64 << 10); }
  ModelStream(const ModelStream&) = delete;
  ModelStream& operator=(const ModelStream&) = delete;
  ~ModelStream() { zerocore::detail::cuda_succeeded(cudaStreamSynchronize(get())); }

  [[nodiscard]] cudaStream_t get() const { return stream_.get(); }

  void upload(void* device, std::span<const std::byte> host) {
    const std::size_t at = take(host.size());
    copy(device, std::memcpy(&host_[at], host.data(), host.size()), host.size());
  }

  /// A copy in device memory, good for the work that is queued next. Every other one is too ill aligned for a pack.
  const void* place(std::span<const std::byte> host) {
    const std::size_t at = take(host.size() + 4) + (++placed_ % 2 == 0 ? 4 : 0);
    copy(&device_[at], std::memcpy(&host_[at], host.data(), host.size()), host.size());
    return &device_[at];
  }

  void download(std::span<std::byte> host, const void* device) {
    const std::size_t at = take(host.size());
    copy(&host_[at], device, host.size());
    drain();
    std::memcpy(host.data(), &host_[at], host.size());
  }

 private:
  using Memory = zerocore::Memory;
  using Bytes = std::unique_ptr<std::byte[], zerocore::detail::CudaFree>;

  void copy(void* to, const void* from, std::size_t bytes) const {
    const zerocore::detail::OnDevice current(index_);
    zerocore::detail::check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, get()), "copying for the model");
  }

  void drain() {
    const zerocore::detail::OnDevice current(index_);
    zerocore::detail::check_cuda(cudaStreamSynchronize(get()), "running the model");
    used_ = 0;
  }

  std::size_t take(std::size_t bytes) {
    bytes = (bytes / 256 + 1) * 256;
    if (used_ + bytes > capacity_) drain();
    if (bytes > capacity_) reserve(2 * bytes);
    return std::exchange(used_, used_ + bytes);
  }

  void reserve(std::size_t bytes) {
    const zerocore::detail::OnDevice current(index_);
    for (const Memory memory : {Memory::host, Memory::device}) {
      void* const data = zerocore::detail::cuda_allocate(memory, static_cast<std::int64_t>(bytes));
      if (data == nullptr) throw std::bad_alloc();
      (memory == Memory::host ? host_ : device_) = Bytes(static_cast<std::byte*>(data), {memory});
    }
    capacity_ = bytes;
  }

  int index_ = zerocore::detail::current_cuda_device();
  zerocore::detail::CudaStream stream_ = zerocore::detail::make_stream();
  Bytes host_, device_;
  std::size_t capacity_ = 0, used_ = 0, placed_ = 0;
};

}  // namespace gpus
