#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <filesystem>
#include <future>
#include <memory>
#include <new>
#include <string>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include <zerocore/checkpoint/calls.hpp>
#include <zerocore/checkpoint/save.hpp>

namespace zerocore::detail::checkpoint {

/// Writes a copy of a rank's state on a thread of its own. The threads never communicate: rank 0 sees in the folder
/// when the others are done, so the checkpoint is committed even if no one is waiting for it.
class RunningSave final : public PendingSave {
 public:
  RunningSave(std::shared_ptr<StateAccess> state, Disk& disk, const Path& folder, const SaveOptions& options)
      : state_(std::move(state)), call_(call_name("save_in_background", folder)) {
    require_savable(state_->policies());
    state_->collectively(call_, Purpose::save, [&] {
      StateContents contents(*state_, options);
      std::error_code error;
      const Path fixed = std::filesystem::absolute(folder, error);  // the program may change directory meanwhile
      begun_ = begin_save(*state_, disk, error ? folder : fixed, contents);
      state_->peers().together("copy its share", [&] { copy(contents); });
    });
    written_ = std::async(std::launch::async, [this] { write(); });
    if (begun_.draft) committed_ = std::async(std::launch::async, [this] { commit_when_written(); });
  }
  RunningSave(const RunningSave&) = delete;
  RunningSave& operator=(const RunningSave&) = delete;

  /// Sees the save through even while an exception unwinds the stack, since that is when it is needed most.
  ~RunningSave() override {
    if (stop_watching_) return;
    try {
      written_.get();
      if (committed_.valid()) committed_.get();
      if (begun_.draft) throw CheckpointError("another rank did not finish its file within the timeout");
    } catch (...) {
      warn(text(call_, " failed on rank ", state_->peers().rank(), ", and nothing waited for it: ", current_error()));
    }
  }

  void rendezvous() override {
    state_->collectively("the wait() for " + call_, Purpose::other, [] {});
  }

  void conclude() override {
    state_->proceed([&] {
      Peers& peers = state_->peers();
      try {
        peers.together("write its share", [&] { written_.get(); });
      } catch (const CheckpointError&) {
        stop_watching_ = true;
        throw;
      }
      stop_watching_ = true;
      peers.together("commit the checkpoint", [&] {
        if (committed_.valid()) committed_.get();
        commit();
      });
    });
  }

 private:
  void copy(StateContents& contents) {
    try {
      copy_.reserve(to_size(begun_.writer->file_bytes()));
    } catch (const std::bad_alloc&) {
      throw state_->host_shortage(begun_.writer->file_bytes(), "the copy that " + call_ + " writes");
    }
    contents.produce([&](Bytes bytes) { copy_.insert(copy_.end(), bytes.begin(), bytes.end()); });
  }

  /// Frees the copy, and after a failure the file, as soon as it can.
  void write() {
    const std::vector<std::byte> copy = std::move(copy_);
    const std::unique_ptr<StateWriter> writer = std::move(begun_.writer);
    writer->append(copy);
    writer->finish();
  }

  void commit_when_written() {
    std::shared_future(written_).wait();
    const auto start = std::chrono::steady_clock::now();
    while (begun_.draft->is_being_written()) {
      if (stop_watching_ || std::chrono::steady_clock::now() - start > state_->timeout()) return;
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
    commit();
  }

  void commit() {
    if (const auto draft = std::move(begun_.draft)) draft->commit();
  }

  std::shared_ptr<StateAccess> state_;
  std::string call_;
  BegunSave begun_;
  std::vector<std::byte> copy_;
  std::atomic<bool> stop_watching_ = false;
  std::shared_future<void> written_;
  std::future<void> committed_;
};

}  // namespace zerocore::detail::checkpoint
