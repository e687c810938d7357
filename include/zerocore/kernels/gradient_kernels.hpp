#pragma once

#include <concepts>
#include <cstdint>

#include <zerocore/kernels/packing_kernels.hpp>
#include <zerocore/numeric/kernel.hpp>
#include <zerocore/numeric/random_bits.hpp>
#include <zerocore/numeric/streaming.hpp>

namespace zerocore::detail {

/// Takes in a gradient that the framework owns, which is neither aligned nor padded. Without a target it only reads.
template <class T>
struct AddKernel {
  using Row = detail::Row;
  static constexpr int granule = 1;

  const T* source;
  T* target;
  bool keep;          ///< Adds to the target, instead of replacing it.
  bool non_temporal;  ///< The target is too large to be read again from a cache.

  template <class V>
  ZEROCORE_KERNEL V apply(const Row& row, std::int64_t at) const {
    const T* from = in_global_memory(source) + row.offset + at;
    alignas(16) T padded[to_size(V::size)];
    const std::int64_t remaining = row.size - at;
    if (__builtin_expect(!V::on_gpu && remaining < V::size, 0)) {
      for (int lane = 0; lane < V::size; ++lane) padded[lane] = lane < remaining ? from[lane] : T{};
      from = padded;
    }
    const V value = load<V>(from, remaining);
    if (target == nullptr) return value;
    T* to = in_global_memory(target) + row.offset + at;
    if (!keep) {
      copy<V>(to, from, value);
      return value;
    }
    (V::load(to) + value).store(to);
    return V::load(to);
  }

  template <class V>
  ZEROCORE_KERNEL V result(const Row& row, std::int64_t at) const {
    return V::load((target != nullptr ? target : source) + row.offset + at);
  }

 private:
  /// A GPU has no cheap memory to pad a block in, and cannot load a misaligned one.
  template <class V>
  ZEROCORE_KERNEL static V load(const T* from, [[maybe_unused]] std::int64_t remaining) {
    if constexpr (V::on_gpu) {
      if (__builtin_expect(remaining < V::size || reinterpret_cast<std::uintptr_t>(from) % 16 != 0, 0)) {
        return V::load_singly(from, remaining);
      }
    }
    return V::load(from);
  }

  template <class V>
  ZEROCORE_KERNEL void copy(T* to, const T* from, const V& value) const {
    if constexpr (V::on_gpu && std::same_as<T, bf16>)  // It is exact, and `store` would round it.
      return (value.bits() >> 16).store(reinterpret_cast<std::uint16_t*>(to));
    if constexpr (V::on_gpu) return value.store(to);
    constexpr std::size_t bytes = sizeof(T) * V::size;
    if (non_temporal) return stream_to<bytes>(to, from);
    memcpy(to, from, bytes);
  }
};

/// The gradients that meet in one sum, in rank order.
struct Terms {
  const void* own = nullptr;  ///< Indexed by Row::source, or by Row::offset if `own_is_share`.
  int own_position = -1;      ///< Its place in the order, or -1 where this rank gives nothing.
  const void* received = nullptr;
  std::int64_t stride = 0;  ///< Elements from one received term to the next.
  int count = 0;
  int divisor = 1;
  bool stochastic = false;    ///< How a 16-bit result is rounded.
  std::uint32_t counter = 0;  ///< For the random bits of the sum's first element.
  bool own_is_share = false;
  Packing packing{};  ///< Of the received terms.
};

/// Adds terms in fp32, divides by the number of ranks, and stores the mean or adds it to the sum.
template <class From, class To>
class SumKernel {
 public:
  using Row = detail::Row;
  static constexpr int granule = 1;

  /// `keep` and `non_temporal` are as in AddKernel.
  SumKernel(const Terms& terms, void* sum, bool keep, bool non_temporal = false)
      : terms_(terms), sum_(static_cast<To*>(sum)), keep_(keep), non_temporal_(non_temporal) {
    while (shrink_ * static_cast<float>(terms.divisor) > 1) shrink_ /= 2;
    divisor_ = shrink_ * static_cast<float>(terms.divisor);
  }

  template <class V>
  ZEROCORE_KERNEL V apply(const Row& row, std::int64_t at) const {
    const From* const own = static_cast<const From*>(terms_.own);
    const From* const received = static_cast<const From*>(terms_.received);
    V total = 0.0F;
    ZEROCORE_DETAIL_KEEP_ROLLED for (int position = 0, others = 0; position < terms_.count; ++position) {
      const bool is_own = position == terms_.own_position;
      const std::int64_t first = !is_own               ? others++ * terms_.stride + row.offset
                                 : terms_.own_is_share ? row.offset
                                                       : row.source;
      if (__builtin_expect(terms_.packing.bits > 0 && !is_own, 0)) {
        total = total + unpacked<V>(terms_.packing, terms_.received, first + at) * shrink_;
      } else {
        total = total + V::load(in_global_memory(is_own ? own : received) + first + at) * shrink_;
      }
    }
    if (divisor_ != 1) total = total / divisor_;
    if (keep_) total = result<V>(row, at) + total;
    if constexpr (!std::same_as<To, float>) {
      if (terms_.stochastic) total = round_stochastically(total, row.offset + at);
    }
    if constexpr (!V::on_gpu) {
      if (non_temporal_) {
        alignas(64) To rounded[to_size(V::size)];
        total.store(rounded);
        stream_to<sizeof(rounded)>(sum_ + row.offset + at, rounded);
        return V::load(rounded);
      }
    }
    total.store(in_global_memory(sum_) + row.offset + at);
    return result<V>(row, at);
  }

  template <class V>
  ZEROCORE_KERNEL V result(const Row& row, std::int64_t at) const {
    return V::load(in_global_memory(sum_) + row.offset + at);
  }

 private:
  /// Leaves `store` nothing to round, but for f16's denormals.
  template <class V>
  [[nodiscard]] ZEROCORE_KERNEL V round_stochastically(const V& value, std::int64_t at) const {
    constexpr int dropped = std::same_as<To, bf16> ? 16 : 13;
    const auto random = RandomBits<typename V::Bits>(terms_.counter, at).draw(0);
    return V::from_bits((with_plain_nan(value).bits() + (random >> (32 - dropped))) & (~0U << dropped));
  }

  Terms terms_;
  To* sum_;
  bool keep_;
  bool non_temporal_;
  /// A power of two that each term is multiplied by, exactly, so that no sum of finite terms overflows.
  float shrink_ = 1;
  float divisor_ = 1;
};

}  // namespace zerocore::detail
