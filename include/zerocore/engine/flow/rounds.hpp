// A *round* is a small all-gather in which each rank posts one Request, and so tells the others what it wants next.
//
// With one optimizer that is all there is to it. The rest of this file is for programs that have several on the same
// ranks, such as a student and a teacher. Rank 0 may wait in a round of the student while rank 1 waits in a round of
// the teacher, and neither would ever end. So a rank that has waited a while listens to its other optimizers. If it
// hears that a round has begun in one, it joins that round as a *guest*: it asks for nothing, and only serves.
//
// NCCL needs all ranks to start their transfers in one order, across optimizers. Four rules keep to that:
//
// 1. If a guest is waiting for something more urgent in its own optimizer, the round that it has joined is *void*.
//    Nobody acts on it, and the ranks post their requests again.
// 2. Each request names the last round that its rank has acted on. A rank that has two rounds open acts first on
//    the one that the others have acted on already.
// 3. A rank does not join another that is merely one round ahead of it. So ranks that make the same calls never become
//    guests, and may run collectives of their own between calls.
// 4. A rank may also be a guest while it waits in a collective of the program's own, but not of a rank that has left
//    that collective already.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include <zerocore/engine/context.hpp>

namespace zerocore::detail {

/// The most urgent first. A round serves only its most urgent kind.
enum class RequestKind : std::uint32_t { gather, commit, rendezvous, guest };

/// What one rank posts in a round. What its fields hold depends on its kind:
///
/// | kind       | count                   | units               | subject                                  |
/// |------------|-------------------------|---------------------|------------------------------------------|
/// | gather     | how many units          | the units           |                                          |
/// | commit     | 1                       | the unit            | which of its first 64 chunks have data   |
/// | rendezvous | Agreement::Flags        | Agreement::Payload  | a hash of the collective call's name     |
/// | guest      | the kind that it awaits |                     | the optimizer in which it awaits that    |
struct Request {
  RequestKind kind = RequestKind::rendezvous;
  std::uint32_t count = 0;
  std::array<std::uint32_t, 8> units{};
  std::uint64_t subject = 0;
  std::uint64_t after = 0;    ///< The last round that this rank has acted on, in any of its optimizers. See rule 2.
  std::uint32_t passed = 0;   ///< How many of the program's own collectives this rank has left. See rule 4.
  std::uint16_t offer = 0;    ///< Not 0 if it would go on with no rounds. See Script.
  std::uint16_t replays = 0;  ///< How many graphs it has replayed, which take none either.
};

/// Runs one optimizer's rounds, among its ConnectedRanks.
class Rounds {
 public:
  using Requests = std::span<const Request>;

  /// Each round also unites a set of `united_words` words of bits. `serve` acts on a round as a guest.
  /// `make_way` is called when another optimizer joins the family.
  Rounds(Context& context, std::size_t united_words, std::function<void(Requests)> serve,
         std::function<void()> make_way)
      : context_(context), serve_as_guest_(std::move(serve)), make_way_(std::move(make_way)), united_(united_words) {}
  Rounds(const Rounds&) = delete;
  Rounds& operator=(const Rounds&) = delete;
  ~Rounds() { leave_family(); }

  /// On all ranks. Finds the optimizers that these same threads have constructed before, and numbers this one.
  ZEROCORE_DETAIL_RARE void join_family() {
    if (context_.connected.size() == 1) return;
    static const auto process = static_cast<std::uint64_t>(Clock::now().time_since_epoch().count());
    thread_local std::uint64_t last_number = 0;
    thread_local std::vector<std::weak_ptr<Family>> families;
    const std::array<std::uint64_t, 2> own{mix_bits(process + mix_bits(this_thread_id())), last_number + 1};
    for (const auto& [thread, number] : context_.connected.peers().all_gather_one(own, {"construct its optimizer"})) {
      family_->threads += thread;
      last_number = number_ = std::max(number_, number);
    }
    std::vector<std::weak_ptr<Family>> others;
    for (const std::weak_ptr<Family>& entry : families) {
      const std::shared_ptr<Family> known = entry.lock();
      if (known) known->threads == family_->threads ? void(family_ = known) : others.push_back(entry);
    }
    others.push_back(family_);
    families.swap(others);
    const std::lock_guard lock(family_->mutex);
    for (Rounds* other : family_->members) other->make_way_();
    family_->members.push_back(this);
  }

  ZEROCORE_DETAIL_RARE void leave_family() noexcept {
    const std::lock_guard lock(family_->mutex);
    std::erase(family_->members, this);
  }

  [[nodiscard]] Requests last_requests() const { return requests_; }
  /// The union of the bits that the ranks posted with those.
  [[nodiscard]] BitSet::Words last_union() const { return united_; }

  /// Posts a request until its round is not void, and calls `act` with every rank's.
  void take_part(const Request& request, const Awaiting& awaiting, FunctionRef<void(Requests)> act,
                 BitSet::Words bits = {}) {
    Wait wait(*this, request, bits);
    while (!wait.open.empty()) {
      try {
        context_.peers.wait_for([&wait] { return wait.poll(); }, awaiting);
      } catch (const CommError& error) {
        // This cannot be an error before the deadline: an optimizer that is moving to another thread looks the same.
        if (!wait.in_different_calls) throw;
        fail<CommError>(
            "the ranks are in collective calls of different optimizers: all must make calls such as step() and "
            "barrier() in the same order (",
            error.what(), ")");
      }
      if (wait.ready == nullptr) return;
      Rounds& ready = *wait.ready;
      family_->last_acted_on = ready.round_id();
      ready.close();
      ready.require_same_replays();
      &ready == this ? act(ready.requests_) : ready.serve_as_guest_(ready.requests_);
      wait.forget(ready);
    }
  }

  /// For a rank that waits in a collective of the program's own: what another rank is waiting for it to serve, if any.
  ZEROCORE_DETAIL_RARE std::optional<RequestKind> awaited_from_outside() {
    const std::optional<Request> heard = context_.connected.size() > 1 ? overhear() : std::nullopt;
    return heard ? std::optional(heard->kind) : std::nullopt;
  }

  /// Takes part in that round.
  ZEROCORE_DETAIL_RARE void serve_from_outside() {
    take_part({RequestKind::guest, static_cast<std::uint32_t>(RequestKind::rendezvous)},
              {"join an all-gather or a reduction"}, serve_as_guest_);
  }

  void leave_outside_collective() { ++passed_; }
  void count_replay() { ++replays_; }

  /// Whether this thread has no other optimizer on these ranks.
  [[nodiscard]] bool is_alone() const {
    const std::lock_guard lock(family_->mutex);
    return family_->members.size() == 1;
  }

 private:
  using Clock = std::chrono::steady_clock;

  /// Most waits end sooner, and so never look at other optimizers.
  static constexpr std::chrono::microseconds listen_after{500};

  /// The optimizers that one thread has constructed on the same ranks.
  struct Family {
    std::uint64_t threads = 0;  ///< A hash of all those ranks' threads.
    std::mutex mutex;
    std::vector<Rounds*> members;
    std::atomic<std::uint64_t> last_acted_on = 0;
  };

  /// The rounds that one call has open: its own, and those in which it is a guest.
  struct Wait {
    Rounds& own;
    Request request;
    BitSet::Words bits;
    std::vector<Rounds*> open{&own};
    Rounds* ready = nullptr;  ///< The one to act on next.
    std::optional<Clock::time_point> began;
    bool in_different_calls = false;  ///< In the last void round, all ranks were in collective calls.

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
        other->context_.life.enter(State::broken, "it was serving other ranks when a call to another optimizer failed");
        other->context_.transfers.abandon();
        other->context_.gate.leave();
      }
    }

    void forget(Rounds& rounds) {
      std::erase(open, &rounds);
      if (&rounds != &own) rounds.context_.gate.leave();
    }

    /// Whether another rank has acted on a round that is still open here. See rules 2 and 3.
    [[nodiscard]] bool is_ahead(const Request& other) const {
      return std::any_of(open.begin(), open.end(), [&](const Rounds* each) { return each->round_id() == other.after; });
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
        std::vector<Request>& all = rounds.requests_;
        rounds.gather_->copy_to(std::as_writable_bytes(std::span(all)));
        rounds.gather_->copy_union_to(rounds.united_);
        if (rounds.is_void()) {
          give_up(rounds);
        } else if (std::none_of(all.begin(), all.end(), [&](const Request& other) { return is_ahead(other); })) {
          ready = &rounds;
          return std::nullopt;
        }
      }
      if (open.empty()) {
        ready = nullptr;
        return std::nullopt;
      }
      if (!began) began = Clock::now();
      if (open.front() == &own && Clock::now() - *began > listen_after) join_as_guest();
      return awaited;
    }

    /// Closes a void round. This rank's own request is posted again.
    ZEROCORE_DETAIL_RARE void give_up(Rounds& rounds) {
      in_different_calls = true;
      for (const Request& other : rounds.requests_) in_different_calls &= awaited_by(other) == RequestKind::rendezvous;
      rounds.close();
      &rounds == &own ? own.post(request, bits) : forget(rounds);
    }

    ZEROCORE_DETAIL_RARE void join_as_guest() {
      const std::lock_guard lock(own.family_->mutex);
      for (Rounds* other : own.family_->members) {
        ThreadGate& gate = other->context_.gate;
        if (other == &own || !gate.was_last_called_by(ActingFor::caller())) continue;
        if (!gate.try_borrow()) continue;
        if (const std::optional<Request> heard = other->overhear(); !heard || is_ahead(*heard)) {
          gate.leave();
          continue;
        }
        open.push_back(other);
        other->post({RequestKind::guest, static_cast<std::uint32_t>(request.kind), {}, own.number_});
      }
    }
  };

  /// What a rank waits for, in whichever optimizer.
  static RequestKind awaited_by(const Request& request) {
    return request.kind == RequestKind::guest ? static_cast<RequestKind>(request.count) : request.kind;
  }

  /// Of the round that is open, or is to come. It is the same on all ranks.
  [[nodiscard]] std::uint64_t round_id() const { return mix_bits(number_) + rounds_closed_ + 1; }

  AllGather& gather() {
    return gather_ ? *gather_ : gather_.emplace(context_.connected, sizeof(Request), united_.size());
  }

  void post(Request request, BitSet::Words bits = {}) {
    request.after = family_->last_acted_on;
    request.passed = passed_;
    request.replays = replays_;
    gather().post(std::as_bytes(std::span(&request, 1)), bits);
  }

  void require_same_replays() const {
    for (const Request& other : requests_) {
      if (other.replays != replays_)
        throw CommError("only some ranks have replayed a captured step: all must, together");
    }
  }

  void close() {
    gather_.reset();
    ++rounds_closed_;
  }

  /// A request that another rank has posted in this optimizer, in which this rank has posted none.
  std::optional<Request> overhear() {
    if (context_.life.state() == State::broken) return std::nullopt;
    try {
      const std::span<const std::byte> bytes = gather().overhear();
      if (bytes.empty()) return std::nullopt;
      Request request;
      std::copy(bytes.begin(), bytes.end(), reinterpret_cast<std::byte*>(&request));
      return request.passed > passed_ ? std::nullopt : std::optional(request);
    } catch (const CommError&) {
      return std::nullopt;  // Another rank has destroyed this optimizer, which matters only if it is called again.
    }
  }

  /// See rule 1. Between equally urgent requests, the older optimizer goes first. No guest can stand in for a rank at a
  /// collective call.
  [[nodiscard]] bool is_void() const {
    RequestKind served = RequestKind::guest;
    for (const Request& other : requests_) served = std::min(served, other.kind);
    return std::any_of(requests_.begin(), requests_.end(), [&](const Request& other) {
      return other.kind == RequestKind::guest &&
             (served >= RequestKind::rendezvous ||
              std::pair(awaited_by(other), other.subject) < std::pair(served, number_));
    });
  }

  Context& context_;
  std::function<void(Requests)> serve_as_guest_;
  std::function<void()> make_way_;
  std::vector<std::uint64_t> united_;
  std::shared_ptr<Family> family_ = std::make_shared<Family>();
  std::uint64_t number_ = 0;  ///< This optimizer's. It is the same on all ranks, and no other in the family has it.
  std::uint64_t rounds_closed_ = 0;
  std::uint32_t passed_ = 0;
  std::uint16_t replays_ = 0;
  std::optional<AllGather> gather_;  ///< The open round.
  std::vector<Request> requests_ = std::vector<Request>(to_size(context_.connected.size()));
};

}  // namespace zerocore::detail
