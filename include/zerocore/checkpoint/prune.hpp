// Removes a checkpoint only once enough later ones of its own run have been read, and found whole.
#pragma once

#include <algorithm>
#include <cstdint>
#include <exception>
#include <filesystem>
#include <optional>
#include <string>
#include <system_error>
#include <vector>

#include <zerocore/checkpoint/own_state.hpp>
#include <zerocore/checkpoint/series.hpp>

namespace zerocore::detail::checkpoint {

/// Whether a checkpoint is among those that led to some state, or is that state.
inline bool leads_to(const Found& found, const Lineage& lineage) {
  return std::ranges::any_of(lineage, [&](const Ancestor& ancestor) {
    return ancestor.run == found.lineage.back().run && found.stamp <= ancestor.stamp;
  });
}

/// Removes the checkpoint with this stamp, or without one what is unfinished. It does nothing if a save has come since.
/// The index is first unpublished, so that a crash leaves only what looks unfinished. The user's own files stay.
inline void remove_checkpoint(Disk& disk, const Path& folder, std::optional<std::int64_t> stamp) {
  try {
    const FolderLock lock(disk, folder);
    if (!lock.held() ||
        (stamp ? read_index(disk, folder).stamp != stamp : identity_of(folder / index_name).has_value()))
      return;
    if (stamp) rename_file(disk, folder / index_name, folder / unpublished_index_name(*stamp));
    sync_folder(disk, folder);
    remove_state_files(disk, folder, std::nullopt);
    if (list_folder(folder).empty()) remove_if_present(disk, folder);
  } catch (const IoError& error) {
    if (!error.is_absence()) throw;  // another process was faster
  }
}

/// Whether this process's files of a checkpoint are whole. One that cannot be read is not known to be.
inline bool is_whole(Disk& disk, const Path& folder, std::int64_t first = 0, std::int64_t stride = 1) {
  try {
    verify_files(disk, folder, read_index(disk, folder), first, stride);
    return true;
  } catch (const CheckpointError&) {
    return false;
  }
}

/// With a `history`, it looks only at the checkpoints that led to that optimizer's state.
inline void keep_last(Disk& disk, const Path& root, std::int64_t count, const RunHistory* history,
                      FunctionRef<bool(const Path&)> verify) {
  if (count < 1) fail<UsageError>("keep_last_checkpoints must keep at least 1 checkpoint, not ", count);
  // A link such as `latest` would make one checkpoint count twice.
  std::vector<Path> folders = list_folder(root);
  std::erase_if(folders, [](const Path& path) {
    std::error_code gone;
    return !std::filesystem::is_directory(std::filesystem::symlink_status(path, gone));
  });
  const std::vector<Found> all = examine_all(disk, folders, false);
  require_no_doubt(all);
  Lineage own = history != nullptr ? history->earlier_runs : Lineage();
  if (history != nullptr) own.push_back({history->run, max_tally});

  struct Kept {
    const Found* found;
    std::optional<bool> whole{};
  };
  std::vector<Kept> kept;  // newest first
  for (const Found& found : all) {
    if (found.info.state == CheckpointState::unfinished && !kept.empty())
      remove_checkpoint(disk, found.info.folder, std::nullopt);
    if (found.info.state != CheckpointState::complete || (history != nullptr && !leads_to(found, own))) continue;
    // Reading comes last, and only if there may be enough. A copy of a checkpoint is not a later one.
    const auto may_replace = [&](const Kept& later) {
      return later.whole != false && later.found->stamp > found.stamp && leads_to(found, later.found->lineage);
    };
    std::int64_t missing = count;
    if (std::ranges::count_if(kept, may_replace) >= count &&
        (history == nullptr || history->resumed_from != found.stamp)) {
      for (Kept& later : kept) {
        if (missing == 0 || !may_replace(later)) continue;
        if (!later.whole) later.whole = verify(later.found->info.folder);
        if (*later.whole) --missing;
      }
    }
    missing == 0 ? remove_checkpoint(disk, found.info.folder, found.stamp) : kept.push_back({&found});
  }
}

/// Rank 0 prunes, and names each checkpoint that it needs verified. All ranks read their shares of its files.
inline void keep_last(Core& core, Disk& disk, const Path& root, std::int64_t count) {
  core.collectively(call_name("keep_last_checkpoints", root, text(", ", count)), Purpose::other, [&] {
    Peers& peers = core.peers();
    const Awaiting awaiting{"verify the newest checkpoints"};
    const auto verify = [&](const Path& folder) {
      return std::ranges::min(
                 peers.all_gather_one<int>(is_whole(disk, folder, peers.rank(), peers.size()), awaiting)) != 0;
    };
    std::exception_ptr failure;
    try {
      if (peers.rank() == 0)
        keep_last(disk, root, count, &core.progress().history,
                  [&](const Path& folder) { return verify(peers.broadcast(folder.string(), awaiting)); });
    } catch (const CommError&) {
      throw;
    } catch (...) {
      failure = std::current_exception();
    }
    for (std::string folder; !(folder = peers.broadcast({}, awaiting)).empty();) verify(folder);
    peers.together("remove old checkpoints", [&] {
      if (failure) std::rethrow_exception(failure);
    });
  });
}

}  // namespace zerocore::detail::checkpoint
