#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>

#include <zerocore/comm/communicator.hpp>
#include <zerocore/comm/mpi_progress.hpp>

namespace zerocore {
namespace detail {

/// MPI counts are int, so a long message goes as several.
template <class Visit>
void for_each_mpi_part(std::int64_t bytes, const Visit& visit) {
  constexpr std::int64_t longest = 1 << 30;
  for (std::int64_t at = 0; at < bytes; at += longest) visit(at, static_cast<int>(std::min(longest, bytes - at)));
}

}  // namespace detail

/// The ranks of an MPI communicator. Each optimizer works on a duplicate, so the caller's own messages are safe.
///
/// With MPI_THREAD_MULTIPLE, a thread keeps transfers moving while the model computes. At a lower thread level, each
/// ends within the call that starts it. Below MPI_THREAD_SERIALIZED, calls from any thread but MPI's main one throw.
class MpiComm {
 public:
  class Transfer {
   public:
    [[nodiscard]] std::optional<int> awaited() {
      const auto lock = detail::enter_mpi<CommError>();
      requests_->advance();
      return requests_->awaited();
    }

    bool cancel() {
      if (!detail::mpi_running()) return true;
      const std::scoped_lock lock(detail::mpi_mutex());
      return detail::thread_may_call_mpi() && requests_->cancel();
    }

   private:
    friend MpiComm;

    std::shared_ptr<detail::MpiRequests> requests_ = std::make_shared<detail::MpiRequests>();
  };

  MpiComm() : MpiComm(MPI_COMM_WORLD) {}

  explicit MpiComm(MPI_Comm comm) : comm_(comm) {
    const auto lock = detail::enter_mpi<UsageError>();
    if (comm == MPI_COMM_NULL) throw UsageError("MpiComm was given MPI_COMM_NULL");
    detail::check_mpi(MPI_Comm_rank(comm, &rank_), "to give this rank");
    detail::check_mpi(MPI_Comm_size(comm, &size_), "to count the ranks");
    has_thread_ = detail::mpi_thread_level() == MPI_THREAD_MULTIPLE;
  }

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] bool progresses_in_background() const { return has_thread_; }

  void connect(const ConnectContext& context) {
    auto lock = detail::enter_mpi<UsageError>();
    // MPI may write the handle whenever the request completes, so it is not freed unless that has happened.
    auto* duplicate = new MPI_Comm(MPI_COMM_NULL);
    MPI_Request request = MPI_REQUEST_NULL;
    detail::check_mpi(MPI_Comm_idup(comm_, duplicate, &request), "to duplicate the communicator");
    lock.unlock();
    const bool arrived = detail::poll_until(context.timeout, [&] {
      const std::scoped_lock polling(detail::mpi_mutex());
      int done = 0;
      detail::check_mpi(MPI_Test(&request, &done, MPI_STATUS_IGNORE), "to duplicate the communicator");
      return done != 0;
    });
    if (!arrived) {
      detail::fail<CommError>("rank ", rank_, " timed out after ", context.timeout.count(),
                              " s, waiting for all ranks to construct their optimizers");
    }
    comm_ = *duplicate;
    owned_.reset(duplicate, [](MPI_Comm* comm) {
      const std::scoped_lock freeing(detail::mpi_mutex());
      if (detail::mpi_running() && detail::thread_may_call_mpi()) MPI_Comm_free(comm);
      delete comm;
    });
    lock.lock();
    MPI_Comm_set_errhandler(comm_, MPI_ERRORS_RETURN);
  }

  [[nodiscard]] Transfer start(const Exchange& exchange) {
    const auto lock = detail::enter_mpi<CommError>();
    Transfer transfer;
    std::int64_t bytes = 0;
    for (const bool sending : {false, true}) {
      for (const Message& message : sending ? exchange.sends : exchange.receives) {
        bytes += message.bytes;
        detail::for_each_mpi_part(message.bytes, [&](std::int64_t at, int count) {
          MPI_Request* const request = transfer.requests_->add(message.peer, sending);
          detail::check_mpi(sending ? MPI_Isend(message.data + at, count, MPI_BYTE, message.peer, 0, comm_, request)
                                    : MPI_Irecv(message.data + at, count, MPI_BYTE, message.peer, 0, comm_, request),
                            "to start a transfer with rank ", message.peer);
        });
      }
    }
    if (has_thread_ && bytes > sent_at_once) detail::MpiProgress::drive(transfer.requests_);
    return transfer;
  }

 private:
  /// MPI sends a message of this size without waiting for its receiver, so it is not worth waking the thread for.
  static constexpr std::int64_t sent_at_once = 2048;

  MPI_Comm comm_;
  std::shared_ptr<MPI_Comm> owned_;
  int rank_ = 0;
  int size_ = 1;
  bool has_thread_ = false;
};

static_assert(Communicator<MpiComm>);

}  // namespace zerocore
