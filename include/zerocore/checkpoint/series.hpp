#pragma once

#include <algorithm>
#include <cstdint>
#include <exception>
#include <filesystem>
#include <optional>
#include <span>
#include <system_error>
#include <tuple>
#include <utility>
#include <vector>

#include <zerocore/checkpoint/folder.hpp>
#include <zerocore/checkpoint/results.hpp>
#include <zerocore/numeric/scalars.hpp>

// Checkpoints that stand side by side, each in a folder of its own under one root.

namespace zerocore::detail::checkpoint {

struct Found {
  CheckpointInfo info;
  std::int64_t stamp = max_tally;  ///< One whose age is not known may be the newest.
  std::exception_ptr doubt{};      ///< Set if it may well be sound, so that nothing may be decided without it.
};

inline void verify_files(Disk& disk, const Path& folder, const Index& index) {
  std::vector<std::byte> buffer(to_size(16 * block_bytes));
  for (std::int64_t rank = 0; rank < std::ssize(index.file_bytes); ++rank) {
    StateReader reader(disk, folder, index.stamp);
    for (const Tensor& tensor : reader.tensors(rank)) {
      for (std::int64_t at = 0; at < tensor.bytes(); at += std::ssize(buffer)) {
        reader.read(rank, tensor, at, std::span(buffer).first(std::min(buffer.size(), to_size(tensor.bytes() - at))));
      }
    }
  }
}

/// Nothing if no save has touched the folder.
inline std::optional<Found> examine(Disk& disk, const Path& folder, bool verify) {
  std::error_code error;
  const bool has_index = std::filesystem::exists(std::filesystem::symlink_status(folder / index_name, error));
  const bool is_the_systems = folder.filename() == "lost+found" || folder.filename().string().starts_with('.');
  if (error == std::errc::not_a_directory || (is_the_systems && error == std::errc::permission_denied))
    return std::nullopt;
  Found found{{folder}};
  const auto note = [&](CheckpointState state) { found.info = {folder, state, current_error()}; };
  try {
    std::optional<std::int64_t> latest;
    for (const Path& path : list_folder(folder)) latest = std::max(latest, stamp_in_name(path));
    found.stamp = latest.value_or(found.stamp);
    if (!has_index && (!error || error == std::errc::no_such_file_or_directory)) {
      found.info = {folder, CheckpointState::unfinished, text(folder, " has no ", index_name)};
      return latest ? std::optional(found) : std::nullopt;
    }
    const Index index = read_index(disk, folder);
    found.stamp = index.stamp;
    check_file_sizes(disk, folder, index.stamp, index.file_bytes);
    if (verify) verify_files(disk, folder, index);
  } catch (const NewerVersion&) {
    note(CheckpointState::newer_format);
    found.doubt = std::current_exception();
  } catch (const IoError& refusal) {
    note(refusal.is_absence() ? CheckpointState::damaged : CheckpointState::unreadable);
    if (has_index && !refusal.is_absence()) found.doubt = std::current_exception();
  } catch (const CheckpointError&) {
    note(CheckpointState::damaged);
  }
  return found;
}

/// Newest first.
inline std::vector<Found> examine_all(Disk& disk, const std::vector<Path>& folders, bool verify) {
  std::vector<Found> all;
  for (const Path& folder : folders) {
    const std::optional<FileIdentity> index = identity_of(folder / index_name);
    std::optional<Found> found = examine(disk, folder, verify);
    if (identity_of(folder / index_name) != index) found = examine(disk, folder, verify);  // it was replaced meanwhile
    if (found) all.push_back(*std::move(found));
  }
  std::sort(all.begin(), all.end(), [](const Found& a, const Found& b) {
    return std::tie(b.stamp, b.info.folder) < std::tie(a.stamp, a.info.folder);
  });
  return all;
}

inline std::vector<Found> examine_root(Disk& disk, const Path& root, bool verify) {
  std::vector<Path> folders = list_folder(root);
  folders.push_back(root);
  return examine_all(disk, folders, verify);
}

inline std::vector<CheckpointInfo> list_checkpoints(Disk& disk, const Path& root, bool verify) {
  std::vector<CheckpointInfo> all;
  for (Found& found : examine_root(disk, root, verify)) all.push_back(std::move(found.info));
  return all;
}

inline void require_no_doubt(const std::vector<Found>& all) {
  for (const Found& found : all) {
    if (found.doubt) std::rethrow_exception(found.doubt);
  }
}

[[noreturn]] inline void refuse_to_start_afresh(const Path& root, const CheckpointInfo& newest) {
  refuse(root, "holds no checkpoint that can be loaded. The newest is ", to_string(newest.state), ": ", newest.problem,
         ". Repair it, or move it away to start from nothing");
}

/// A checkpoint that has lost its index looks the same as a save that never ended.
inline void warn_of_fresh_start(const CheckpointInfo& unfinished) {
  warn("there is no checkpoint to resume from, only a save that has not finished: " + unfinished.problem);
}

inline std::optional<Path> newest(Disk& disk, const Path& root) {
  std::vector<Found> all = examine_root(disk, root, false);
  require_no_doubt(all);
  if (all.empty()) return std::nullopt;
  const CheckpointInfo first = all.front().info;
  std::erase_if(all, [](const Found& found) { return found.info.state == CheckpointState::unfinished; });
  if (all.empty()) {
    warn_of_fresh_start(first);
    return std::nullopt;
  }
  const auto good =
      std::ranges::find(all, CheckpointState::complete, [](const Found& found) { return found.info.state; });
  if (good == all.end()) refuse_to_start_afresh(root, all.front().info);
  for (const Found& bad : std::span(all.begin(), good)) {
    warn(text("passing over ", bad.info.folder, " for the older checkpoint ", good->info.folder, ": ",
              bad.info.problem));
  }
  return good->info.folder;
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

/// The checkpoint with the stamp `spared` stays too. Newer ones are not known to load.
inline void keep_last(Disk& disk, const Path& root, std::int64_t count, std::optional<std::int64_t> spared = {}) {
  if (count < 1) fail<UsageError>("keep_last_checkpoints must keep at least 1 checkpoint, not ", count);
  // A link such as `latest` would make one checkpoint count twice.
  std::vector<Path> folders = list_folder(root);
  std::erase_if(folders, [](const Path& path) {
    std::error_code gone;
    return !std::filesystem::is_directory(std::filesystem::symlink_status(path, gone));
  });

  std::vector<Found> complete = examine_all(disk, folders, false);
  require_no_doubt(complete);
  std::erase_if(complete, [](const Found& found) { return found.info.state != CheckpointState::complete; });
  if (complete.empty()) return;
  for (auto i = static_cast<std::size_t>(count); i < complete.size(); ++i) {
    if (complete[i].stamp != spared) remove_checkpoint(disk, complete[i].info.folder);
  }
  for (const Path& folder : folders) {
    if (is_abandoned(folder, complete.front().stamp)) remove_checkpoint(disk, folder);
  }
}

}  // namespace zerocore::detail::checkpoint
