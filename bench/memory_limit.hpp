#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <new>
#include <span>

#include <zerocore/device/host_device.hpp>
#include <zerocore/device/host_threads.hpp>

namespace bench {

/// An array in huge pages, as the optimizer's are.
template <class T>
class Array : public std::span<T> {
 public:
  Array(std::int64_t size, T value)
      : std::span<T>(static_cast<T*>(zerocore::HostDevice::allocate(zerocore::Memory::host, size * element)),
                     static_cast<std::size_t>(size)) {
    if (this->data() == nullptr) throw std::bad_alloc();
    std::fill(this->begin(), this->end(), value);
  }
  Array(const Array&) = delete;
  Array& operator=(const Array&) = delete;
  ~Array() { zerocore::HostDevice::deallocate(zerocore::Memory::host, this->data(), std::ssize(*this) * element); }

 private:
  static constexpr std::int64_t element = sizeof(T);
};

/// Gives each of OpenMP's threads one stretch of [0, size).
template <class Work>
void on_all_threads(std::int64_t size, const Work& work) {
  const int threads = zerocore::detail::most_threads();
#pragma omp parallel for
  for (int thread = 0; thread < threads; ++thread) work(size * thread / threads, size * (thread + 1) / threads);
}

/// A memcpy that reads and writes `bytes` in all.
class Copy {
 public:
  explicit Copy(std::int64_t bytes) : from_(bytes / 2, 1), to_(bytes / 2, 0) {}

  void on_this_thread() { run(0, std::ssize(to_)); }
  void on_all_threads() {
    bench::on_all_threads(std::ssize(to_), [&](std::int64_t begin, std::int64_t end) { run(begin, end); });
  }

 private:
  void run(std::int64_t begin, std::int64_t end) {
    std::memcpy(to_.data() + begin, from_.data() + begin, static_cast<std::size_t>(end - begin));
  }

  Array<char> from_;
  Array<char> to_;
};

#if defined(__x86_64__)
__attribute__((target_clones("avx512f", "avx2", "default")))
#endif
inline void
touch_state(const std::uint16_t* gradients, float* a, float* b, float* c, std::uint16_t* weights, std::int64_t count) {
#pragma omp simd
  for (std::int64_t i = 0; i < count; ++i) {
    const auto gradient = static_cast<float>(gradients[i]);
    a[i] += gradient;
    b[i] += gradient;
    c[i] += gradient;
    weights[i] = gradients[i];
  }
}

/// The memory traffic of a mixed-precision AdamW step, with next to no arithmetic: one memcpy of the gradients, then
/// one pass that reads them, rewrites three fp32 arrays and writes the weights.
class MemoryLimit {
 public:
  static constexpr std::int64_t bytes_per_parameter = 2 + 2 + 2 + 3 * 8 + 2;

  explicit MemoryLimit(std::int64_t size)
      : size_(size), given_(size, 1), gradients_(size, 0), weights_(size, 0), state_(3 * (size + skew), 0) {}

  void run() {
    on_all_threads(size_, [&](std::int64_t begin, std::int64_t end) {
      std::memcpy(gradients_.data() + begin, given_.data() + begin, 2 * static_cast<std::size_t>(end - begin));
    });
    on_all_threads(size_, [&](std::int64_t begin, std::int64_t end) {
      float* const first = state_.data() + begin;
      touch_state(gradients_.data() + begin, first, first + size_ + skew, first + 2 * (size_ + skew),
                  weights_.data() + begin, end - begin);
    });
  }

 private:
  /// Keeps the arrays from collective call in the same cache sets, which would flatter us.
  static constexpr std::int64_t skew = std::int64_t{5} * 64;

  std::int64_t size_;
  Array<std::uint16_t> given_;
  Array<std::uint16_t> gradients_;
  Array<std::uint16_t> weights_;
  Array<float> state_;
};

}  // namespace bench
