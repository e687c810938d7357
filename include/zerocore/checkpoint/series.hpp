#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <system_error>
#include <utility>
#include <vector>

#include <zerocore/checkpoint/folder.hpp>

// Checkpoints that stand side by side, each in a folder of its own under one root.

namespace zerocore::detail::checkpoint {

/// The stamp of the folder's checkpoint, if its index is sound and its files are all there in full.
inline std::optional<std::int64_t> stamp_if_complete(Disk& disk, const Path& folder) {
  std::error_code unreadable;  // as lost+found is, at the root of a volume
  if (!std::filesystem::exists(folder / index_name, unreadable) &&
      (!unreadable || unreadable == std::errc::permission_denied)) {
    return std::nullopt;
  }
  try {
    const Index index = read_index(disk, folder);
    check_file_sizes(disk, folder, index.stamp, index.file_bytes);
    return index.stamp;
  } catch (const NewerVersion&) {
    throw;
  } catch (const IoError& error) {
    if (!error.is_absence()) throw;
  } catch (const CheckpointError&) {
    // Damaged, so not complete.
  }
  return std::nullopt;
}

/// The complete checkpoints among `folders` with their stamps, newest first.
inline std::vector<std::pair<std::int64_t, Path>> complete_checkpoints(Disk& disk, const std::vector<Path>& folders) {
  std::vector<std::pair<std::int64_t, Path>> found;
  for (const Path& folder : folders) {
    if (const auto stamp = stamp_if_complete(disk, folder)) found.emplace_back(*stamp, folder);
  }
  std::sort(found.begin(), found.end(), std::greater());
  return found;
}

inline std::optional<Path> newest(Disk& disk, const Path& root) {
  std::vector<Path> folders = list_folder(root);
  folders.push_back(root);
  const auto found = complete_checkpoints(disk, folders);
  return found.empty() ? std::nullopt : std::optional(found.front().second);
}

/// The index goes first, so that a crash leaves no checkpoint with files missing. The user's own files stay.
inline void remove_checkpoint(Disk& disk, const Path& folder) {
  try {
    const FolderLock lock(disk, folder);
    if (!lock.held()) return;
    remove_if_present(disk, folder / index_name);
    sync_folder(disk, folder);
    remove_state_files(disk, folder, std::nullopt);
    if (list_folder(folder).empty()) remove_if_present(disk, folder);
  } catch (const IoError& error) {
    if (!error.is_absence()) throw;  // another rank was faster
  }
}

/// Whether the folder holds only what saves from before `stamp` left unfinished. A later one may still be running.
inline bool is_abandoned(const Path& folder, std::int64_t stamp) {
  if (::access(folder.c_str(), R_OK) != 0) return false;
  bool any = false;
  for (const Path& path : list_folder(folder)) {
    const auto own = stamp_in_name(path);
    if (path.filename() == index_name || own >= stamp) return false;
    any = any || own.has_value();
  }
  return any;
}

inline void keep_last(Disk& disk, const Path& root, std::int64_t count) {
  if (count < 1) throw UsageError(text("keep_last_checkpoints must keep at least 1 checkpoint, not ", count));
  // A link such as `latest` would make one checkpoint count twice.
  std::vector<Path> folders = list_folder(root);
  std::erase_if(folders, [](const Path& path) {
    std::error_code gone;
    return !std::filesystem::is_directory(std::filesystem::symlink_status(path, gone));
  });

  const auto complete = complete_checkpoints(disk, folders);
  if (complete.empty()) return;
  for (auto i = static_cast<std::size_t>(count); i < complete.size(); ++i) remove_checkpoint(disk, complete[i].second);
  for (const Path& folder : folders) {
    if (is_abandoned(folder, complete.front().first)) remove_checkpoint(disk, folder);
  }
}

}  // namespace zerocore::detail::checkpoint
