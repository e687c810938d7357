#pragma once

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include <zerocore/checkpoint/file.hpp>
#include <zerocore/checkpoint/index.hpp>
#include <zerocore/checkpoint/state_file.hpp>

// How a folder passes from one whole checkpoint to the next. Each save's files have names of their own, and only
// the renaming of the index decides which of them count.

namespace zerocore::detail::checkpoint {

inline std::string unpublished_index_name(std::int64_t stamp) {
  return "state-" + std::to_string(stamp) + "-index.partial";
}

/// The stamp of the save that made a file of this name. Nothing for any other name, and such files are never removed.
inline std::optional<std::int64_t> stamp_in_name(const Path& path) {
  const std::string name = path.filename().string();
  if (!name.starts_with("state-")) return std::nullopt;
  const char* end = name.data() + name.size();
  StateFileId id;
  const char* dash = std::from_chars(name.data() + std::string_view("state-").size(), end, id.stamp).ptr;
  if (dash == end || id.stamp < 0 || id.stamp > max_tally) return std::nullopt;
  std::from_chars(dash + 1, end, id.rank);
  const bool ours = name == id.name() || name == id.unpublished_name() || name == unpublished_index_name(id.stamp);
  return ours ? std::optional(id.stamp) : std::nullopt;
}

/// Removes the files of every save but `kept`. An unpublished index goes last: without it, what a crash left would pass
/// for a checkpoint that has lost its index.
inline void remove_state_files(Disk& disk, const Path& folder, std::optional<std::int64_t> kept) {
  std::vector<Path> last;
  for (const Path& path : list_folder(folder)) {
    const auto stamp = stamp_in_name(path);
    if (!stamp || stamp == kept) continue;
    path.filename() == unpublished_index_name(*stamp) ? last.push_back(path) : remove_if_present(disk, path);
  }
  if (!last.empty()) sync_folder(disk, folder);
  for (const Path& path : last) remove_if_present(disk, path);
}

/// Throws unless the file is there, at that size.
inline void check_file_size(Disk& disk, const Path& folder, StateFileId id, std::int64_t expected) {
  const File file(disk, folder / id.name(), O_RDONLY);
  if (const std::int64_t bytes = file.size(); bytes != expected) {
    refuse(file.path(), bytes < expected ? "is truncated" : "is damaged", ": it has ", bytes, " bytes of ", expected);
  }
}

inline void check_file_sizes(Disk& disk, const Path& folder, std::int64_t stamp,
                             const std::vector<std::int64_t>& sizes) {
  StateFileId id{stamp, 0};
  for (const std::int64_t size : sizes) {
    check_file_size(disk, folder, id, size);
    ++id.rank;
  }
}

/// Keeps other saves, and pruning, out of a folder.
class FolderLock {
 public:
  FolderLock(Disk& disk, const Path& folder)
      : folder_(disk, folder, O_RDONLY | O_DIRECTORY), held_(folder_.try_lock()) {}
  /// Closing alone would leave the lock with any child that the process has forked since.
  ~FolderLock() { folder_.unlock(); }

  [[nodiscard]] bool held() const { return held_; }

 private:
  File folder_;
  bool held_;
};

/// One rank's hold on a folder while all ranks save into it. Unless committed, it takes their files away again.
class Draft {
 public:
  /// The stamp is the time, but always later than `after` and than every save into this folder: clocks get set back.
  Draft(Disk& disk, Path folder, std::int64_t after)
      : disk_(disk), folder_(created(disk, std::move(folder))), lock_(disk, folder_) {
    if (!lock_.held()) refuse(folder_, "is being written by another save: wait for that one, or use another folder");
    stamp_ = std::max(after + 1, stamp_now());
    for (const Path& path : list_folder(folder_)) stamp_ = std::max(stamp_, stamp_in_name(path).value_or(0) + 1);
    if (stamp_ > max_tally) refuse(folder_, "cannot take a checkpoint: the stamp ", stamp_, " is too large");
    sweep();
  }
  ~Draft() {
    index_file_.reset();
    if (!committed_) sweep();
  }

  [[nodiscard]] std::int64_t stamp() const { return stamp_; }
  /// The stamp of the checkpoint that it would replace, if that has a sound index.
  [[nodiscard]] std::optional<std::int64_t> replaced() const { return replaced_; }

  /// Marks the folder as holding an unfinished save, before any rank writes to it.
  void begin() {
    index_file_.emplace(disk_, folder_ / unpublished_index_name(stamp_), O_WRONLY | O_CREAT | O_TRUNC);
    sync_folder(disk_, folder_);
  }

  /// Gives the index that `commit` will write, so that one past the limits is refused before any data is written.
  void describe(Index index, std::vector<std::int64_t> file_bytes) {
    index.stamp = index.lineage.back().stamp = stamp_;
    index.file_bytes = file_bytes_ = std::move(file_bytes);
    index_ = encode_index(folder_ / index_name, index);
  }

  /// Whether some rank has neither published its file nor given up. It does not look for the final names, since NFS
  /// would remember not having found them.
  [[nodiscard]] bool is_being_written() {
    std::error_code left_to_commit;
    for (; ranks_done_ < std::ssize(file_bytes_); ++ranks_done_) {
      if (std::filesystem::exists(folder_ / StateFileId{stamp_, ranks_done_}.unpublished_name(), left_to_commit))
        return true;
    }
    return false;
  }

  /// Makes this save, whose state files must all be published, the folder's checkpoint.
  void commit() {
    try {
      check_file_sizes(disk_, folder_, stamp_, file_bytes_);
    } catch (const IoError& error) {
      if (!error.is_absence()) throw;
      fail<CheckpointError>(error.what(), ". All ranks must save to one folder, on a file system that they share");
    }
    sync_folder(disk_, folder_);
    index_file_->write(0, text_bytes(index_));
    index_file_->sync();
    rename_file(disk_, index_file_->path(), folder_ / index_name);
    sync_folder(disk_, folder_);
    committed_ = true;
    try {
      remove_state_files(disk_, folder_, stamp_);
    } catch (const CheckpointError&) {
      // The save has succeeded, and the next one removes what is left.
    }
  }

 private:
  static Path created(Disk& disk, Path folder) {
    make_folders(disk, folder);
    return folder;
  }

  /// Frees the space of unfinished saves, if it is certain which they are.
  void sweep() noexcept {
    try {
      // An index that was renamed but not synced could give way to the one before it, whose files would be gone.
      sync_folder(disk_, folder_);
      replaced_.reset();
      if (std::filesystem::exists(folder_ / index_name)) replaced_ = read_index(disk_, folder_).stamp;
      remove_state_files(disk_, folder_, replaced_);
    } catch (const std::exception&) {
      // Leftovers only take space.
    }
  }

  Disk& disk_;
  Path folder_;
  FolderLock lock_;
  std::int64_t stamp_ = 0;
  std::optional<std::int64_t> replaced_;
  std::vector<std::int64_t> file_bytes_;
  std::string index_;
  std::optional<File> index_file_;
  std::int64_t ranks_done_ = 0;
  bool committed_ = false;
};

}  // namespace zerocore::detail::checkpoint
