#pragma once

#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include <zerocore/comm/thread_world.hpp>

namespace zerocore {
namespace detail {

struct ThreadEndpoint {
  std::shared_ptr<ThreadWorld> world;
  int rank;
  std::shared_ptr<Channel> channel = world->join(rank);

  ThreadEndpoint(std::shared_ptr<ThreadWorld> shared, int own) : world(std::move(shared)), rank(own) {}
  ThreadEndpoint(const ThreadEndpoint&) = delete;
  ThreadEndpoint& operator=(const ThreadEndpoint&) = delete;
  ~ThreadEndpoint() { channel->close(rank); }
};

class ThreadTransfer final : public Transfer {
 public:
  explicit ThreadTransfer(std::shared_ptr<ThreadEndpoint> endpoint) : endpoint_(std::move(endpoint)) {}
  ThreadTransfer(const ThreadTransfer&) = delete;
  ThreadTransfer& operator=(const ThreadTransfer&) = delete;
  ~ThreadTransfer() override { cancel(); }

  void post(const Exchange& exchange) {
    pending_.reserve(exchange.receives.size() + exchange.sends.size());
    for (const bool sending : {false, true}) {
      for (const Message& message : sending ? exchange.sends : exchange.receives)
        pending_.push_back({message.peer, endpoint_->channel->post(endpoint_->rank, message, sending)});
    }
  }

  std::optional<int> awaited() override {
    ThreadWorld& world = *endpoint_->world;
    std::erase_if(pending_, [&](const Pending& message) {
      // Asked first: a peer that goes after delivering must not look as if it had gone before.
      const bool gone = endpoint_->channel->closed(message.peer) || world[message.peer].ended;
      if (message.parcel->try_deliver()) return true;
      if (gone && (!lost_ || world[*lost_].abandoned)) lost_ = message.peer;
      return false;
    });
    if (!lost_) return pending_.empty() ? std::nullopt : std::optional(pending_.front().peer);
    world[endpoint_->rank].abandoned = true;
    fail<CommError>("rank ", *lost_,
                    " has left: its thread returned, threw or destroyed its optimizer while this rank waited for it");
  }

  bool cancel() override {
    for (const Pending& message : pending_) {
      if (message.parcel) message.parcel->withdraw();
    }
    return true;
  }

 private:
  struct Pending {
    int peer;
    std::shared_ptr<Parcel> parcel;
  };

  std::shared_ptr<ThreadEndpoint> endpoint_;
  std::vector<Pending> pending_;
  std::optional<int> lost_;  ///< Of the ranks that have gone, one that did not just follow another.
};

}  // namespace detail

ZEROCORE_DETAIL_CORE int ThreadComm::rank() const { return endpoint_->rank; }
ZEROCORE_DETAIL_CORE int ThreadComm::size() const { return endpoint_->world->size(); }

ZEROCORE_DETAIL_CORE void ThreadComm::connect(const ConnectContext&) {
  endpoint_ = std::make_shared<detail::ThreadEndpoint>(endpoint_->world, rank());
}

ZEROCORE_DETAIL_CORE ThreadComm::Transfer ThreadComm::start(const Exchange& exchange) {
  const auto messages = std::make_shared<detail::ThreadTransfer>(endpoint_);
  messages->post(exchange);
  return Transfer(messages);
}

ZEROCORE_DETAIL_RARE_CORE void run_on_threads(int ranks, const std::function<void(ThreadComm)>& body) {
  if (ranks < 1) detail::fail<UsageError>("run_on_threads needs at least 1 rank, but was given ", ranks);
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
          body(ThreadComm(std::make_shared<detail::ThreadEndpoint>(world, rank)));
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
