#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace zerocore::detail {

/// Reads and writes pages in the background. Each of its numbered slots does its own transfers in order. A page is
/// always transferred by the same slot.
class PageFile {
 public:
  virtual ~PageFile() = default;
  virtual void start_read(std::size_t slot, std::int64_t at, std::span<std::byte> to) = 0;
  virtual void start_write(std::size_t slot, std::int64_t at, std::span<const std::byte> from) = 0;
  /// Waits for a slot's transfers. It throws if one failed, or read anything but what was last written there.
  virtual void finish(std::size_t slot) = 0;
};

}  // namespace zerocore::detail
