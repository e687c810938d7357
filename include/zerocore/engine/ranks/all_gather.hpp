#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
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
/// `fan_out`. A set of bits may travel along, of which all ranks get the union. That is merged on the way, so it takes
/// no more room with more ranks.
class AllGather {
 public:
  using Words = std::span<const std::uint64_t>;

  AllGather(Transport& transport, std::int64_t bytes_each, std::size_t united_words = 0)
      : transport_(transport),
        rank_(transport.rank()),
        size_(transport.size()),
        each_(bytes_each),
        united_(static_cast<std::int64_t>(united_words * sizeof(std::uint64_t))),
        bytes_(
            std::make_shared<std::vector<std::byte>>(to_size(2 * each_ * size_ + std::min(size_, fan_out) * united_))) {
  }

  /// Before `post`: the bytes of a rank that has already posted, if this one hears from it directly.
  [[nodiscard]] std::span<const std::byte> overhear() {
    const std::vector<Message> receives = level().receives;
    for (std::size_t i = listeners_.size(); i < receives.size(); ++i)
      listeners_.push_back(transport_.start({.receives = {receives[i]}}, {bytes_}));
    for (std::size_t i = 0; i < listeners_.size(); ++i) {
      if (!listeners_[i]->awaited()) return {receives[i].data + united_, to_size(each_)};
    }
    return {};
  }

  /// `bits` may be empty.
  void post(std::span<const std::byte> own, Words bits = {}) {
    std::ranges::copy(std::as_bytes(bits), bytes_->data());
    std::ranges::copy(own, slot(0));
    Exchange exchange = level();
    exchange.receives.erase(exchange.receives.begin(), exchange.receives.begin() + std::ssize(listeners_));
    if (size_ > 1) transfer_ = transport_.start(exchange, {bytes_});
  }

  /// After `post`: a rank that it still waits for, or nothing once it is complete.
  [[nodiscard]] std::optional<int> awaited() {
    while (transfer_) {
      if (const std::optional<int> peer = transfer_->awaited()) return peer;
      for (; !listeners_.empty(); listeners_.pop_back()) {
        if (const std::optional<int> peer = listeners_.back()->awaited()) return peer;
      }
      take_in();
      filled_ *= fan_out;
      transfer_ = filled_ < size_ ? transport_.start(level(), {bytes_}) : nullptr;
    }
    return std::nullopt;
  }

  /// In rank order.
  void copy_to(std::span<std::byte> all) const {
    std::rotate_copy(slot(0), slot(size_ - rank_), slot(size_), all.begin());
  }
  void copy_union_to(std::span<std::uint64_t> bits) const {
    std::copy_n(bytes_->data(), united_, std::as_writable_bytes(bits).begin());
  }

 private:
  /// Up to this many ranks hear from each other directly, so a timeout names the very rank that is missing. Beyond it,
  /// messages for each rank grow with the logarithm of the ranks.
  static constexpr std::int64_t fan_out = 16;

  [[nodiscard]] std::byte* slot(std::int64_t index) const { return bytes_->data() + united_ + index * each_; }

  /// Each message is the union so far, and then some slots.
  [[nodiscard]] Exchange level() const {
    Exchange exchange;
    std::byte* inbox = slot(size_);
    for (std::int64_t distance = filled_; distance < std::min(size_, filled_ * fan_out); distance += filled_) {
      const std::int64_t bytes = united_ + std::min(filled_, size_ - distance) * each_;
      exchange.receives.push_back({static_cast<int>((rank_ + distance) % size_), inbox, bytes});
      exchange.sends.push_back({static_cast<int>((rank_ + size_ - distance) % size_), bytes_->data(), bytes});
      inbox += bytes;
    }
    return exchange;
  }

  void take_in() {
    const std::byte* inbox = slot(size_);
    for (std::int64_t distance = filled_; distance < std::min(size_, filled_ * fan_out); distance += filled_) {
      const std::int64_t bytes = std::min(filled_, size_ - distance) * each_;
      std::transform(inbox, inbox + united_, bytes_->data(), bytes_->data(), std::bit_or());
      std::copy_n(inbox + united_, bytes, slot(distance));
      inbox += united_ + bytes;
    }
  }

  Transport& transport_;
  std::int64_t rank_;
  std::int64_t size_;
  std::int64_t each_;
  std::int64_t united_;  ///< In bytes.
  std::int64_t filled_ = 1;
  std::shared_ptr<std::vector<std::byte>> bytes_;     ///< The union, the slots, and room for one level's messages.
  std::vector<std::unique_ptr<Transfer>> listeners_;  ///< The first level's receives, if they were started early.
  std::unique_ptr<Transfer> transfer_;
};

}  // namespace zerocore::detail
