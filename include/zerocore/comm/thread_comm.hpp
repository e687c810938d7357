#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <utility>

#include <zerocore/comm/transport.hpp>

namespace zerocore {
namespace detail {
struct ThreadEndpoint;
}

class ThreadComm;

/// Runs `body` once for each rank, each on a thread of its own, and rethrows the first failure that did not follow from
/// another. Ranks that wait for one that has ended get a CommError at once.
ZEROCORE_DETAIL_CORE void run_on_threads(int ranks, const std::function<void(ThreadComm)>& body);

/// Ranks that are threads of one process. Get one from run_on_threads; copies stand for the same rank.
class ThreadComm {
 public:
  class Transfer {
   public:
    explicit Transfer(std::shared_ptr<detail::Transfer> messages) : messages_(std::move(messages)) {}
    Transfer(Transfer&&) noexcept = default;

    [[nodiscard]] std::optional<int> awaited() { return messages_->awaited(); }
    bool cancel() { return messages_->cancel(); }

   private:
    std::shared_ptr<detail::Transfer> messages_;
  };

  [[nodiscard]] int rank() const;
  [[nodiscard]] int size() const;
  void connect(const ConnectContext&);
  [[nodiscard]] Transfer start(const Exchange& exchange);

 private:
  friend void run_on_threads(int ranks, const std::function<void(ThreadComm)>& body);

  explicit ThreadComm(std::shared_ptr<detail::ThreadEndpoint> endpoint) : endpoint_(std::move(endpoint)) {}

  std::shared_ptr<detail::ThreadEndpoint> endpoint_;
};

static_assert(Communicator<ThreadComm>);

#if defined(ZEROCORE_DETAIL_COMPILED)
ZEROCORE_DETAIL_IN_CORE class detail::BoundTransport<ThreadComm>;
#endif

}  // namespace zerocore

#if defined(ZEROCORE_DETAIL_DEFINES_CORE)
#include <zerocore/comm/thread_comm.ipp>
#endif
