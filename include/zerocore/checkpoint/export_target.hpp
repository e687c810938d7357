#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <filesystem>
#include <iomanip>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include <zerocore/checkpoint/weight_files.hpp>
#include <zerocore/deadline.hpp>

namespace zerocore::detail::checkpoint {

/// Where an export goes: one file NAME, or a set whose index is NAME.index.json. A reader takes either for the model,
/// so an export replaces both.
///
/// Files are written under names of this export's own, and renamed at the end. A lock file makes exports to one NAME
/// take turns. On a file system without locks, the one that began later removes the other's files, and the other fails.
class ExportTarget {
 public:
  ExportTarget(Disk& disk, Path path, Seconds limit) : disk_(disk), path_(std::move(path)), single_(path_) {
    if (is_set()) single_ = path_.parent_path() / path_.stem().stem();
    claim_ = hidden(token_ + "-0.partial");
    make_folders(disk_, folder());
    if (!poll_until(limit, [&] { return try_lock(); })) refuse(path_, "is being written by another export");
    const File claim(disk_, claim_, O_WRONLY | O_CREAT | O_EXCL);
    remove_matching(hidden("").filename().string(), ".partial", {claim_});
  }
  ExportTarget(const ExportTarget&) = delete;
  ExportTarget& operator=(const ExportTarget&) = delete;

  ~ExportTarget() {
    for (const auto& [temporary, path] : unpublished_) disk_.remove(temporary);
    disk_.remove(claim_);
    disk_.remove(lock_->path());
    lock_->unlock();
  }

  [[nodiscard]] bool is_set() const { return is_weight_index(path_); }

  /// model.safetensors.index.json has parts like model-00001-of-00003.safetensors.
  [[nodiscard]] Path part_path(std::size_t part, std::size_t parts) const {
    if (!is_set()) return path_;
    return path_.parent_path() /
           text(stem(), '-', std::setfill('0'), std::setw(5), part + 1, "-of-", std::setw(5), parts, ".safetensors");
  }

  /// The name to write a file under. A set's index must be the last.
  const Path& temporary_for(const Path& path) {
    return unpublished_.emplace_back(hidden(text(token_, '-', unpublished_.size() + 1, ".partial")), path).first;
  }

  /// A set's files cannot be replaced at once. Its index goes first and returns last, so that a crash in between
  /// leaves no set, rather than a mixture of two.
  void publish() {
    std::vector<Path> published;
    bool intact = identity_of(claim_).has_value();
    for (const auto& [temporary, path] : unpublished_) {
      intact = intact && identity_of(temporary);
      published.push_back(path);
    }
    if (!intact) refuse(path_, "was taken over by another export");
    const Path index = Path(single_) += weight_index_suffix;
    if (is_set()) remove_durably(index);
    for (const auto& [temporary, path] : unpublished_) {
      if (path == index) sync_folder(disk_, folder());
      rename_file(disk_, temporary, path);
    }
    unpublished_.clear();
    sync_folder(disk_, folder());
    const bool had_set = is_set() || identity_of(index);
    remove_durably(is_set() ? single_ : index);
    if (had_set) remove_matching(stem() + '-', ".safetensors", published);
  }

 private:
  [[nodiscard]] Path folder() const { return folder_of(path_); }
  [[nodiscard]] std::string stem() const {
    return (single_.extension() == ".safetensors" ? single_.stem() : single_.filename()).string();
  }
  [[nodiscard]] Path hidden(const std::string& ending) const {
    return path_.parent_path() / ("." + single_.filename().string() + "." + ending);
  }

  /// Its last holder removes the file, so a lock counts only if its file still has the name.
  bool try_lock() {
    lock_.emplace(disk_, hidden("lock"), O_WRONLY | O_CREAT);
    return lock_->try_lock() && identity_of(lock_->path()) == lock_->identity();
  }

  void remove_durably(const Path& path) {
    std::error_code absent;
    const auto status = std::filesystem::symlink_status(path, absent);
    if (!std::filesystem::exists(status) || std::filesystem::is_directory(status)) return;
    remove_if_present(disk_, path);
    sync_folder(disk_, folder());
  }

  /// Removes the files whose names have only a number like 12-3 or 00001-of-00003 between these two.
  void remove_matching(std::string_view opened, std::string_view ending, const std::vector<Path>& kept) {
    for (const Path& path : list_folder(folder())) {
      const std::string name = path.filename().string();
      if (name.size() <= opened.size() + ending.size() || !name.starts_with(opened) || !name.ends_with(ending))
        continue;
      std::string middle = name.substr(opened.size(), name.size() - opened.size() - ending.size());
      std::erase_if(middle, [](char c) { return c >= '0' && c <= '9'; });
      const bool is_kept =
          std::ranges::count(kept, path.filename(), [](const Path& own) { return own.filename(); }) > 0;
      if (middle == (ending == ".partial" ? "-" : "-of-") && !is_kept) disk_.remove(path);
    }
  }

  Disk& disk_;
  Path path_;
  Path single_;
  std::string token_ = text(std::chrono::system_clock::now().time_since_epoch().count(), ::getpid());
  Path claim_;  ///< Made before it removes others' files, so that of two exports at most one survives.
  std::optional<File> lock_;
  std::vector<std::pair<Path, Path>> unpublished_;
};

}  // namespace zerocore::detail::checkpoint
