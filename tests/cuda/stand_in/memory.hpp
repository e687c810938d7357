// The stand-in's memory: what is allocated, and which work last used each byte.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <system_error>
#include <vector>

#include "machine.hpp"

namespace stand_in {

/// The `position`-th operation of a stream, counted from 1.
struct Moment {
  std::size_t stream = 0;
  std::uint64_t position = 0;
};

/// A vector clock: for each stream, how many of its operations are known to have ended.
class Clock {
 public:
  [[nodiscard]] bool covers(Moment m) const { return m.position <= (m.stream < ended_.size() ? ended_[m.stream] : 0); }

  void include(Moment m) {
    if (ended_.size() <= m.stream) ended_.resize(m.stream + 1);
    ended_[m.stream] = std::max(ended_[m.stream], m.position);
  }
  void include(const Clock& other) {
    for (std::size_t stream = other.ended_.size(); stream-- > 0;) include({stream, other.ended_[stream]});
  }

 private:
  std::vector<std::uint64_t> ended_;
};

/// The last write to each byte of an allocation, and the reads since.
class History {
 public:
  /// Records an access to [begin, end) made `now`, and returns an earlier one that it races with.
  std::optional<Moment> record(std::size_t begin, std::size_t end, Access access, Moment now, const Clock& before) {
    std::optional<Moment> rival;
    const auto last = split(end), first = split(begin);
    for (auto run = first; run != last; ++run) {
      auto& [write, reads] = run->second;
      if (!before.covers(write)) rival = write;
      if (access == Access::read) {
        std::erase_if(reads, [&](Moment read) { return before.covers(read); });
        reads.push_back(now);
      } else {
        for (const Moment read : reads) {
          if (!before.covers(read)) rival = read;
        }
      }
    }
    if (access == Access::write && first != last) {
      runs_.erase(std::next(first), last);
      first->second = {now, {}};
    }
    return rival;
  }

  [[nodiscard]] bool ended_by(const Clock& clock) const {
    const auto covered = [&](Moment m) { return clock.covers(m); };
    return std::ranges::all_of(runs_, [&](const auto& run) {
      return covered(run.second.write) && std::ranges::all_of(run.second.reads, covered);
    });
  }

 private:
  struct Run {
    Moment write;
    std::vector<Moment> reads;
  };

  std::map<std::size_t, Run>::iterator split(std::size_t at) {
    return runs_.try_emplace(at, std::prev(runs_.upper_bound(at))->second).first;
  }

  std::map<std::size_t, Run> runs_{{0, {}}};
};

struct Allocation {
  std::byte* data;
  std::size_t bytes;
  int device;
  bool pinned;
  History history{};
};

/// One device's address range. It is inaccessible except while the stand-in runs that device's work.
class Arena {
 public:
  static constexpr std::size_t alignment = 256;

  /// The range is larger than the capacity, so that only the count of bytes decides whether an allocation fits.
  explicit Arena(std::size_t capacity) : bytes_(4 * capacity + (std::size_t{64} << 20)) {
    void* range = mmap(nullptr, bytes_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (range == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "mmap");  // NOLINT
    base_ = static_cast<std::byte*>(range);
#if defined(MADV_HUGEPAGE)
    madvise(range, bytes_, MADV_HUGEPAGE);  // each change of protection costs by the page
#endif
  }
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena() { munmap(base_, bytes_); }

  /// The first gap that fits, leaving unallocated space on both sides for an overrun to land in.
  [[nodiscard]] std::byte* find_room(std::size_t bytes, const std::map<const std::byte*, Allocation>& taken) const {
    std::byte* room = base_ + alignment;
    for (auto next = taken.lower_bound(base_); next != taken.end() && next->first < base_ + bytes_; ++next) {
      if (room + bytes < next->first) break;
      room = next->second.data + (next->second.bytes / alignment + 2) * alignment;
    }
    return room + bytes <= base_ + bytes_ ? room : nullptr;
  }

  [[nodiscard]] bool holds(const void* address) const { return base_ <= address && address < base_ + bytes_; }

  void set_accessible(bool accessible) {
    if (accessible != accessible_) mprotect(base_, bytes_, accessible ? PROT_READ | PROT_WRITE : PROT_NONE);
    accessible_ = accessible;
  }

 private:
  std::size_t bytes_;
  std::byte* base_ = nullptr;
  bool accessible_ = false;
};

}  // namespace stand_in
