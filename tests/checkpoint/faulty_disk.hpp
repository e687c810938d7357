#pragma once

#include <cerrno>
#include <chrono>
#include <cstddef>
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include <zerocore/checkpoint/file.hpp>

#include "checkpoint/files.hpp"

namespace checkpoint_test {

namespace ck = zerocore::detail::checkpoint;

/// Fails one call that changes the disk, and knows what a power cut would leave under `root`: of a file, what was
/// synced; of a folder, what was synced and any of the changes since.
class FaultyDisk : public ck::Disk {
 public:
  enum class Fault {
    once,   ///< that call fails, as on a full disk
    death,  ///< so do all later ones, as if the process had been killed
  };

  FaultyDisk(fs::path root, int failing_call, Fault fault)
      : root_(std::move(root)), calls_left_(failing_call), fault_(fault) {
    for (const auto& entry : fs::recursive_directory_iterator(root_)) {
      const bool is_folder = entry.is_directory();
      names_[entry.path()] = std::make_shared<Node>(Node{is_folder, is_folder ? "" : read_file(entry.path())});
    }
    durable_ = names_;
  }

  [[nodiscard]] bool failed() const { return calls_left_ < 0; }

  /// As for a process that has been started again, on a machine that has stayed up.
  void fail_again_at(int call) { calls_left_ = call; }

  /// How many different things a power cut could leave now.
  [[nodiscard]] std::size_t outcomes() const { return std::size_t{1} << unsynced_.size(); }

  void write_outcome(std::size_t outcome, const fs::path& target) const {
    Names names = durable_;
    for (std::size_t i = 0; i < unsynced_.size(); ++i) {
      if ((outcome >> i & 1) != 0) apply(unsynced_[i], names);
    }
    for (const auto& [path, node] : names) {
      const fs::path copy = target / path.lexically_relative(root_);
      if (!node || !fs::is_directory(copy.parent_path())) continue;
      node->is_folder ? void(fs::create_directory(copy)) : write_file(copy, node->synced);
    }
  }

  int open(const fs::path& path, int flags) override {
    const std::lock_guard lock(mutex_);
    if ((flags & O_CREAT) != 0) {
      if (fails()) return -1;
      record({{path, std::make_shared<Node>()}});
    }
    const int file = Disk::open(path, flags);
    if (file >= 0) paths_[file] = path;
    return file;
  }

  /// The write before the fault is cut short, as it is when a disk fills.
  ssize_t write(int file, ck::Bytes from, off_t at) override {
    const std::lock_guard lock(mutex_);
    return fails() ? -1 : Disk::write(file, calls_left_ == 0 ? from.first((from.size() + 1) / 2) : from, at);
  }

  int sync(int file) override {
    const std::lock_guard lock(mutex_);
    if (fails()) return -1;
    const fs::path& path = paths_.at(file);
    if (!fs::is_directory(path)) {
      if (const auto& node = names_[path]) node->synced = read_file(path);
      return 0;
    }
    std::erase_if(unsynced_, [&](const Names& change) {
      const bool here = change.begin()->first.parent_path() == path;
      if (here) apply(change, durable_);
      return here;
    });
    return 0;
  }

  int rename(const fs::path& from, const fs::path& to) override {
    const std::lock_guard lock(mutex_);
    if (fails() || Disk::rename(from, to) != 0) return -1;
    return record({{from, nullptr}, {to, names_.at(from)}});
  }

  int remove(const fs::path& path) override {
    const std::lock_guard lock(mutex_);
    if (fails() || Disk::remove(path) != 0) return -1;
    return record({{path, nullptr}});
  }

  int make_folder(const fs::path& path) override {
    const std::lock_guard lock(mutex_);
    if (fails() || Disk::make_folder(path) != 0) return -1;
    return record({{path, std::make_shared<Node>(Node{true, ""})}});
  }

 private:
  struct Node {
    bool is_folder = false;
    std::string synced;
  };
  using Names = std::map<fs::path, std::shared_ptr<Node>>;  ///< null for a name that was removed

  static void apply(const Names& change, Names& names) {
    for (const auto& [path, node] : change) names[path] = node;
  }

  int record(Names change) {
    apply(change, names_);
    unsynced_.push_back(std::move(change));
    return 0;
  }

  bool fails() {
    --calls_left_;
    errno = ENOSPC;
    return fault_ == Fault::once ? calls_left_ == -1 : calls_left_ < 0;
  }

  fs::path root_;
  int calls_left_;
  Fault fault_;
  std::mutex mutex_;
  std::map<int, fs::path> paths_;
  Names names_;
  Names durable_;
  std::vector<Names> unsynced_;
};

/// No write happens until it is let go.
struct HeldDisk : ck::Disk {
  std::promise<void> let_go;
  std::shared_future<void> going = let_go.get_future().share();

  ssize_t write(int file, ck::Bytes from, off_t at) override {
    CHECK(going.wait_for(std::chrono::seconds(60)) == std::future_status::ready);
    return Disk::write(file, from, at);
  }
  int sync(int) override { return 0; }
};

}  // namespace checkpoint_test
