#pragma once

// MPI's C++ bindings were removed from the standard, and would need one more library.
#ifndef OMPI_SKIP_MPICXX
#define OMPI_SKIP_MPICXX 1
#endif
#ifndef MPICH_SKIP_MPICXX
#define MPICH_SKIP_MPICXX 1
#endif
#include <mpi.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include <zerocore/comm/communicator.hpp>
#include <zerocore/errors.hpp>

namespace zerocore {
namespace detail {

inline bool mpi_running() {
  int initialized = 0;
  int finalized = 0;
  MPI_Initialized(&initialized);
  MPI_Finalized(&finalized);
  return initialized != 0 && finalized == 0;
}

inline void require_mpi() {
  if (!mpi_running()) throw UsageError("MpiComm can only be used between MPI_Init and MPI_Finalize");
}

template <class... Doing>
void check_mpi(int status, const Doing&... doing) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> reason{};
  int length = 0;
  MPI_Error_string(status, reason.data(), &length);
  throw CommError(text("MPI failed ", doing..., ": ", reason.data()));
}

/// MPI counts are int, so a long message goes as several.
template <class Visit>
void for_each_mpi_part(std::int64_t bytes, const Visit& visit) {
  constexpr std::int64_t longest = 1 << 30;
  for (std::int64_t at = 0; at < bytes; at += longest) visit(at, static_cast<int>(std::min(longest, bytes - at)));
}

}  // namespace detail

/// The ranks of an MPI communicator. Each optimizer works on a duplicate, so the caller's own messages are safe.
/// Calls from more than one thread need MPI_THREAD_SERIALIZED or better.
class MpiComm {
 public:
  class Transfer {
   public:
    [[nodiscard]] std::optional<int> awaited() {
      detail::require_mpi();
      for (; completed_ < parts_.size(); ++completed_) {
        Part& part = parts_[completed_];
        int done = 0;
        detail::check_mpi(MPI_Test(&part.request, &done, MPI_STATUS_IGNORE), "in a transfer with rank ", part.peer);
        if (done == 0) return part.peer;
      }
      return std::nullopt;
    }

    /// MPI cannot take back a message that has begun to move, so its buffers stay unsafe.
    bool cancel() {
      if (!detail::mpi_running()) return true;
      for (Part& part : parts_) {
        if (part.request == MPI_REQUEST_NULL) continue;
        if (!part.sending) MPI_Cancel(&part.request);
        MPI_Request_free(&part.request);
      }
      return completed_ == parts_.size();
    }

   private:
    friend MpiComm;

    struct Part {
      MPI_Request request;
      int peer;
      bool sending;
    };

    std::vector<Part> parts_;
    std::size_t completed_ = 0;
  };

  MpiComm() : MpiComm(MPI_COMM_WORLD) {}

  explicit MpiComm(MPI_Comm comm) : comm_(comm) {
    detail::require_mpi();
    if (comm == MPI_COMM_NULL) throw UsageError("MpiComm was given MPI_COMM_NULL");
    detail::check_mpi(MPI_Comm_rank(comm, &rank_), "to give this rank");
    detail::check_mpi(MPI_Comm_size(comm, &size_), "to count the ranks");
  }

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }

  void connect(const ConnectContext& context) {
    detail::require_mpi();
    // MPI may write the handle whenever the request completes, so it is not freed unless that has happened.
    auto* duplicate = new MPI_Comm(MPI_COMM_NULL);
    MPI_Request request = MPI_REQUEST_NULL;
    detail::check_mpi(MPI_Comm_idup(comm_, duplicate, &request), "to duplicate the communicator");
    const bool arrived = detail::poll_until(context.timeout, [&] {
      int done = 0;
      detail::check_mpi(MPI_Test(&request, &done, MPI_STATUS_IGNORE), "to duplicate the communicator");
      return done != 0;
    });
    if (!arrived) {
      throw CommError(detail::text("rank ", rank_, " timed out after ", context.timeout.count(),
                                   " s, waiting for all ranks to construct their optimizers"));
    }
    comm_ = *duplicate;
    owned_.reset(duplicate, [](MPI_Comm* comm) {
      if (detail::mpi_running()) MPI_Comm_free(comm);
      delete comm;
    });
    MPI_Comm_set_errhandler(comm_, MPI_ERRORS_RETURN);
  }

  [[nodiscard]] Transfer start(const Exchange& exchange) {
    detail::require_mpi();
    Transfer transfer;
    for (const bool sending : {false, true}) {
      for (const Message& message : sending ? exchange.sends : exchange.receives) {
        detail::for_each_mpi_part(message.bytes, [&](std::int64_t at, int count) {
          transfer.parts_.push_back({MPI_REQUEST_NULL, message.peer, sending});
          MPI_Request* request = &transfer.parts_.back().request;
          detail::check_mpi(sending ? MPI_Isend(message.data + at, count, MPI_BYTE, message.peer, 0, comm_, request)
                                    : MPI_Irecv(message.data + at, count, MPI_BYTE, message.peer, 0, comm_, request),
                            "to start a transfer with rank ", message.peer);
        });
      }
    }
    return transfer;
  }

 private:
  MPI_Comm comm_;
  std::shared_ptr<MPI_Comm> owned_;
  int rank_ = 0;
  int size_ = 1;
};

static_assert(Communicator<MpiComm>);

}  // namespace zerocore
