// The GPU's instructions as the host's, telling the stand-in of each access. The launch flushes denormals.
#pragma once

#include <cmath>
#include <cstring>
#include <type_traits>

#include <zerocore/numeric/isa/portable.hpp>

#include "../../../machine.hpp"
#include "../../../team.hpp"

namespace zerocore::detail::gpu {

inline void add(float& a, float b) { a += b; }
inline void subtract(float& a, float b) { a -= b; }
inline void multiply(float& a, float b) { keep_unfused(a *= b); }
inline void divide(float& a, float b) { a /= b; }
inline void square_root(float& a) { a = std::sqrt(a); }
inline void less(std::uint32_t& mask, float a, float b) { mask = a < b ? ~0U : 0; }
inline void equal(std::uint32_t& mask, float a, float b) { mask = a == b ? ~0U : 0; }

__attribute__((noinline)) inline float from_f16(std::uint16_t bits) { return float(f16::from_bits(bits)); }
__attribute__((noinline)) inline std::uint16_t to_f16(float value) { return f16(value).bits(); }

template <int Words>
void load(std::uint32_t* words, const void* from) {
  constexpr std::size_t bytes = sizeof(std::uint32_t) * Words;
  stand_in::touch(from, bytes, bytes, stand_in::Access::read);
  std::memcpy(words, from, bytes);
}

template <int Words>
void store(void* to, const std::uint32_t* words) {
  constexpr std::size_t bytes = sizeof(std::uint32_t) * Words;
  stand_in::touch(to, bytes, bytes, stand_in::Access::write);
  std::memcpy(to, words, bytes);
}

inline void add_times_zero(float& sum, float a) { sum += a * 0; }
inline bool is_nan(float a) { return std::isnan(a); }

inline std::uint32_t pick_bytes(std::uint32_t low, std::uint32_t high, std::uint32_t selector) {
  const std::uint64_t both = std::uint64_t{high} << 32 | low;
  std::uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= static_cast<std::uint32_t>(both >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

inline unsigned thread_index() { return static_cast<unsigned>(stand_in::Team::thread()); }

template <int GroupSize>
std::uint32_t shuffle_xor(std::uint32_t value, int distance) {
  return stand_in::Team::swap(value, distance);
}

inline bool arrives_last(unsigned* counter, int count) {
  *counter = *counter >= static_cast<unsigned>(count - 1) ? 0 : *counter + 1;
  return *counter == 0;
}

template <class T>
T& entry(T* table, std::int64_t index) {
  stand_in::touch(table + index, sizeof(T), alignof(T),
                  std::is_const_v<T> ? stand_in::Access::read : stand_in::Access::write);
  return table[index];
}

}  // namespace zerocore::detail::gpu
