#pragma once

#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include <zerocore/comm/mpi_calls.hpp>

namespace zerocore::detail {

/// The requests of one transfer. Use it under `mpi_mutex`.
class MpiRequests {
 public:
  /// Where MPI is to write a new request.
  MPI_Request* add(int peer, bool sending) {
    return &parts_.emplace_back(Part{MPI_REQUEST_NULL, peer, sending}).request;
  }

  /// Lets MPI work on them. Returns false once there is no more to do, because they are complete or one has failed.
  bool advance() {
    for (; status_ == MPI_SUCCESS && !cancelled_ && completed_ < parts_.size(); ++completed_) {
      int done = 0;
      status_ = MPI_Test(&parts_[completed_].request, &done, MPI_STATUS_IGNORE);
      if (status_ != MPI_SUCCESS || done == 0) return status_ == MPI_SUCCESS;
    }
    return false;
  }

  /// As of the last `advance`.
  [[nodiscard]] std::optional<int> awaited() const {
    if (completed_ == parts_.size()) return std::nullopt;
    check_mpi(status_, "in a transfer with rank ", parts_[completed_].peer);
    return parts_[completed_].peer;
  }

  /// Says whether they were complete: MPI cannot take back a message that has begun to move.
  bool cancel() {
    cancelled_ = true;
    for (Part& part : parts_) {
      if (part.request == MPI_REQUEST_NULL) continue;
      if (!part.sending) MPI_Cancel(&part.request);
      MPI_Request_free(&part.request);
    }
    return completed_ == parts_.size();
  }

 private:
  struct Part {
    MPI_Request request;
    int peer;
    bool sending;
  };

  std::vector<Part> parts_;
  std::size_t completed_ = 0;
  int status_ = MPI_SUCCESS;
  bool cancelled_ = false;
};

/// The process's one thread that keeps transfers moving while the model computes. MPI moves bytes only during its
/// calls, and over TCP only while both sides are in one. The thread needs MPI_THREAD_MULTIPLE, sleeps while nothing is
/// in flight, and ends in MPI_Finalize.
class MpiProgress {
 public:
  /// Call it under `mpi_mutex`.
  static void drive(std::weak_ptr<MpiRequests> requests) {
    static auto* const progress = new MpiProgress;  // a process may exit without MPI_Finalize
    progress->driven_.push_back(std::move(requests));
    progress->wake_.notify_one();
  }

 private:
  /// A socket's buffer takes longer than this to drain.
  static constexpr std::chrono::microseconds pause{200};

  MpiProgress() {
    // MPI_Finalize deletes the attributes of MPI_COMM_SELF before it does anything else.
    int key = MPI_KEYVAL_INVALID;
    check_mpi(MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, stop, &key, nullptr), "to create an attribute");
    thread_ = std::thread([this] { run(); });
    MPI_Comm_set_attr(MPI_COMM_SELF, key, this);
    MPI_Comm_free_keyval(&key);
  }

  static int stop(MPI_Comm, int, void* attribute, void*) {
    auto& progress = *static_cast<MpiProgress*>(attribute);
    {
      const std::scoped_lock lock(mpi_mutex());
      progress.stopped_ = true;
    }
    progress.wake_.notify_one();
    progress.thread_.join();
    return MPI_SUCCESS;
  }

  void run() {
    std::unique_lock lock(mpi_mutex());
    for (;;) {
      wake_.wait(lock, [&] { return stopped_ || !driven_.empty(); });
      if (wake_.wait_for(lock, pause, [&] { return stopped_; })) return;
      std::erase_if(driven_, [](const std::weak_ptr<MpiRequests>& driven) {
        const std::shared_ptr<MpiRequests> requests = driven.lock();
        return !requests || !requests->advance();
      });
    }
  }

  std::vector<std::weak_ptr<MpiRequests>> driven_;
  bool stopped_ = false;
  std::condition_variable wake_;
  std::thread thread_;
};

}  // namespace zerocore::detail
