#pragma once

#include <algorithm>
#include <cstdint>
#include <exception>
#include <filesystem>
#include <optional>
#include <set>
#include <span>
#include <string_view>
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
  Lineage lineage{};               ///< Empty unless its index is sound.
};

/// Checks the files of every `stride`-th rank from `first` on: each checksum, and that the masters are finite.
inline void verify_files(Disk& disk, const Path& folder, const Index& index, std::int64_t first = 0,
                         std::int64_t stride = 1) {
  const auto is_master = [&](const Tensor& tensor) {
    constexpr std::string_view prefix = "weight/";
    if (!tensor.name.starts_with(prefix) || tensor.dtype != "F32") return false;
    const auto saved =
        std::ranges::lower_bound(index.parameters, tensor.name.substr(prefix.size()), {}, &SavedParameter::name);
    return saved != index.parameters.end() && saved->trainable;
  };
  std::vector<float> buffer(to_size(4 * block_bytes));
  const std::span<std::byte> room = std::as_writable_bytes(std::span(buffer));
  for (std::int64_t rank = first; rank < std::ssize(index.file_bytes); rank += stride) {
    StateReader reader(disk, folder, index.stamp);
    for (const Tensor& tensor : reader.tensors(rank)) {
      for (std::int64_t at = 0; at < tensor.bytes(); at += std::ssize(room)) {
        const std::size_t bytes = std::min(room.size(), to_size(tensor.bytes() - at));
        reader.read(rank, tensor, at, room.first(bytes));
        if (is_master(tensor) && find_non_finite(std::span(buffer).first(bytes / 4)) < bytes / 4)
          refuse(folder, "cannot be resumed from: ", Quoted{tensor.name}, " is not finite");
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
    std::optional<std::int64_t> latest_unfinished;
    for (const Path& path : list_folder(folder)) {
      latest = std::max(latest, stamp_in_name(path));
      if (path.extension() == ".partial") latest_unfinished = std::max(latest_unfinished, stamp_in_name(path));
    }
    found.stamp = latest.value_or(found.stamp);
    if (!has_index && (!error || error == std::errc::no_such_file_or_directory)) {
      if (!latest) return std::nullopt;
      if (latest != latest_unfinished) refuse(folder, "has lost its ", index_name);
      found.info = {folder, CheckpointState::unfinished, text(folder, " has no ", index_name)};
      return found;
    }
    const Index index = read_index(disk, folder);
    found.stamp = index.stamp;
    found.lineage = index.lineage;
    check_file_sizes(disk, folder, index.stamp, index.file_bytes);
    if (verify) verify_files(disk, folder, index);
  } catch (const NewerVersion&) {
    note(CheckpointState::newer_format);
    found.doubt = std::current_exception();
  } catch (const IoError& refusal) {
    if (refusal.is_exhaustion()) throw;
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

/// It changes whenever a checkpoint comes or goes.
inline std::set<std::pair<Path, FileIdentity>> indexes_in(const Path& root) {
  std::set<std::pair<Path, FileIdentity>> indexes;
  std::vector<Path> folders = list_folder(root);
  folders.push_back(root);
  for (const Path& folder : folders) {
    if (const auto index = identity_of(folder / index_name)) indexes.emplace(folder, *index);
  }
  return indexes;
}

/// How often to look again while another process saves and prunes.
inline constexpr int most_looks = 100;

inline std::vector<Found> examine_root(Disk& disk, const Path& root, bool verify) {
  for (int looks = 1;; ++looks) {
    const auto before = indexes_in(root);
    std::vector<Path> folders = list_folder(root);
    folders.push_back(root);
    std::vector<Found> all = examine_all(disk, folders, verify);
    if (verify || looks == most_looks || indexes_in(root) == before) return all;
  }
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

}  // namespace zerocore::detail::checkpoint
