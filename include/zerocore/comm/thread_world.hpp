#pragma once

#include <atomic>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include <zerocore/comm/communicator.hpp>
#include <zerocore/errors.hpp>
#include <zerocore/numeric/scalars.hpp>

// What the ranks of one run_on_threads share.

namespace zerocore::detail {

/// One message. Once both sides have posted it, whichever polls first copies it.
class Parcel {
 public:
  void post(const Message& message, bool sending) {
    const std::scoped_lock lock(mutex_);
    (sending ? from_ : to_) = message;
  }

  /// Does not wait for a copy that the other side is making.
  bool try_deliver() {
    if (delivered_) return true;
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock || withdrawn_ || from_.data == nullptr || to_.data == nullptr) return delivered_;
    if (from_.bytes != to_.bytes) {
      fail<CommError>("rank ", to_.peer, " sent ", from_.bytes, " bytes where rank ", from_.peer, " expected ",
                      to_.bytes);
    }
    if (!delivered_) std::memcpy(to_.data, from_.data, to_size(to_.bytes));
    return delivered_ = true;
  }

  /// After this, neither buffer is touched.
  void withdraw() {
    if (delivered_) return;
    const std::scoped_lock lock(mutex_);
    withdrawn_ = true;
  }

 private:
  std::mutex mutex_;
  Message from_;
  Message to_;
  bool withdrawn_ = false;
  std::atomic<bool> delivered_ = false;
};

/// The messages of one optimizer, matched in order for each pair of ranks.
class Channel {
 public:
  explicit Channel(int ranks) : links_(to_size(ranks) * to_size(ranks)), closed_(to_size(ranks)) {}

  std::shared_ptr<Parcel> post(int rank, const Message& message, bool sending) {
    const auto [from, to] = sending ? std::pair(rank, message.peer) : std::pair(message.peer, rank);
    Link& link = links_[to_size(from) * closed_.size() + to_size(to)];
    const std::scoped_lock lock(link.mutex);
    std::shared_ptr<Parcel> parcel;
    if (link.next == link.unmatched.size() || link.sending == sending) {
      link.sending = sending;
      parcel = link.unmatched.emplace_back(std::make_shared<Parcel>());
    } else {
      parcel = std::move(link.unmatched[link.next++]);
      if (2 * link.next >= link.unmatched.size()) {
        link.unmatched.erase(link.unmatched.begin(), link.unmatched.begin() + static_cast<std::ptrdiff_t>(link.next));
        link.next = 0;
      }
    }
    parcel->post(message, sending);
    return parcel;
  }

  void close(int rank) { closed_[to_size(rank)] = true; }
  [[nodiscard]] bool closed(int rank) const { return closed_[to_size(rank)]; }

 private:
  struct Link {
    std::mutex mutex;
    std::vector<std::shared_ptr<Parcel>> unmatched;  ///< From `next` on; all sends, or all receives.
    std::size_t next = 0;
    bool sending = false;
  };

  std::vector<Link> links_;
  std::vector<std::atomic<bool>> closed_;
};

class ThreadWorld {
 public:
  struct Rank {
    std::atomic<bool> ended = false;
    std::atomic<bool> abandoned = false;  ///< It failed only because another rank had gone.
    std::size_t channels_joined = 0;
  };

  explicit ThreadWorld(int ranks) : ranks_(to_size(ranks)) {}

  [[nodiscard]] int size() const { return static_cast<int>(ranks_.size()); }
  Rank& operator[](int rank) { return ranks_[to_size(rank)]; }

  /// Every rank's n-th call gives the same channel.
  std::shared_ptr<Channel> join(int rank) {
    const std::scoped_lock lock(mutex_);
    const auto entry = opening_.try_emplace((*this)[rank].channels_joined++).first;
    auto& [channel, joined] = entry->second;
    if (!channel) channel = std::make_shared<Channel>(size());
    std::shared_ptr<Channel> result = channel;
    if (++joined == size()) opening_.erase(entry);
    return result;
  }

 private:
  std::vector<Rank> ranks_;
  std::mutex mutex_;
  std::map<std::size_t, std::pair<std::shared_ptr<Channel>, int>> opening_;
};

}  // namespace zerocore::detail
