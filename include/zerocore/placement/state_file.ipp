#pragma once

#include <functional>
#include <future>
#include <map>
#include <string_view>
#include <utility>
#include <vector>

namespace zerocore::detail {

/// Gives each transfer a thread, and keeps the checksum of each page in memory.
class ThreadedPageFile final : public PageFile {
 public:
  ThreadedPageFile(std::unique_ptr<StateFile> file, std::size_t slots) : file_(std::move(file)), work_(slots) {}

  void start_read(std::size_t slot, std::int64_t at, std::span<std::byte> to) override {
    start(slot, [this, at, to, &written = checksums_[at]] {
      file_->read(at, to);
      if (checksum(to) == written) return;
      fail<DiskError>("the optimizer's file does not hold what was last written at byte ", at,
                      ": check the disk, and go on from a checkpoint");
    });
  }

  void start_write(std::size_t slot, std::int64_t at, std::span<const std::byte> from) override {
    start(slot, [this, at, from, &written = checksums_[at]] {
      written = checksum(from);
      file_->write(at, from);
    });
  }

  void finish(std::size_t slot) override {
    if (work_[slot].valid()) work_[slot].get();
  }

 private:
  static std::size_t checksum(std::span<const std::byte> page) {
    return std::hash<std::string_view>()({reinterpret_cast<const char*>(page.data()), page.size()});
  }

  void start(std::size_t slot, std::function<void()> transfer) {
    work_[slot] =
        std::async(std::launch::async, [earlier = std::move(work_[slot]), next = std::move(transfer)]() mutable {
          if (earlier.valid()) earlier.get();
          next();
        });
  }

  std::unique_ptr<StateFile> file_;
  std::map<std::int64_t, std::size_t> checksums_;  ///< By the page's offset.
  std::vector<std::future<void>> work_;            ///< Their destructors wait, so they stand last.
};

ZEROCORE_DETAIL_RARE_CORE std::shared_ptr<PageFile> with_threads(std::unique_ptr<StateFile> file, std::size_t slots) {
  return std::make_shared<ThreadedPageFile>(std::move(file), slots);
}

}  // namespace zerocore::detail
