// Defines what calls.hpp declares.
#pragma once

#include <zerocore/checkpoint/background_save.hpp>
#include <zerocore/checkpoint/calls.hpp>
#include <zerocore/checkpoint/export_weights.hpp>
#include <zerocore/checkpoint/import_weights.hpp>
#include <zerocore/checkpoint/load_newest.hpp>
#include <zerocore/checkpoint/save.hpp>
#include <zerocore/checkpoint/series.hpp>

// NOLINTBEGIN(misc-definitions-in-headers): see linkage.hpp
namespace zerocore {
namespace detail::checkpoint {

/// Makes a call that overwrites weights, and returns its result.
template <class Call>
auto overwriting(OptimizerBase& optimizer, const Call& call) {
  const std::shared_ptr<StateAccess> state = Access::state(optimizer);
  std::optional<decltype(call(*state))> result;
  state->changing_weights([&] { result.emplace(call(*state)); });
  return *std::move(result);
}

ZEROCORE_DETAIL_ENTRY void save(OptimizerBase& optimizer, Disk& disk, const Path& folder, const SaveOptions& options) {
  save(*Access::state(optimizer), disk, folder, options);
}

ZEROCORE_DETAIL_ENTRY std::unique_ptr<PendingSave> save_in_background(OptimizerBase& optimizer, Disk& disk,
                                                                      const Path& folder, const SaveOptions& options) {
  return std::make_unique<RunningSave>(Access::state(optimizer), disk, folder, options);
}

ZEROCORE_DETAIL_ENTRY LoadResult load(OptimizerBase& optimizer, Disk& disk, const Path& folder,
                                      const LoadOptions& options) {
  return overwriting(optimizer, [&](StateAccess& state) { return load(state, disk, folder, options); });
}

ZEROCORE_DETAIL_ENTRY void export_weights(OptimizerBase& optimizer, Disk& disk, const Path& path,
                                          const ExportOptions& options) {
  export_weights(*Access::state(optimizer), disk, path, options);
}

ZEROCORE_DETAIL_ENTRY ImportResult import_weights(OptimizerBase& optimizer, Disk& disk, const Path& path,
                                                  const ImportOptions& options) {
  return overwriting(optimizer, [&](StateAccess& state) { return import_weights(state, disk, path, options); });
}

}  // namespace detail::checkpoint

ZEROCORE_DETAIL_ENTRY std::vector<std::byte> read_user_data(const std::filesystem::path& folder, int rank) {
  return detail::checkpoint::read_user_data(detail::checkpoint::real_disk(), folder, rank);
}

ZEROCORE_DETAIL_ENTRY std::optional<NewestLoad> load_newest(OptimizerBase& optimizer, const std::filesystem::path& root,
                                                            const LoadOptions& options) {
  return detail::checkpoint::overwriting(optimizer, [&](detail::StateAccess& state) {
    return detail::checkpoint::load_newest(state, detail::checkpoint::real_disk(), root, options);
  });
}

ZEROCORE_DETAIL_ENTRY std::vector<CheckpointInfo> list_checkpoints(const std::filesystem::path& root,
                                                                   const ListOptions& options) {
  return detail::checkpoint::list_checkpoints(detail::checkpoint::real_disk(), root, options.verify);
}

ZEROCORE_DETAIL_ENTRY std::optional<std::filesystem::path> newest_checkpoint(const std::filesystem::path& root) {
  return detail::checkpoint::newest(detail::checkpoint::real_disk(), root);
}

ZEROCORE_DETAIL_ENTRY void keep_last_checkpoints(const std::filesystem::path& root, std::int64_t count) {
  detail::checkpoint::keep_last(detail::checkpoint::real_disk(), root, count);
}

ZEROCORE_DETAIL_ENTRY void keep_last_checkpoints(OptimizerBase& optimizer, const std::filesystem::path& root,
                                                 std::int64_t count) {
  detail::StateAccess& state = *detail::Access::state(optimizer);
  const std::string call = detail::checkpoint::call_name("keep_last_checkpoints", root, detail::text(", ", count));
  state.collectively(call, detail::Purpose::other, [&] {
    state.peers().together("remove old checkpoints", [&] {
      if (optimizer.rank() != 0) return;
      const std::vector<std::int64_t>& own = state.progress().checkpoint_stamps;
      detail::checkpoint::keep_last(detail::checkpoint::real_disk(), root, count,
                                    own.empty() ? std::nullopt : std::optional(own.back()));
    });
  });
}

ZEROCORE_DETAIL_ENTRY std::vector<ParamSpec> list_weights(const std::filesystem::path& path) {
  const detail::checkpoint::WeightFiles files(detail::checkpoint::real_disk(), path);
  std::vector<ParamSpec> tensors;
  for (const auto& [name, entry] : files.entries()) tensors.push_back({name, entry.tensor.shape});
  return tensors;
}

}  // namespace zerocore
// NOLINTEND(misc-definitions-in-headers)
