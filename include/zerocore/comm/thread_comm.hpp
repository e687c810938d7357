#pragma once

#include <algorithm>
#include <concepts>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include <zerocore/comm/communicator.hpp>
#include <zerocore/comm/thread_world.hpp>

namespace zerocore {

class ThreadComm;
inline void run_on_threads(int ranks, const std::function<void(ThreadComm)>& body);

/// Ranks that are threads of one process. Get one from run_on_threads; copies stand for the same rank.
class ThreadComm {
  struct Endpoint {
    std::shared_ptr<detail::ThreadWorld> world;
    int rank;
    std::shared_ptr<detail::Channel> channel = world->join(rank);

    Endpoint(std::shared_ptr<detail::ThreadWorld> shared, int own) : world(std::move(shared)), rank(own) {}
    Endpoint(const Endpoint&) = delete;
    Endpoint& operator=(const Endpoint&) = delete;
    ~Endpoint() { channel->close(rank); }
  };

 public:
  class Transfer {
   public:
    Transfer(Transfer&&) noexcept = default;
    Transfer& operator=(Transfer&&) = delete;
    ~Transfer() { cancel(); }

    [[nodiscard]] std::optional<int> awaited() {
      std::erase_if(pending_, [&](const Pending& message) {
        // Asked first: a peer that goes after delivering must not look as if it had gone before.
        const bool gone = endpoint_->channel->closed(message.peer) || (*endpoint_->world)[message.peer].ended;
        if (message.parcel->try_deliver()) return true;
        if (gone && (!lost_ || (*endpoint_->world)[*lost_].abandoned)) lost_ = message.peer;
        return false;
      });
      if (lost_) {
        (*endpoint_->world)[endpoint_->rank].abandoned = true;
        throw CommError(detail::text(
            "rank ", *lost_,
            " has left: its thread returned, threw or destroyed its optimizer while this rank waited for it"));
      }
      return pending_.empty() ? std::nullopt : std::optional(pending_.front().peer);
    }

    bool cancel() {
      for (const Pending& message : pending_) {
        if (message.parcel) message.parcel->withdraw();
      }
      return true;
    }

   private:
    friend ThreadComm;

    struct Pending {
      int peer;
      std::shared_ptr<detail::Parcel> parcel;
    };

    explicit Transfer(std::shared_ptr<Endpoint> endpoint) : endpoint_(std::move(endpoint)) {}

    std::shared_ptr<Endpoint> endpoint_;
    std::vector<Pending> pending_;
    std::optional<int> lost_;  ///< Of the ranks that have gone, one that did not just follow another.
  };

  [[nodiscard]] int rank() const { return endpoint_->rank; }
  [[nodiscard]] int size() const { return endpoint_->world->size(); }

  void connect(const ConnectContext&) { endpoint_ = std::make_shared<Endpoint>(endpoint_->world, rank()); }

  [[nodiscard]] Transfer start(const Exchange& exchange) {
    Transfer transfer(endpoint_);
    transfer.pending_.reserve(exchange.receives.size() + exchange.sends.size());
    for (const bool sending : {false, true}) {
      for (const Message& message : sending ? exchange.sends : exchange.receives) {
        transfer.pending_.push_back({message.peer, endpoint_->channel->post(rank(), message, sending)});
      }
    }
    return transfer;
  }

 private:
  friend void run_on_threads(int ranks, const std::function<void(ThreadComm)>& body);

  ThreadComm(std::shared_ptr<detail::ThreadWorld> world, int rank)
      : endpoint_(std::make_shared<Endpoint>(std::move(world), rank)) {}

  std::shared_ptr<Endpoint> endpoint_;
};

static_assert(Communicator<ThreadComm>);

/// Runs `body` once for each rank, each on a thread of its own, and rethrows the first failure that did not follow from
/// another. Ranks that wait for one that has ended get a CommError at once.
inline void run_on_threads(int ranks, const std::function<void(ThreadComm)>& body) {
  if (ranks < 1) throw UsageError(detail::text("run_on_threads needs at least 1 rank, but was given ", ranks));
  const auto world = std::make_shared<detail::ThreadWorld>(ranks);
  std::mutex mutex;
  std::exception_ptr first_cause;
  std::exception_ptr first_comm_error;  // It may only report another rank's exception, and still be thrown sooner.
  std::exception_ptr first_consequence;
  const auto end = [&](int rank, std::exception_ptr& kind, const std::exception_ptr& failure) {
    const std::scoped_lock lock(mutex);
    std::exception_ptr& first = (*world)[rank].abandoned ? first_consequence : kind;
    if (!first) first = failure;
    (*world)[rank].ended = true;
  };

  std::vector<std::thread> threads;
  threads.reserve(detail::to_size(ranks));
  for (int rank = 0; rank < ranks; ++rank) {
    try {
      threads.emplace_back([&, rank] {
        try {
          body(ThreadComm(world, rank));
          end(rank, first_cause, nullptr);
        } catch (const CommError&) {
          end(rank, first_comm_error, std::current_exception());
        } catch (...) {
          end(rank, first_cause, std::current_exception());
        }
      });
    } catch (...) {
      end(rank, first_cause, std::current_exception());
    }
  }
  for (std::thread& thread : threads) thread.join();
  for (const std::exception_ptr& failure : {first_cause, first_comm_error, first_consequence}) {
    if (failure) std::rethrow_exception(failure);
  }
}

}  // namespace zerocore
