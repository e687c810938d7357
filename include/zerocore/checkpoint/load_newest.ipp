#pragma once

#include <algorithm>
#include <filesystem>
#include <optional>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include <zerocore/checkpoint/load.ipp>
#include <zerocore/checkpoint/series.hpp>

namespace zerocore::detail::checkpoint {

/// Runs that saved under one root at the same time, as a generator's and a critic's may, are told apart by which fits
/// the optimizer, and the others are dropped from the list. A run that ended before the newest began is simply older.
inline void drop_other_runs(Core& core, const Path& root, const LoadOptions& options, Disk& disk,
                            std::vector<Found>& all) {
  const auto birth = [](const Found& found) { return found.lineage.empty() ? -1 : found.lineage.front().run; };
  std::vector<const Found*> rivals;  // the newest of each
  for (const Found& found : all) {
    const auto is_same = [&](const Found* rival) { return birth(*rival) == birth(found); };
    if (birth(found) < 0 || std::ranges::any_of(rivals, is_same)) continue;
    if (rivals.empty() || found.stamp > birth(*rivals.front())) rivals.push_back(&found);
  }
  if (rivals.size() < 2) return;
  const RunHistory& history = core.progress().history;
  const std::int64_t own = history.earlier_runs.empty() ? history.run : history.earlier_runs.front().run;
  const bool has_own = std::ranges::any_of(rivals, [&](const Found* rival) { return birth(*rival) == own; });
  std::erase_if(rivals, [&](const Found* rival) {
    if (has_own) return birth(*rival) != own;
    Index index = read_index(disk, rival->info.folder);
    try {
      static_cast<void>(Fit(core, index, rival->info.folder, options));
      return false;
    } catch (const CheckpointError&) {
      return true;
    }
  });
  if (rivals.size() > 1 && rivals[1]->stamp > birth(*rivals[0])) {
    refuse(root, "holds two runs that trained at the same time, and both fit this model: ", rivals[0]->info.folder,
           " and ", rivals[1]->info.folder, ". Load one by name, and give each run a root of its own");
  }
  if (rivals.empty()) return;  // Loading the newest says why it does not fit.
  const std::int64_t chosen = birth(*rivals.front());
  std::erase_if(all, [&](const Found& found) { return birth(found) >= 0 && birth(found) != chosen; });
}

/// On all ranks. Rank 0 alone looks, so that all agree and the file system is asked once.
inline std::vector<CheckpointInfo> list_together(Core& core, Disk& disk, const Path& root, const LoadOptions& options) {
  Peers& peers = core.peers();
  std::error_code absent;
  require_shared(peers, root, !std::filesystem::is_empty(root, absent) && !absent);
  std::vector<CheckpointInfo> all;
  peers.together("list the checkpoints", [&] {
    if (peers.rank() != 0) return;
    std::vector<Found> found = examine_root(disk, root, false);
    drop_other_runs(core, root, options, disk, found);
    for (Found& each : found) all.push_back(std::move(each.info));
  });
  const Awaiting awaiting{"list the checkpoints"};
  all.resize(peers.all_gather_one(all.size(), awaiting).front());
  for (CheckpointInfo& info : all) {
    info = {peers.broadcast(info.folder.string(), awaiting), peers.all_gather_one(info.state, awaiting).front(),
            peers.broadcast(info.problem, awaiting)};
  }
  return all;
}

inline std::optional<NewestLoad> load_first_usable(Core& core, Disk& disk, const Path& root, const LoadOptions& options,
                                                   std::vector<CheckpointInfo> all, FunctionRef<bool()> has_changed) {
  std::vector<CheckpointInfo> skipped;
  for (CheckpointInfo& info : all) {
    if (info.state == CheckpointState::newer_format) throw NewerVersion(info.problem);
    if (info.state == CheckpointState::unfinished) continue;
    try {
      if (info.state == CheckpointState::complete) {
        LoadResult result = load(core, disk, info.folder, options, true);
        return NewestLoad{info.folder, std::move(skipped), std::move(result)};
      }
    } catch (const Unusable& error) {
      if (has_changed()) throw;
      info = {info.folder, error.state, error.what()};
    }
    skipped.push_back(info);
  }
  if (!skipped.empty()) refuse_to_start_afresh(root, skipped.front());
  if (!all.empty() && core.peers().rank() == 0) warn_of_fresh_start(all.front());
  return std::nullopt;
}

/// After a failure it starts again if checkpoints have come or gone meanwhile, since another process may have pruned.
ZEROCORE_DETAIL_CHECKPOINTS std::optional<NewestLoad> load_newest(Core& core, Disk& disk, const Path& root,
                                                                  const LoadOptions& options) {
  const std::string call = call_name("load_newest", root, describe(options));
  for (int looks = 1;; ++looks) {
    std::optional<decltype(indexes_in(root))> before;
    const auto has_changed = [&] {
      int changed = 0;
      core.collectively(call, Purpose::restore, [&] {
        core.peers().together("list the checkpoints", [&] { changed = before && indexes_in(root) != *before; });
        changed = core.peers().all_gather_one(changed, {"list the checkpoints"}).front();
      });
      return changed != 0;
    };
    try {
      std::vector<CheckpointInfo> all;
      core.collectively(call, Purpose::restore, [&] {
        core.peers().together("list the checkpoints", [&] {
          if (core.rank() == 0) before = indexes_in(root);
        });
        all = list_together(core, disk, root, options);
      });
      return load_first_usable(core, disk, root, options, std::move(all), has_changed);
    } catch (const CheckpointError&) {
      if (looks == most_looks || !has_changed()) throw;
    }
  }
}

}  // namespace zerocore::detail::checkpoint
