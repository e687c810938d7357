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
#include <zerocore/checkpoint/save.ipp>

namespace zerocore::detail::checkpoint {

/// Writes a copy of a rank's state on a thread of its own. The threads never communicate: rank 0 sees in the folder
/// when the others are done, so the checkpoint is committed even if no one is waiting for it.
class RunningSave final : public PendingSave {
 public:
  RunningSave(std::shared_ptr<Core> core, Disk& disk, const Path& folder, const SaveOptions& options)
      : core_(std::move(core)), call_(call_name("save_in_background", folder, describe(options))) {
    require_savable(core_->policies());
    core_->collectively(call_, Purpose::save, [&] {
      StateContents contents(*core_, options);
      std::error_code error;
      const Path fixed = std::filesystem::absolute(folder, error);  // the program may change directory meanwhile
      begun_ = begin_save(*core_, disk, error ? folder : fixed, contents);
      core_->peers().together("copy its shards", [&] { copy(contents); });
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
      warn(text(call_, " failed on rank ", core_->peers().rank(), ", and nothing waited for it: ", current_error()));
    }
  }

  void rendezvous() override {
    core_->collectively("the wait() for " + call_, Purpose::other, [] {});
  }

  void conclude() override {
    core_->proceed("the wait() for " + call_, [&] {
      Peers& peers = core_->peers();
      try {
        peers.together("write its shards", [&] { written_.get(); });
      } catch (const CheckpointError&) {
        stop_watching_ = true;
        throw;
      }
      stop_watching_ = true;
      peers.together("commit the checkpoint", [&] {
        if (committed_.valid()) committed_.get();
        commit();
      });
      if (core_->progress().history.resumed_from == resumed_from_) core_->progress().history.resumed_from = -1;
    });
  }

 private:
  void copy(StateContents& contents) {
    try {
      copy_.reserve(to_size(begun_.writer->file_bytes()));
    } catch (const std::bad_alloc&) {
      throw core_->host_shortage(begun_.writer->file_bytes(), "the copy that " + call_ + " writes");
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
      if (stop_watching_ || std::chrono::steady_clock::now() - start > core_->settings().timeout) return;
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
    commit();
  }

  void commit() {
    if (const auto draft = std::move(begun_.draft)) draft->commit();
  }

  std::shared_ptr<Core> core_;
  std::string call_;
  std::int64_t resumed_from_ = core_->progress().history.resumed_from;
  BegunSave begun_;
  std::vector<std::byte> copy_;
  std::atomic<bool> stop_watching_ = false;
  std::shared_future<void> written_;
  std::future<void> committed_;
};

ZEROCORE_DETAIL_CHECKPOINTS std::unique_ptr<PendingSave> save_in_background(Core& core, Disk& disk, const Path& folder,
                                                                            const SaveOptions& options) {
  return std::make_unique<RunningSave>(core.shared_from_this(), disk, folder, options);
}

}  // namespace zerocore::detail::checkpoint
