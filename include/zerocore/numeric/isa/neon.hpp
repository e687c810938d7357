#pragma once

#if defined(__aarch64__)

#include <arm_neon.h>

#include <cstdint>

#include <zerocore/numeric/isa/portable.hpp>

namespace zerocore::detail {

/// The portable vectors are NEON registers already. This adds the instructions that compilers do not find alone.
struct Neon : Portable {
  using Portable::narrow;
  using Portable::widen;

  ZEROCORE_DETAIL_INLINE static void sqrt(Float& a) { a = vsqrtq_f32(a); }
  ZEROCORE_DETAIL_INLINE static void max(Word& a, const Word& b) { a = vmaxq_u32(a, b); }
  ZEROCORE_DETAIL_INLINE static void min(Word& a, const Word& b) { a = vminq_u32(a, b); }
  ZEROCORE_DETAIL_INLINE static std::uint32_t largest(const Word& a) { return vmaxvq_u32(a); }

  ZEROCORE_DETAIL_INLINE static void widen(Word& to, const std::uint16_t* from) { to = vmovl_u16(load(from)); }
  ZEROCORE_DETAIL_INLINE static void widen(Float& to, const f16* from) {
    to = vcvt_f32_f16(vreinterpret_f16_u16(load(from)));
  }
  ZEROCORE_DETAIL_INLINE static void narrow(std::uint16_t* to, const Word& from) { write(to, vmovn_u32(from)); }
  ZEROCORE_DETAIL_INLINE static void narrow(f16* to, const Float& from) { write(to, vcvt_f16_f32(from)); }

  template <class Loop>
  __attribute__((noinline, flatten)) static void run(const Loop& loop) {
    loop.template operator()<Neon>();
  }

 private:
  ZEROCORE_DETAIL_INLINE static uint16x4_t load(const void* from) {
    uint16x4_t halves;
    read(halves, from);
    return halves;
  }
};

}  // namespace zerocore::detail

#endif
