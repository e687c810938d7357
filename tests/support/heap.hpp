#pragma once

#include <malloc.h>

#include <cstddef>
#include <cstdint>

// Null unless the program is linked with a sanitizer that replaces malloc.
// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" [[gnu::weak]] std::size_t __sanitizer_get_current_allocated_bytes();

namespace harness {

/// What the whole process has allocated and not freed. Under a sanitizer glibc's heap must not be asked: it holds
/// nothing, and two threads that are the first to ask both set it up, which crashes when they end.
inline std::int64_t heap_bytes() {
  if (&__sanitizer_get_current_allocated_bytes != nullptr) {
    return static_cast<std::int64_t>(__sanitizer_get_current_allocated_bytes());
  }
  const struct mallinfo2 heap = ::mallinfo2();
  return static_cast<std::int64_t>(heap.uordblks + heap.hblkhd);
}

}  // namespace harness
