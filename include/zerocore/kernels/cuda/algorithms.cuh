// Work on a GPU's state that is off the hot path, written with Thrust.
#pragma once

#include <thrust/execution_policy.h>
#include <thrust/for_each.h>
#include <thrust/iterator/counting_iterator.h>
#include <thrust/transform_reduce.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <new>
#include <optional>
#include <stdexcept>

#include <zerocore/binding/arithmetic.hpp>
#include <zerocore/kernels/cuda/cuda_handles.hpp>
#include <zerocore/kernels/cuda/lanes.cuh>

namespace zerocore::detail::gpu {

/// Runs Thrust's algorithms on a stream that is otherwise idle, so Thrust's waits, which have no timeout, never wait
/// for another rank. It is also their allocator: freeing their temporary memory each time would wait for the whole GPU.
class ThrustRunner {
 public:
  using value_type = char;  // NOLINT(readability-identifier-naming)

  explicit ThrustRunner(int device) : device_(device) {}

  /// Nothing if it has no room, or if the thread has a pending error of the user's, which Thrust would take as its own.
  template <class Algorithm>
  std::optional<std::int64_t> run(const Algorithm& algorithm) {
    const OnDevice current(device_);
    if (cudaPeekAtLastError() != cudaSuccess) return std::nullopt;
    if (!stream_) stream_ = make_stream();
    try {
      return algorithm(thrust::cuda::par(*this).on(stream_.get()), thrust::counting_iterator<std::int64_t>(0));
    } catch (const std::bad_alloc&) {
      return std::nullopt;
    } catch (const std::runtime_error& error) {
      fail<Error>("CUDA failed while examining the optimizer's state: ", error.what());
    }
  }

  char* allocate(std::ptrdiff_t bytes) {
    if (bytes > bytes_) workspace_.reset(static_cast<char*>(cuda_allocate(Memory::device, bytes)));
    bytes_ = workspace_ ? std::max(bytes_, bytes) : 0;
    if (!workspace_) throw std::bad_alloc();
    return workspace_.get();
  }
  void deallocate(char*, std::size_t) {}

 private:
  int device_;
  CudaStream stream_;
  std::unique_ptr<char, CudaFree> workspace_{nullptr, {Memory::device}};
  std::ptrdiff_t bytes_ = 0;
};

/// Each thread of these takes one block of a row.
using AlgorithmLanes = Lanes<Threads<4, 1>, 4>;

/// The first element of a block whose magnitude has at least these bits, or else the size of the row.
template <class View>
struct FirstTooLarge {
  View state;
  Row row;
  std::uint32_t least_bits;

  ZEROCORE_KERNEL std::int64_t operator()(std::int64_t block) const {
    using V = AlgorithmLanes;
    const auto reached = abs(state.template master<V>(row.offset + block * V::size)).bits() + (float_sign - least_bits);
    const std::uint32_t from_end = largest((reached >> 31) * (V::Bits(V::size) - V::Bits::lane_numbers()));
    return from_end == 0 ? row.size : (block + 1) * V::size - from_end;
  }
};

template <class T>
struct CountZeros {
  const T* values;
  std::int64_t size;

  ZEROCORE_KERNEL std::int64_t operator()(std::int64_t block) const {
    using V = AlgorithmLanes;
    const V::Bits is_zero = ((V::load(in_global_memory(values) + block * V::size).bits() & float_infinity) - 1U) >> 31;
    V ones = V::from_bits(is_zero * V(1.0F).bits());
    clear_padding(ones, size - block * V::size);
    return static_cast<std::int64_t>(ones.sum());
  }
};

template <class View>
struct SwapWithAverage {
  View state;
  float* average;
  std::int64_t offset;

  ZEROCORE_KERNEL void operator()(std::int64_t block) const {
    const std::int64_t at = offset + block * AlgorithmLanes::size;
    const auto master = state.template master<AlgorithmLanes>(at);
    state.set_master(at, AlgorithmLanes::load(in_global_memory(average) + at));
    master.store(in_global_memory(average) + at);
  }
};

struct Least {
  ZEROCORE_KERNEL std::int64_t operator()(std::int64_t a, std::int64_t b) const { return a < b ? a : b; }
};
struct Total {
  ZEROCORE_KERNEL std::int64_t operator()(std::int64_t a, std::int64_t b) const { return a + b; }
};

template <class View>
class ThrustAlgorithms final : public DeviceAlgorithms {
 public:
  explicit ThrustAlgorithms(ThrustRunner& runner) : runner_(runner) {}

  std::optional<std::int64_t> find_master(const StateArrays& state, Row row, std::uint32_t least_bits) override {
    return reduce(FirstTooLarge<View>{{state}, row, least_bits}, row.size, row.size, Least());
  }

  std::optional<std::int64_t> count_zeros(const std::byte* sum, bool narrow, std::int64_t size) override {
    using Weight = typename View::WeightType;
    if (narrow) return reduce(CountZeros<Weight>{reinterpret_cast<const Weight*>(sum), size}, size, 0, Total());
    return reduce(CountZeros<float>{reinterpret_cast<const float*>(sum), size}, size, 0, Total());
  }

  bool swap_with_average(const StateArrays& state, float* average, Row row) override {
    const auto swap = [&](auto policy, auto first) {
      thrust::for_each_n(policy, first, blocks(row.size), SwapWithAverage<View>{{state}, average, row.offset});
      return 0;
    };
    return runner_.run(swap).has_value();
  }

 private:
  static std::int64_t blocks(std::int64_t size) { return divide_up(size, AlgorithmLanes::size); }

  template <class Term, class Combine>
  std::optional<std::int64_t> reduce(const Term& term, std::int64_t size, std::int64_t start, Combine combine) {
    return runner_.run([&](auto policy, auto first) {
      return thrust::transform_reduce(policy, first, first + blocks(size), term, start, combine);
    });
  }

  ThrustRunner& runner_;
};

}  // namespace zerocore::detail::gpu
