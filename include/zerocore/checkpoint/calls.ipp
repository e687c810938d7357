// Defines what calls.hpp declares.
#pragma once

#include <zerocore/checkpoint/background_save.ipp>
#include <zerocore/checkpoint/calls.hpp>
#include <zerocore/checkpoint/export_weights.ipp>
#include <zerocore/checkpoint/import_weights.ipp>
#include <zerocore/checkpoint/load_newest.ipp>
#include <zerocore/checkpoint/prune.hpp>
#include <zerocore/checkpoint/save.ipp>

namespace zerocore {

ZEROCORE_DETAIL_CHECKPOINTS std::vector<std::byte> read_user_data(const std::filesystem::path& folder, int rank) {
  return detail::checkpoint::read_user_data(detail::checkpoint::real_disk(), folder, rank);
}

ZEROCORE_DETAIL_CHECKPOINTS std::optional<NewestLoad> load_newest(OptimizerBase& optimizer,
                                                                  const std::filesystem::path& root,
                                                                  const LoadOptions& options) {
  return detail::checkpoint::load_newest(detail::core_of(optimizer), detail::checkpoint::real_disk(), root, options);
}

ZEROCORE_DETAIL_CHECKPOINTS std::vector<CheckpointInfo> list_checkpoints(const std::filesystem::path& root,
                                                                         const ListOptions& options) {
  return detail::checkpoint::list_checkpoints(detail::checkpoint::real_disk(), root, options.verify);
}

ZEROCORE_DETAIL_CHECKPOINTS std::optional<std::filesystem::path> newest_checkpoint(const std::filesystem::path& root) {
  return detail::checkpoint::newest(detail::checkpoint::real_disk(), root);
}

ZEROCORE_DETAIL_CHECKPOINTS void keep_last_checkpoints(const std::filesystem::path& root, std::int64_t count) {
  namespace ck = detail::checkpoint;
  ck::keep_last(ck::real_disk(), root, count, nullptr,
                [](const ck::Path& folder) { return ck::is_whole(ck::real_disk(), folder); });
}

ZEROCORE_DETAIL_CHECKPOINTS void keep_last_checkpoints(OptimizerBase& optimizer, const std::filesystem::path& root,
                                                       std::int64_t count) {
  detail::checkpoint::keep_last(detail::core_of(optimizer), detail::checkpoint::real_disk(), root, count);
}

ZEROCORE_DETAIL_CHECKPOINTS std::vector<ParamSpec> list_weights(const std::filesystem::path& path) {
  const detail::checkpoint::WeightFiles files(detail::checkpoint::real_disk(), path);
  std::vector<ParamSpec> tensors;
  for (const auto& [name, entry] : files.entries()) tensors.push_back({name, entry.tensor.shape});
  return tensors;
}

}  // namespace zerocore
