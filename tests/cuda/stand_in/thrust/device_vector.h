#pragma once

#include <memory>
#include <new>

#include "../cuda_runtime.h"
#include "device_ptr.h"

namespace thrust {

/// Its elements start as the stand-in's memory does, and not as zeros.
template <class T>
class device_vector {  // NOLINT(readability-identifier-naming)
 public:
  explicit device_vector(std::size_t size) : size_(size) {
    void* memory = nullptr;
    if (cudaMalloc(&memory, size * sizeof(T)) != cudaSuccess) throw std::bad_alloc();
    memory_.reset(static_cast<T*>(memory));
  }

  [[nodiscard]] device_ptr<T> data() { return device_ptr<T>(memory_.get()); }
  [[nodiscard]] device_ptr<const T> data() const { return device_ptr<const T>(memory_.get()); }
  [[nodiscard]] std::size_t size() const { return size_; }

 private:
  std::unique_ptr<T, cudaError_t (*)(void*)> memory_{nullptr, cudaFree};
  std::size_t size_;
};

}  // namespace thrust
