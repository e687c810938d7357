#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <zerocore/engine/memory/allocator.hpp>
#include <zerocore/layout/reserves.hpp>
#include <zerocore/placement/page_file.hpp>

namespace zerocore::detail {

/// What some work does with an array.
enum class Use { none, read, change, replace };

/// The file that a rank's page caches share.
struct Backing {
  std::shared_ptr<PageFile> file;
  std::int64_t bytes = 0;
  std::size_t slots = 0;
  std::string failure;  ///< Of the first read or write that failed. No page is given out after it.
};

/// A few pages of one kind of array, in host memory. Threads read the next pages and write the last ones while the
/// caller works on this one.
class PageCache {
 public:
  ZEROCORE_DETAIL_RARE PageCache(Allocator& allocator, Streams& streams, Backing& backing, std::int64_t page_bytes,
                                 std::int64_t slots)
      : streams_(streams), backing_(backing), slots_(to_size(slots)) {
    for (Slot& slot : slots_) {
      slot.number = backing.slots++;
      slot.place.buffer =
          allocator.allocate(Memory::host, MemoryKind::buffers, page_slot_bytes(page_bytes), "pages of the disk");
      const auto address = reinterpret_cast<std::intptr_t>(slot.place.buffer->data);
      slot.place.offset = round_up(address, disk_alignment) - address;
    }
  }

  [[nodiscard]] std::size_t size() const { return pages_.size(); }

  /// Gives the next page its room in the file.
  void append(std::int64_t bytes) {
    pages_.push_back({backing_.bytes});
    backing_.bytes += bytes_on_disk(bytes);
  }

  /// Starts reading a page and those after it, up to `end`.
  void read_ahead(std::size_t page, std::size_t end) {
    for (std::size_t next = page; next < std::min(end, page + slots_.size() - lag - 1); ++next) load(next, true);
  }

  /// Valid until another page is asked for. A change leaves the page `bytes` long.
  Place get(std::size_t page, Use use, std::int64_t bytes) {
    if (page != recent_.front()) {
      std::shift_right(recent_.begin(), recent_.end(), 1);
      recent_.front() = page;
      if (const std::optional<std::size_t> old = recent_.back(); old && old != page) write_back(slot_of(*old));
    }
    Slot& slot = load(page, use != Use::replace);
    finish(slot);
    if (use != Use::read) slot.changed_bytes = bytes;
    return slot.place;
  }

 private:
  /// A changed page is written once this many others have been asked for. A GPU has finished copying it by then.
  static constexpr std::size_t lag = busy_page_slots - 1;

  struct Page {
    std::int64_t offset;
    std::int64_t bytes = 0;  ///< On the disk. It is 0 until the first write.
  };

  struct Slot {
    Place place;
    std::optional<std::size_t> page;
    std::int64_t changed_bytes = 0;
    std::size_t number = 0;  ///< Among the file's.
  };

  Slot& slot_of(std::size_t page) { return slots_[page % slots_.size()]; }

  void finish(Slot& slot) {
    try {
      backing_.file->finish(slot.number);
    } catch (...) {
      if (backing_.failure.empty()) backing_.failure = current_error();
    }
  }

  /// Once a GPU has finished with them.
  std::span<std::byte> bytes_of(const Slot& slot, const Page& page) {
    streams_.order(StreamRole::host, *slot.place.buffer);
    return {slot.place.data(), to_size(page.bytes)};
  }

  void write_back(Slot& slot) {
    if (!slot.page || slot.changed_bytes == 0) return;
    Page& page = pages_[*slot.page];
    page.bytes = bytes_on_disk(std::exchange(slot.changed_bytes, 0));
    if (backing_.failure.empty()) backing_.file->start_write(slot.number, page.offset, bytes_of(slot, page));
  }

  Slot& load(std::size_t number, bool reading) {
    Slot& slot = slot_of(number);
    if (slot.page == number) return slot;
    write_back(slot);
    slot.page = number;
    const Page page = pages_[number];
    if (reading && page.bytes > 0 && backing_.failure.empty())
      backing_.file->start_read(slot.number, page.offset, bytes_of(slot, page));
    return slot;
  }

  Streams& streams_;
  Backing& backing_;
  std::vector<Page> pages_;
  std::vector<Slot> slots_;
  std::array<std::optional<std::size_t>, lag + 1> recent_;  ///< The newest first.
};

}  // namespace zerocore::detail
