#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include <zerocore/engine/ranks/all_gather.hpp>
#include <zerocore/engine/ranks/bit_set.hpp>
#include <zerocore/engine/ranks/fingerprint.hpp>
#include <zerocore/errors.hpp>
#include <zerocore/function_ref.hpp>
#include <zerocore/numeric/scalars.hpp>

namespace zerocore::detail {

/// Completes "waiting for rank 3 to ...", in case of failure.
struct Awaiting {
  std::string_view action;
  std::string_view name{};
};

/// The ranks of one communicator, and small blocking collectives among them. All ranks must make the same calls here,
/// which Agreement sees to.
class Peers {
 public:
  ZEROCORE_DETAIL_RARE Peers(Transport& transport, Seconds timeout, std::optional<DeviceQueue> network = {})
      : transport_(transport), timeout_(timeout), rank_(transport.rank()), size_(transport.size()) {
    positive_timeout(timeout);
    transport.connect({timeout, network});
  }

  /// Some of the ranks, whose transport numbers them anew. They wait as all do, and errors give their usual numbers.
  Peers(const Peers& all, Transport& some) : transport_(some), rank_(some.rank()), size_(some.size()), all_(&all) {}

  ZEROCORE_DETAIL_RARE static Seconds positive_timeout(Seconds timeout) {
    if (is_finite(timeout.count()) && timeout.count() > 0) return timeout;
    fail<UsageError>("the timeout is ", timeout.count(), " s, but must be positive and finite");
  }

  /// While it lives, every wait has another timeout than the usual one.
  class ScopedTimeout {
   public:
    ScopedTimeout(Peers& peers, std::optional<Seconds> timeout)
        : peers_(peers), usual_(std::exchange(peers.timeout_, positive_timeout(timeout.value_or(peers.timeout_)))) {}
    ScopedTimeout(const ScopedTimeout&) = delete;
    ScopedTimeout& operator=(const ScopedTimeout&) = delete;
    ~ScopedTimeout() { peers_.timeout_ = usual_; }

   private:
    Peers& peers_;
    Seconds usual_;
  };

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }

  /// Null for an exchange with nothing in it.
  std::unique_ptr<Transfer> start(const Exchange& exchange, Owners owners) {
    const bool empty = exchange.sends.empty() && exchange.receives.empty() && !exchange.collective;
    return empty ? nullptr : transport_.start(exchange, std::move(owners));
  }

  void wait(Transfer* transfer, const Awaiting& awaiting) const {
    if (transfer != nullptr) wait_for([transfer] { return transfer->awaited(); }, awaiting);
  }

  /// The one place where a rank waits for another: until `awaited()` names none.
  __attribute__((noinline)) void wait_for(FunctionRef<std::optional<int>()> awaited, const Awaiting& awaiting) const {
    if (all_ != nullptr) return all_->wait_for(awaited, awaiting);
    const auto action = [&] {
      return text(awaiting.action, awaiting.name.empty() ? "" : " " + in_quotes(awaiting.name));
    };
    std::optional<int> peer;
    try {
      if (poll_until(timeout_, [&] { return !(peer = awaited()); })) return;
    } catch (const CommError& error) {
      fail<CommError>(error.what(), ", while rank ", rank_, " waited for each rank to ", action());
    }
    fail<CommError>("rank ", rank_, " timed out after ", timeout_.count(), " s, waiting for rank ", peer.value_or(-1),
                    " to ", action(), ". That rank has failed or left, or is busy outside the optimizer: ",
                    "see its output, or raise the timeout");
  }

  void run(const Exchange& exchange, Owners owners, const Awaiting& awaiting) {
    wait(start(exchange, std::move(owners)).get(), awaiting);
  }

  /// Every rank's values, end to end in rank order. All ranks give the same number.
  template <class T>
  std::vector<T> all_gather(std::span<const T> values, const Awaiting& awaiting) {
    static_assert(std::is_trivially_copyable_v<T>);
    std::vector<T> all(values.size() * to_size(size_));
    if (!all.empty()) all_gather_bytes(std::as_bytes(values), std::as_writable_bytes(std::span(all)), awaiting);
    return all;
  }

  template <class T>
  std::vector<T> all_gather_one(const T& value, const Awaiting& awaiting) {
    return all_gather(std::span<const T>(&value, 1), awaiting);
  }

  /// Combines every rank's values, element by element and in rank order, and gives all ranks the result. However many
  /// ranks there are, it takes memory for only a few times the values.
  template <class T, class Combine>
  std::vector<T> all_reduce(std::span<const T> values, const Combine& combine, const Awaiting& awaiting) {
    const auto total = std::make_shared<std::vector<T>>(values.begin(), values.end());
    const auto add = [&](std::span<const T> later) {
      for (std::size_t i = 0; i < later.size(); ++i) {
        T& sum = (*total)[i % values.size()];
        sum = combine(sum, later[i]);
      }
    };
    if (values.size_bytes() * to_size(size_) <= most_gathered_bytes) {  // one round, where a tree takes several
      const std::vector<T> all = all_gather(values, awaiting);
      std::copy_n(all.begin(), values.size(), total->begin());
      add(std::span(all).subspan(values.size()));
      return std::move(*total);
    }
    const auto other = std::make_shared<std::vector<T>>(values.size());
    int distance = 1;
    for (; distance < size_ && rank_ % (2 * distance) == 0; distance *= 2) {
      if (rank_ + distance >= size_) continue;
      run({.receives = {message(rank_ + distance, *other)}}, Owners{other}, awaiting);
      add(*other);
    }
    if (rank_ > 0) run({.sends = {message(rank_ - distance, *total)}}, Owners{total}, awaiting);
    spread(message(0, *total), Owners{total}, awaiting);
    return std::move(*total);
  }

  /// Gives each rank the union of all ranks' sets.
  void unite(BitSet& set, const Awaiting& awaiting) { set.merge(all_reduce(set.words(), std::bit_or(), awaiting)); }

  /// Rank 0's bytes.
  ZEROCORE_DETAIL_RARE std::string broadcast(std::string own, const Awaiting& awaiting) {
    const auto bytes = std::make_shared<std::string>(std::move(own));
    bytes->resize(all_gather_one(bytes->size(), awaiting).front());
    if (!bytes->empty()) spread(message(0, *bytes), {bytes}, awaiting);
    return std::move(*bytes);
  }

  /// The text of the lowest rank that has any.
  ZEROCORE_DETAIL_RARE std::string first_text(std::string own, const Awaiting& awaiting) {
    for (std::string& found : all_gather_text(std::move(own), awaiting)) {
      if (!found.empty()) return std::move(found);
    }
    return {};
  }

  /// If a `receiver` is named, only its result means anything.
  ZEROCORE_DETAIL_RARE std::vector<std::string> all_gather_text(std::string own, const Awaiting& awaiting,
                                                                std::optional<int> receiver = {}) {
    const auto receives = [&](int rank) { return receiver.value_or(rank) == rank; };
    const std::vector<std::size_t> sizes = all_gather_one(own.size(), awaiting);
    const auto texts = std::make_shared<std::vector<std::string>>();
    for (const std::size_t size : sizes) texts->emplace_back(receives(rank_) ? size : 0, ' ');
    (*texts)[to_size(rank_)] = std::move(own);
    Exchange exchange;
    const auto add = [&](std::vector<Message>& messages, int peer, std::string& words) {
      if (!words.empty()) messages.push_back(message(peer, words));
    };
    for (int peer = 0; peer < size_; ++peer) {
      if (peer == rank_) continue;
      if (receives(peer)) add(exchange.sends, peer, (*texts)[to_size(rank_)]);
      add(exchange.receives, peer, (*texts)[to_size(peer)]);
    }
    run(exchange, {texts}, awaiting);
    return std::move(*texts);
  }

  /// Throws a UsageError on every rank, naming the first difference, unless all state the same facts.
  ZEROCORE_DETAIL_RARE void require_same(FunctionRef<void(Fingerprint&)> state, std::string_view remedy) {
    const Awaiting awaiting{"compare its settings with the others'"};
    const std::vector<std::uint64_t> hashes = all_gather_one(hash_of(state), awaiting);
    const auto other = std::ranges::find_if(hashes, [&](auto hash) { return hash != hashes[0]; }) - hashes.begin();
    if (other == size_) return;

    Fingerprint worded(true);
    if (rank_ == 0 || rank_ == other) state(worded);
    const std::vector<std::string> words = all_gather_text(worded.words(), awaiting);
    const std::string& first = words[0];
    const std::string& second = words[to_size(other)];
    const auto common = to_size(std::ranges::mismatch(first, second).in1 - first.begin());
    const std::size_t start = common == 0 ? 0 : first.rfind(Fingerprint::separator, common - 1) + 1;
    const auto fact = [&](const std::string& all) {
      return start < all.size() ? all.c_str() + start : "there is no more";
    };
    fail<UsageError>("the ranks disagree: on rank 0 ", fact(first), ", but on rank ", other, " ", fact(second), ". ",
                     remedy);
  }

  /// Runs some local work on every rank. If it throws on any, it throws on all.
  ZEROCORE_DETAIL_RARE void together(std::string_view action, FunctionRef<void()> work) {
    std::exception_ptr failure;
    std::string report;
    const auto note = [&](char kind, const char* what) {
      failure = std::current_exception();
      report = kind + std::string(what);
    };
    try {
      work();
    } catch (const CommError&) {
      throw;
    } catch (const UsageError& error) {
      note('u', error.what());
    } catch (const OutOfMemory& error) {
      note('m', error.what());
    } catch (const CheckpointError& error) {
      note('c', error.what());
    } catch (const DiskError& error) {
      note('d', error.what());
    } catch (const std::exception& error) {
      note('?', error.what());
    } catch (...) {
      note('?', "an exception of unknown type");
    }
    std::vector<std::string> reports;
    try {
      reports = all_gather_text(report, {action});
    } catch (const CommError&) {
      if (!failure) throw;
    }
    if (failure) std::rethrow_exception(failure);
    const auto failed = std::ranges::find_if(reports, [](const std::string& other) { return !other.empty(); });
    if (failed == reports.end()) return;
    const std::string what = text("rank ", failed - reports.begin(), " failed to ", action, ": ", failed->substr(1));
    if (failed->front() == 'u') throw UsageError(what);
    if (failed->front() == 'm') throw OutOfMemory(what);
    if (failed->front() == 'c') throw CheckpointError(what);
    if (failed->front() == 'd') throw DiskError(what);
    throw CommError(what);
  }

 private:
  static constexpr std::size_t most_gathered_bytes = 64 << 10;

  template <class Values>
  static Message message(int peer, Values& values) {
    const std::span<std::byte> bytes = std::as_writable_bytes(std::span(values));
    return {peer, bytes.data(), std::ssize(bytes)};
  }

  void all_gather_bytes(std::span<const std::byte> own, std::span<std::byte> all, const Awaiting& awaiting) {
    AllGather gather(transport_, std::ssize(own));
    gather.post(own);
    wait_for([&gather] { return gather.awaited(); }, awaiting);
    gather.copy_to(all);
  }

  /// From rank 0 to all, down a binomial tree.
  ZEROCORE_DETAIL_RARE void spread(const Message& bytes, const Owners& owners, const Awaiting& awaiting) {
    int distance = 1;
    while (distance < size_ && rank_ % (2 * distance) == 0) distance *= 2;
    if (rank_ > 0) run({.receives = {{rank_ - distance, bytes.data, bytes.bytes}}}, owners, awaiting);
    Exchange exchange;
    for (distance /= 2; distance > 0; distance /= 2) {
      if (rank_ + distance < size_) exchange.sends.push_back({rank_ + distance, bytes.data, bytes.bytes});
    }
    run(exchange, owners, awaiting);
  }

  Transport& transport_;
  Seconds timeout_{};
  int rank_;
  int size_;
  const Peers* all_ = nullptr;
};

}  // namespace zerocore::detail
