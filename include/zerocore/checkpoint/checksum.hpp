#pragma once

#include <cstdint>

// Inlining leaves users nothing to link. The macro is undefined again so that it does not change their own includes.
#ifdef XXH_INLINE_ALL
#include <xxhash.h>
#else
#define XXH_INLINE_ALL
#include <xxhash.h>
#undef XXH_INLINE_ALL
#endif

#include <zerocore/checkpoint/file.hpp>

namespace zerocore::detail::checkpoint {

/// The 64-bit XXH3 hash, which is frozen since xxHash 0.8.0.
inline std::uint64_t checksum(Bytes bytes, std::uint64_t seed = 0) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

static_assert(XXH_VERSION_NUMBER >= 800, "zerocore's checkpoints need xxHash 0.8.0 or later");

}  // namespace zerocore::detail::checkpoint
