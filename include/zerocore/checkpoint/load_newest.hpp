#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include <zerocore/checkpoint/load.hpp>
#include <zerocore/checkpoint/series.hpp>

namespace zerocore::detail::checkpoint {

/// On all ranks. Rank 0 alone looks, so that all agree and the file system is asked once.
inline std::vector<CheckpointInfo> list_together(Peers& peers, Disk& disk, const Path& root) {
  std::error_code absent;
  require_shared(peers, root, !std::filesystem::is_empty(root, absent) && !absent);
  std::vector<CheckpointInfo> all;
  peers.together("list the checkpoints", [&] {
    if (peers.rank() == 0) all = list_checkpoints(disk, root, false);
  });
  const Awaiting awaiting{"list the checkpoints"};
  all.resize(peers.all_gather_one(all.size(), awaiting).front());
  for (CheckpointInfo& info : all) {
    info = {peers.broadcast(info.folder.string(), awaiting), peers.all_gather_one(info.state, awaiting).front(),
            peers.broadcast(info.problem, awaiting)};
  }
  return all;
}

inline std::optional<NewestLoad> load_newest(Core& core, Disk& disk, const Path& root, const LoadOptions& options) {
  const std::string call = call_name("load_newest", root, describe(options));
  std::vector<CheckpointInfo> all;
  core.collectively(call, Purpose::restore, [&] { all = list_together(core.peers(), disk, root); });
  std::vector<CheckpointInfo> skipped;
  for (CheckpointInfo& info : all) {
    if (info.state == CheckpointState::newer_format) throw NewerVersion(info.problem);
    if (info.state == CheckpointState::unfinished) continue;
    try {
      if (info.state == CheckpointState::complete) {
        LoadResult result = load(core, disk, info.folder, options);
        return NewestLoad{info.folder, std::move(skipped), std::move(result)};
      }
    } catch (const Damaged& error) {
      info = {info.folder, CheckpointState::damaged, error.what()};
    }
    skipped.push_back(info);
  }
  if (!skipped.empty()) refuse_to_start_afresh(root, skipped.front());
  if (!all.empty() && core.peers().rank() == 0) warn_of_fresh_start(all.front());
  return std::nullopt;
}

}  // namespace zerocore::detail::checkpoint
