// GPU threads as an instruction set, so that they run the very kernels that the host does.
#pragma once

#include <cstdint>

#include <zerocore/kernels/cuda/instructions.cuh>
#include <zerocore/kernels/cuda/tuning.cuh>
#include <zerocore/numeric/lanes.hpp>

#define ZEROCORE_DETAIL_EACH ZEROCORE_DETAIL_UNROLL for (int i = 0; i < Width; ++i)

namespace zerocore::detail::gpu {

/// A "register" is `Width` values in each of `GroupSize` neighbouring threads, which all run the same code.
template <int Width, int GroupSize>
struct Threads {
  static constexpr int width = Width * GroupSize;
  static constexpr bool is_gpu = true;

  struct Float {
    float lane[to_size(Width)];
  };

  struct Word {
    std::uint32_t lane[to_size(Width)];

    ZEROCORE_KERNEL void operator+=(const Word& b) { ZEROCORE_DETAIL_EACH lane[i] += b.lane[i]; }
    ZEROCORE_KERNEL void operator-=(const Word& b) { ZEROCORE_DETAIL_EACH lane[i] -= b.lane[i]; }
    ZEROCORE_KERNEL void operator*=(const Word& b) { ZEROCORE_DETAIL_EACH lane[i] *= b.lane[i]; }
    ZEROCORE_KERNEL void operator&=(const Word& b) { ZEROCORE_DETAIL_EACH lane[i] &= b.lane[i]; }
    ZEROCORE_KERNEL void operator|=(const Word& b) { ZEROCORE_DETAIL_EACH lane[i] |= b.lane[i]; }
    ZEROCORE_KERNEL void operator^=(const Word& b) { ZEROCORE_DETAIL_EACH lane[i] ^= b.lane[i]; }
    ZEROCORE_KERNEL void operator<<=(int places) { ZEROCORE_DETAIL_EACH lane[i] <<= places; }
    ZEROCORE_KERNEL void operator>>=(int places) { ZEROCORE_DETAIL_EACH lane[i] >>= places; }
  };

  ZEROCORE_KERNEL static void broadcast(Word& to, std::uint32_t value) { ZEROCORE_DETAIL_EACH to.lane[i] = value; }
  ZEROCORE_KERNEL static void add(Float& a, const Float& b) { ZEROCORE_DETAIL_EACH gpu::add(a.lane[i], b.lane[i]); }
  ZEROCORE_KERNEL static void subtract(Float& a, const Float& b) {
    ZEROCORE_DETAIL_EACH gpu::subtract(a.lane[i], b.lane[i]);
  }
  ZEROCORE_KERNEL static void multiply(Float& a, const Float& b) {
    ZEROCORE_DETAIL_EACH gpu::multiply(a.lane[i], b.lane[i]);
  }
  ZEROCORE_KERNEL static void divide(Float& a, const Float& b) {
    ZEROCORE_DETAIL_EACH gpu::divide(a.lane[i], b.lane[i]);
  }
  ZEROCORE_KERNEL static void sqrt(Float& a) { ZEROCORE_DETAIL_EACH square_root(a.lane[i]); }
  ZEROCORE_KERNEL static void less(Word& mask, const Float& a, const Float& b) {
    ZEROCORE_DETAIL_EACH gpu::less(mask.lane[i], a.lane[i], b.lane[i]);
  }
  ZEROCORE_KERNEL static void equal(Word& mask, const Float& a, const Float& b) {
    ZEROCORE_DETAIL_EACH gpu::equal(mask.lane[i], a.lane[i], b.lane[i]);
  }
  ZEROCORE_KERNEL static void replace_nan(Float& a, const Float& by) {
    ZEROCORE_DETAIL_EACH a.lane[i] = is_nan(a.lane[i]) ? by.lane[i] : a.lane[i];
  }
  ZEROCORE_KERNEL static void max(Word& a, const Word& b) {
    ZEROCORE_DETAIL_EACH a.lane[i] = a.lane[i] < b.lane[i] ? b.lane[i] : a.lane[i];
  }
  ZEROCORE_KERNEL static void min(Word& a, const Word& b) {
    ZEROCORE_DETAIL_EACH a.lane[i] = b.lane[i] < a.lane[i] ? b.lane[i] : a.lane[i];
  }
  ZEROCORE_KERNEL static void count_from(Word& to, std::uint32_t first) {
    ZEROCORE_DETAIL_EACH to.lane[i] = first + static_cast<std::uint32_t>(first_lane() + i);
  }

  /// Of this thread's lanes only. A finite value times zero is zero.
  ZEROCORE_KERNEL static bool any_non_finite(const Float& a) {
    float zero = 0;
    ZEROCORE_DETAIL_EACH add_times_zero(zero, a.lane[i]);
    return is_nan(zero);
  }
  ZEROCORE_KERNEL static std::uint32_t largest(const Word& a) {
    std::uint32_t result = 0;
    ZEROCORE_DETAIL_EACH result = a.lane[i] > result ? a.lane[i] : result;
    ZEROCORE_DETAIL_UNROLL for (int distance = 1; distance < GroupSize; distance *= 2) {
      const std::uint32_t other = shuffle_xor<GroupSize>(result, distance);
      result = other > result ? other : result;
    }
    return result;
  }
  ZEROCORE_KERNEL static float sum(const Float& a) requires(GroupSize == 1) {
    float total = a.lane[0];
    ZEROCORE_DETAIL_UNROLL for (int i = 1; i < Width; ++i) gpu::add(total, a.lane[i]);
    return total;
  }
  ZEROCORE_KERNEL static void keep_first(Float& a, int count) {
    ZEROCORE_DETAIL_EACH a.lane[i] = first_lane() + i < count ? a.lane[i] : 0;
  }

  template <class Register, class T>
  ZEROCORE_KERNEL static void read(Register& to, const T* from) {
    Word word;
    widen(word, reinterpret_cast<const std::uint32_t*>(from));
    memcpy(&to, &word, sizeof(Word));
  }
  template <class T, class Register>
  ZEROCORE_KERNEL static void write(T* to, const Register& from) {
    narrow(reinterpret_cast<std::uint32_t*>(to), bit_cast<Word>(from));
  }

  template <class Narrow>
  ZEROCORE_KERNEL static void widen(Word& to, const Narrow* from) {
    using P = Packed<Narrow>;
    std::uint32_t words[to_size(P::words)];
    ZEROCORE_DETAIL_UNROLL for (int w = 0; w < P::words; w += P::at_once) {
      load<P::at_once>(words + w, from + (first_lane() + w * P::per_word));
    }
    ZEROCORE_DETAIL_EACH {
      const std::uint32_t word = words[i / P::per_word], position = static_cast<std::uint32_t>(i % P::per_word);
      to.lane[i] =
          P::bits == 8 ? pick_bytes(word, 0, 0x4440 + position) : static_cast<Narrow>(word >> (position * P::bits));
    }
  }
  template <class Narrow>
  ZEROCORE_KERNEL static void narrow(Narrow* to, const Word& from) {
    using P = Packed<Narrow>;
    std::uint32_t words[to_size(P::words)];
    ZEROCORE_DETAIL_UNROLL for (int w = 0; w < P::words; ++w) words[w] = join<P::per_word>(from.lane + w * P::per_word);
    ZEROCORE_DETAIL_UNROLL for (int w = 0; w < P::words; w += P::at_once) {
      store<P::at_once>(to + (first_lane() + w * P::per_word), words + w);
    }
  }

  ZEROCORE_KERNEL static void widen(Float& to, const f16* from) {
    Word bits;
    widen(bits, reinterpret_cast<const std::uint16_t*>(from));
    ZEROCORE_DETAIL_EACH to.lane[i] = from_f16(static_cast<std::uint16_t>(bits.lane[i]));
  }
  ZEROCORE_KERNEL static void narrow(f16* to, const Float& from) {
    Word bits;
    ZEROCORE_DETAIL_EACH bits.lane[i] = to_f16(from.lane[i]);
    narrow(reinterpret_cast<std::uint16_t*>(to), bits);
  }

 private:
  template <class Narrow>
  struct Packed {
    static constexpr int bits = 8 * sizeof(Narrow), per_word = 32 / bits, words = Width / per_word;
    static constexpr int at_once = words < 4 ? words : 4;
  };

  /// The low ends of 1, 2 or 4 values, in one word.
  template <int Count>
  ZEROCORE_KERNEL static std::uint32_t join(const std::uint32_t* values) {
    if constexpr (Count == 4) {
      return pick_bytes(pick_bytes(values[0], values[1], 0x40), pick_bytes(values[2], values[3], 0x40), 0x5410);
    } else {
      return Count == 2 ? values[0] | values[Count - 1] << 16 : values[0];
    }
  }

  /// Where this thread's values start among its group's.
  ZEROCORE_KERNEL static int first_lane() {
    return GroupSize == 1 ? 0 : static_cast<int>(thread_index() % GroupSize * Width);
  }
};

/// The values that one thread, or one group of them, works on at a time.
template <class Kernel, int Items = Tuning<Kernel>::items_per_thread,
          int GroupSize = Tuning<Kernel>::threads_per_granule>
using ThreadLanes = Lanes<Threads<Items, GroupSize>, Items * GroupSize>;

}  // namespace zerocore::detail::gpu

#undef ZEROCORE_DETAIL_EACH
