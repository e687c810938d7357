#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include <zerocore/comm/transport.hpp>
#include <zerocore/numeric/scalars.hpp>

namespace zerocore::detail {

/// One all-gather of a few bytes from each rank, which advances whenever it is polled.
///
/// It is Bruck's algorithm: slot i holds the bytes of rank + i, and each level multiplies the slots filled by
/// `fan_out`.
class AllGather {
 public:
  AllGather(Transport& transport, std::int64_t bytes_each)
      : transport_(transport),
        rank_(transport.rank()),
        size_(transport.size()),
        each_(bytes_each),
        slots_(std::make_shared<std::vector<std::byte>>(to_size(bytes_each * size_))) {}

  /// Before `post`: the bytes of a rank that has already posted, if this one hears from it directly.
  [[nodiscard]] std::span<const std::byte> overhear() {
    if (listeners_.empty()) {
      for (const Message& message : level().receives) {
        listeners_.push_back(transport_.start({.receives = {message}}, {slots_}));
      }
    }
    for (std::size_t i = 0; i < listeners_.size(); ++i) {
      if (!listeners_[i]->awaited()) return std::span(*slots_).subspan((i + 1) * to_size(each_), to_size(each_));
    }
    return {};
  }

  void post(std::span<const std::byte> own) {
    std::ranges::copy(own, slots_->begin());
    Exchange exchange = level();
    exchange.receives.erase(exchange.receives.begin(), exchange.receives.begin() + std::ssize(listeners_));
    if (size_ > 1) transfer_ = transport_.start(exchange, {slots_});
  }

  /// After `post`: a rank that it still waits for, or nothing once it is complete.
  [[nodiscard]] std::optional<int> awaited() {
    while (transfer_) {
      if (const std::optional<int> peer = transfer_->awaited()) return peer;
      for (; !listeners_.empty(); listeners_.pop_back()) {
        if (const std::optional<int> peer = listeners_.back()->awaited()) return peer;
      }
      filled_ *= fan_out;
      transfer_ = filled_ < size_ ? transport_.start(level(), {slots_}) : nullptr;
    }
    return std::nullopt;
  }

  /// In rank order.
  void copy_to(std::span<std::byte> all) const {
    std::ranges::rotate_copy(*slots_, slots_->begin() + (size_ - rank_) * each_, all.begin());
  }

 private:
  /// Up to this many ranks hear from each other directly, so a timeout names the very rank that is missing. Beyond it,
  /// messages for each rank grow with the logarithm of the ranks.
  static constexpr std::int64_t fan_out = 16;

  [[nodiscard]] Exchange level() const {
    Exchange exchange;
    for (std::int64_t distance = filled_; distance < std::min(size_, filled_ * fan_out); distance += filled_) {
      const std::int64_t bytes = std::min(filled_, size_ - distance) * each_;
      exchange.receives.push_back(
          {static_cast<int>((rank_ + distance) % size_), slots_->data() + distance * each_, bytes});
      exchange.sends.push_back({static_cast<int>((rank_ + size_ - distance) % size_), slots_->data(), bytes});
    }
    return exchange;
  }

  Transport& transport_;
  std::int64_t rank_;
  std::int64_t size_;
  std::int64_t each_;
  std::int64_t filled_ = 1;
  std::shared_ptr<std::vector<std::byte>> slots_;
  std::vector<std::unique_ptr<Transfer>> listeners_;  ///< The first level's receives, if they were started early.
  std::unique_ptr<Transfer> transfer_;
};

}  // namespace zerocore::detail
