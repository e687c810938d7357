#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include <zerocore/engine/context.hpp>

namespace zerocore::detail {

/// In order of precedence.
enum class RequestKind : std::uint32_t { gather, commit, rendezvous, none };

/// What one rank posts in a round.
struct Request {
  RequestKind kind = RequestKind::rendezvous;
  /// Of `units`. In a collective call, its flags. With no request, the request that the rank has in another optimizer.
  std::uint32_t count = 0;
  std::array<std::uint32_t, 8> units{};  ///< In a collective call, the rank's Payload.
  /// A collective call's hash, which of its unit's first 64 chunks a commit has, or the number of that other optimizer.
  std::uint64_t subject = 0;
  std::uint64_t after = 0;  ///< The last round, of any optimizer in the family, that this rank acted on.
};

/// Runs an optimizer's rounds: all-gathers of one Request from each rank of ConnectedRanks.
///
/// Optimizers that one thread has constructed on the same ranks are a *family*. A rank that waits in one of them, and
/// overhears that another rank waits in a second, joins that round with no request. Three rules keep that safe:
/// - A round is void, and is posted again, if a rank that joined it has a more urgent request elsewhere. So ranks never
///   start the transfers of two optimizers in different orders.
/// - A rank with two rounds open acts on them in the order that `Request::after` shows.
/// - A rank that is merely ahead, after a round that is still open here, is not joined. So ranks that make the same
///   calls never join each other, and may run collectives of their own between calls.
class Rounds {
 public:
  using Requests = std::span<const Request>;

  /// `serve` does this rank's part in a round that it has joined with no request.
  Rounds(Context& context, std::size_t united_words, std::function<void(Requests)> serve)
      : context_(context), serve_(std::move(serve)), united_(united_words) {}
  Rounds(const Rounds&) = delete;
  Rounds& operator=(const Rounds&) = delete;
  ~Rounds() { leave_family(); }

  /// On all ranks.
  ZEROCORE_DETAIL_RARE void join_family() {
    if (context_.connected.size() == 1) return;
    static const auto process = static_cast<std::uint64_t>(Clock::now().time_since_epoch().count());
    thread_local std::uint64_t last_number = 0;
    thread_local std::map<std::uint64_t, std::weak_ptr<Family>> families;
    const std::array<std::uint64_t, 2> own{mix_bits(process + mix_bits(this_thread_id())), last_number + 1};
    std::uint64_t ranks = 0;
    for (const auto& [thread, number] : context_.connected.peers().all_gather_one(own, {"construct its optimizer"})) {
      ranks += thread;
      last_number = number_ = std::max(number_, number);
    }
    std::erase_if(families, [](const auto& entry) { return entry.second.expired(); });
    if (const std::shared_ptr<Family> known = families[ranks].lock()) family_ = known;
    families[ranks] = family_;
    const std::scoped_lock lock(family_->mutex);
    family_->members.push_back(this);
  }

  ZEROCORE_DETAIL_RARE void leave_family() noexcept {
    const std::scoped_lock lock(family_->mutex);
    std::erase(family_->members, this);
  }

  [[nodiscard]] Requests last_requests() const { return requests_; }
  /// Of the bits that the ranks gave with those.
  [[nodiscard]] BitSet::Words last_union() const { return united_; }

  /// Posts a request until its round is not void, and calls `act` with every rank's.
  void take_part(const Request& request, const Awaiting& awaiting, const std::function<void(Requests)>& act,
                 BitSet::Words bits = {}) {
    Wait wait(*this, request, bits);
    while (!wait.open.empty()) {
      try {
        context_.peers.wait_for([&wait] { return wait.poll(); }, awaiting);
      } catch (const CommError& error) {
        // It is no error sooner, since an optimizer that is being handed to another thread looks the same.
        if (!wait.crossed) throw;
        throw CommError(
            text("the ranks are in collective calls of different optimizers: all must make calls such as step() and ",
                 "barrier() in the same order (", error.what(), ")"));
      }
      if (wait.ready == nullptr) return;
      Rounds& ready = *wait.ready;
      family_->last = ready.stamp();
      ready.close();
      &ready == this ? act(ready.requests_) : ready.serve_(ready.requests_);
      wait.forget(ready);
    }
  }

 private:
  using Clock = std::chrono::steady_clock;

  /// Most waits end sooner, and need not look at other optimizers.
  static constexpr std::chrono::microseconds limit{500};

  struct Family {
    std::mutex mutex;
    std::vector<Rounds*> members;
    std::atomic<std::uint64_t> last = 0;
  };

  /// The rounds that one call has open: its own, and those that it has joined.
  struct Wait {
    Rounds& own;
    Request request;
    BitSet::Words bits;
    std::vector<Rounds*> open{&own};
    Rounds* ready = nullptr;
    std::optional<Clock::time_point> began;
    bool crossed = false;  ///< In the last void round, all ranks were in collective calls.

    Wait(Rounds& rounds, const Request& asked, BitSet::Words given) : own(rounds), request(asked), bits(given) {
      own.post(request, bits);
    }
    Wait(const Wait&) = delete;
    Wait& operator=(const Wait&) = delete;

    /// Only a failure leaves a round open.
    ~Wait() {
      for (Rounds* other : open) {
        other->gather_.reset();
        if (other == &own) continue;
        other->context_.failure = "it was serving other ranks when a call to another optimizer failed";
        other->context_.transfers.abandon();
        other->context_.gate.leave();
      }
    }

    void forget(Rounds& rounds) {
      std::erase(open, &rounds);
      if (&rounds != &own) rounds.context_.gate.leave();
    }

    [[nodiscard]] bool follows_an_open_round(const Request& other) const {
      return std::ranges::any_of(open, [&](const Rounds* rounds) { return rounds->stamp() == other.after; });
    }

    /// A rank that it waits for, or nothing once a round is `ready`.
    std::optional<int> poll() {
      int awaited = own.context_.peers.rank();
      for (std::size_t i = open.size(); i-- > 0;) {
        Rounds& rounds = *open[i];
        if (const std::optional<int> peer = rounds.gather_->awaited()) {
          awaited = *peer;
          continue;
        }
        rounds.gather_->copy_to(std::as_writable_bytes(std::span(rounds.requests_)));
        rounds.gather_->copy_union_to(rounds.united_);
        if (rounds.is_void()) {
          pass_over(rounds);
        } else if (std::ranges::none_of(rounds.requests_, [&](auto& other) { return follows_an_open_round(other); })) {
          ready = &rounds;
          return std::nullopt;
        }
      }
      if (open.empty()) {
        ready = nullptr;
        return std::nullopt;
      }
      if (!began) began = Clock::now();
      if (Clock::now() - *began > limit && std::ranges::count(open, &own) > 0) join_others();
      return awaited;
    }

    ZEROCORE_DETAIL_RARE void pass_over(Rounds& rounds) {
      const auto in_collective_call = [](const Request& other) { return wanted_by(other) == RequestKind::rendezvous; };
      crossed = std::ranges::all_of(rounds.requests_, in_collective_call);
      rounds.close();
      &rounds == &own ? own.post(request, bits) : forget(rounds);
    }

    ZEROCORE_DETAIL_RARE void join_others() {
      const std::scoped_lock lock(own.family_->mutex);
      for (Rounds* other : own.family_->members) {
        ThreadGate& gate = other->context_.gate;
        if (other == &own || !gate.was_last_called_by(ActingFor::caller())) continue;
        if (!gate.try_borrow()) continue;
        if (const std::optional<Request> heard = other->overhear(); !heard || follows_an_open_round(*heard)) {
          gate.leave();
          continue;
        }
        open.push_back(other);
        other->post({RequestKind::none, static_cast<std::uint32_t>(request.kind), {}, own.number_});
      }
    }
  };

  static RequestKind wanted_by(const Request& request) {
    return request.kind == RequestKind::none ? static_cast<RequestKind>(request.count) : request.kind;
  }

  /// Names the round that is open, or is to come.
  [[nodiscard]] std::uint64_t stamp() const { return mix_bits(number_) + count_; }

  AllGather& gather() {
    return gather_ ? *gather_ : gather_.emplace(context_.connected, sizeof(Request), united_.size());
  }

  void post(Request request, BitSet::Words bits = {}) {
    request.after = family_->last;
    gather().post(std::as_bytes(std::span(&request, 1)), bits);
  }

  void close() {
    gather_.reset();
    ++count_;
  }

  std::optional<Request> overhear() {
    if (!context_.failure.empty()) return std::nullopt;
    try {
      const std::span<const std::byte> bytes = gather().overhear();
      if (bytes.empty()) return std::nullopt;
      Request request;
      std::ranges::copy(bytes, reinterpret_cast<std::byte*>(&request));
      return request;
    } catch (const CommError&) {
      return std::nullopt;  // Another rank has destroyed this optimizer, which matters only if it is called again.
    }
  }

  [[nodiscard]] bool is_void() const {
    const RequestKind first = std::ranges::min(requests_, {}, &Request::kind).kind;
    return std::ranges::any_of(requests_, [&](const Request& other) {
      return other.kind == RequestKind::none &&
             (first >= RequestKind::rendezvous ||
              std::pair(wanted_by(other), other.subject) < std::pair(first, number_));
    });
  }

  Context& context_;
  std::function<void(Requests)> serve_;
  std::vector<std::uint64_t> united_;
  std::shared_ptr<Family> family_ = std::make_shared<Family>();
  std::uint64_t number_ = 0;  ///< The same on all ranks, and no other's in the family.
  std::uint64_t count_ = 1;
  std::optional<AllGather> gather_;
  std::vector<Request> requests_ = std::vector<Request>(to_size(context_.connected.size()));
};

}  // namespace zerocore::detail
