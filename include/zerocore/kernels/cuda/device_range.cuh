#pragma once

#include <thrust/device_ptr.h>

#include <cstddef>
#include <span>

namespace zerocore {

/// Elements in a GPU's memory, as Thrust's algorithms and Gradients::add take them. It owns nothing.
template <class T>
class DeviceRange {
 public:
  /// From a view of weights or gradients.
  explicit DeviceRange(std::span<T> view) : DeviceRange(thrust::device_ptr<T>(view.data()), view.size()) {}
  DeviceRange(thrust::device_ptr<T> first, std::size_t size) : first_(first), size_(size) {}

  [[nodiscard]] thrust::device_ptr<T> data() const { return first_; }
  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] thrust::device_ptr<T> begin() const { return first_; }
  [[nodiscard]] thrust::device_ptr<T> end() const { return first_ + static_cast<std::ptrdiff_t>(size_); }

 private:
  thrust::device_ptr<T> first_;
  std::size_t size_;
};

}  // namespace zerocore
