#pragma once

#include <cstddef>

namespace thrust {

template <class T>
class device_ptr {  // NOLINT(readability-identifier-naming)
 public:
  explicit device_ptr(T* address) : address_(address) {}

  [[nodiscard]] T* get() const { return address_; }
  T& operator[](std::ptrdiff_t index) const { return address_[index]; }
  device_ptr operator+(std::ptrdiff_t count) const { return device_ptr(address_ + count); }
  std::ptrdiff_t operator-(device_ptr other) const { return address_ - other.address_; }

 private:
  T* address_;
};

}  // namespace thrust
