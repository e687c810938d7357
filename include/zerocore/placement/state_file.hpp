#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include <zerocore/errors.hpp>
#include <zerocore/placement/page_file.hpp>

namespace zerocore::detail {

/// The file that holds one rank's state. Several threads call it at once, on ranges that do not overlap. A call does
/// all that it is asked, or throws a DiskError. Offsets, sizes and addresses are multiples of `disk_alignment`.
class StateFile {
 public:
  virtual ~StateFile() = default;
  virtual void read(std::int64_t at, std::span<std::byte> to) = 0;
  virtual void write(std::int64_t at, std::span<const std::byte> from) = 0;
};

ZEROCORE_DETAIL_CORE std::shared_ptr<PageFile> with_threads(std::unique_ptr<StateFile> file, std::size_t slots);

}  // namespace zerocore::detail

#if defined(ZEROCORE_DETAIL_DEFINES_CORE)
#include <zerocore/placement/state_file.ipp>
#endif
