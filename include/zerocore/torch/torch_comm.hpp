#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>
#include <zerocore/comm/communicator.hpp>
#include <zerocore/comm/transport.hpp>
#include <zerocore/errors.hpp>
#include <zerocore/torch/waiting_threads.hpp>

namespace zerocore {

/// The ranks of a torch.distributed process group that has a back end for the CPU, such as Gloo. On GPUs it is the host
/// communicator of an NcclComm. Each optimizer's messages have a tag of their own, from 2^30 up, so the caller's
/// collectives and its messages with lower tags are safe.
class TorchComm {
  struct Link;
  struct Messages;

 public:
  struct Options {
    /// Called whenever a wait has made no progress. It may end the wait by throwing a CommError.
    std::function<void()> while_waiting;
  };

  class Transfer {
   public:
    /// Gloo reports an end only to a call that blocks, so another thread makes those. This one sleeps for a moment
    /// meanwhile, since Gloo's threads may need its core.
    [[nodiscard]] std::optional<int> awaited() {
      Messages& all = *messages_;
      if (all.parts.empty()) return std::nullopt;
      if (!std::exchange(watched_, true)) detail::libtorch::WaitingThreads::run([own = messages_] { own->wait(); });
      std::unique_lock lock(all.mutex);
      all.ended.wait_for(lock, nap, [&] { return all.failure || all.completed == all.parts.size(); });
      if (all.completed == all.parts.size()) return std::nullopt;
      const int peer = all.parts[all.completed].peer;
      if (all.failure) link_->report_loss(peer, *all.failure);
      lock.unlock();
      if (link_->options.while_waiting) link_->options.while_waiting();
      return peer;
    }

    /// Gloo cannot take a message back, and its connection stalls if the request for one that arrives has gone.
    bool cancel() {
      const std::scoped_lock lock(messages_->mutex);
      if (messages_->completed == messages_->parts.size()) return true;
      messages_->cancelled = true;
      if (watched_) messages_->parts[messages_->completed].work->abort();
      detail::Owners requests{messages_};
      detail::keep_for_ever(requests);
      return false;
    }

   private:
    friend TorchComm;
    static constexpr std::chrono::microseconds nap{500};

    std::shared_ptr<const Link> link_;
    std::shared_ptr<Messages> messages_ = std::make_shared<Messages>();
    bool watched_ = false;
  };

  explicit TorchComm(const c10::intrusive_ptr<c10d::ProcessGroup>& group, Options options = {}) {
    if (!group) throw UsageError("TorchComm was given no process group");
    const std::vector<c10::Device> devices = group->getDeviceTypes();
    if (std::ranges::none_of(devices, &c10::Device::is_cpu))
      throw UsageError("TorchComm needs a process group with a back end for the CPU: make one with Gloo");
    link_ = std::make_shared<const Link>(Link{group->getBackend(c10::DeviceType::CPU), std::move(options)});
  }

  [[nodiscard]] int rank() const { return link_->backend->getRank(); }
  [[nodiscard]] int size() const { return link_->backend->getSize(); }

  /// The ranks agree on a tag that none of their processes has used.
  void connect(const ConnectContext& context) {
    static std::atomic<int> last_tag = Link::spare_tag;
    tag_ = Link::connecting_tag;
    const auto tags = std::make_shared<std::vector<int>>(rank() == 0 ? size() : 1, ++last_tag);
    const auto exchange_with_rank_0 = [&](bool inwards) {
      Exchange exchange;
      std::vector<Message>& messages = inwards == (rank() == 0) ? exchange.receives : exchange.sends;
      for (int peer = rank() == 0 ? 1 : 0; peer < std::ssize(*tags); ++peer)
        messages.push_back({peer, reinterpret_cast<std::byte*>(tags->data() + peer), sizeof(int)});
      const auto transfer = detail::BoundTransport(*this).start(exchange, {tags});
      if (std::optional<int> peer;
          !detail::poll_until(context.timeout, [&] { return !(peer = transfer->awaited()); })) {
        detail::fail<CommError>("rank ", rank(), " timed out after ", context.timeout.count(), " s, waiting for rank ",
                                peer.value_or(-1), " to construct its optimizer");
      }
    };
    exchange_with_rank_0(true);
    std::ranges::fill(*tags, std::ranges::max(*tags));
    exchange_with_rank_0(false);
    tag_ = tags->front();
    last_tag = std::max<int>(last_tag, tag_);
  }

  [[nodiscard]] Transfer start(const Exchange& exchange) {
    if (exchange.memory != Memory::host)
      throw UsageError("TorchComm moves host memory: on GPUs, wrap it in an NcclComm");
    Transfer transfer;
    transfer.link_ = link_;
    for (const bool sending : {false, true}) {
      for (const Message& message : sending ? exchange.sends : exchange.receives) {
        try {
          transfer.messages_->parts.push_back({link_->post(message, sending, tag_), message.peer});
        } catch (const std::exception& error) {
          transfer.cancel();
          link_->report_loss(message.peer, error.what());
        }
      }
    }
    return transfer;
  }

 private:
  struct Link {
    static constexpr int connecting_tag = 1 << 30;
    static constexpr int spare_tag = connecting_tag + 1;  ///< Nothing is ever sent with it.

    /// The back end is called directly, since the group's own calls would pass through the caller's dispatch modes.
    c10::intrusive_ptr<c10d::Backend> backend;
    Options options;

    [[nodiscard]] c10::intrusive_ptr<c10d::Work> post(const Message& message, bool sending, int tag) const {
      std::vector<at::Tensor> bytes{at::from_blob(message.data, {message.bytes}, at::kByte)};
      return sending ? backend->send(bytes, message.peer, tag) : backend->recv(bytes, message.peer, tag);
    }

    /// The rank that was awaited may only have followed another, so this tries every connection.
    [[noreturn]] void report_loss(int awaited, const std::string& reason) const {
      static std::byte unused;
      std::string lost;
      for (int peer = 0; peer < backend->getSize(); ++peer) {
        if (peer == backend->getRank()) continue;
        try {
          detail::Owners request{
              std::make_shared<c10::intrusive_ptr<c10d::Work>>(post({peer, &unused, 1}, false, spare_tag))};
          detail::keep_for_ever(request);
          if (peer != awaited) continue;
        } catch (const std::exception&) {
        }
        lost += detail::text(lost.empty() ? "" : " and ", "rank ", peer);
      }
      detail::fail<CommError>("the connection to ", lost, " was lost, as when a process ends or is killed (", reason,
                              ")");
    }
  };

  struct Messages {
    struct Part {
      c10::intrusive_ptr<c10d::Work> work;
      int peer;
    };

    std::vector<Part> parts;
    std::mutex mutex;  ///< For the rest.
    std::condition_variable ended;
    std::size_t completed = 0;
    std::optional<std::string> failure;
    bool cancelled = false;

    void wait() {
      // The optimizer keeps the deadline. Gloo's own would close every connection of the group.
      constexpr std::chrono::years never{10};
      for (std::unique_lock lock(mutex); !cancelled && !failure && completed < parts.size();) {
        c10d::Work& next = *parts[completed].work;
        lock.unlock();
        std::optional<std::string> problem;
        try {
          if (!next.wait(never)) problem = "the transfer was aborted";
        } catch (...) {
          problem = detail::current_error();
        }
        lock.lock();
        problem ? void(failure = std::move(problem)) : void(++completed);
      }
      ended.notify_one();
    }
  };

  std::shared_ptr<const Link> link_;
  int tag_ = Link::connecting_tag;
};

static_assert(Communicator<TorchComm>);

}  // namespace zerocore
