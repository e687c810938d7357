#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include <zerocore/checkpoint/background_save.hpp>
#include <zerocore/checkpoint/export_weights.hpp>
#include <zerocore/checkpoint/import_weights.hpp>
#include <zerocore/checkpoint/load_newest.hpp>
#include <zerocore/checkpoint/save.hpp>
#include <zerocore/checkpoint/series.hpp>
#include <zerocore/zerocore.hpp>

// Checkpoints, and weights in Hugging Face's format. This header needs nlohmann-json and xxHash, and links to nothing.
// A call that takes an optimizer is a meeting: all ranks name the same path, on a file system that they share, and if
// it fails on one it throws on all.

namespace zerocore {
namespace detail::checkpoint {

template <class Policy>
inline constexpr bool can_be_saved = std::is_empty_v<Policy> || HasFields<Policy>;

/// These are the policies whose state can change a result.
template <class P>
constexpr void require_hooks() {
  static_assert(can_be_saved<typename P::Scaler>,
                "This scaler has state that a checkpoint would lose: name it in a member `void fields(Fields&)`.");
  static_assert(can_be_saved<typename P::Norm>,
                "This norm has state that a checkpoint would lose: name it in a member `void fields(Fields&)`.");
  static_assert(can_be_saved<typename P::Update>,
                "This update rule has state that a checkpoint would lose: name it in a member `void fields(Fields&)`.");
}

}  // namespace detail::checkpoint

/// Between steps. Saves all that resuming needs, creating `folder` if need be. Once it returns the checkpoint is
/// durable; until then, whatever happens, the folder's previous checkpoint or this one loads whole.
template <class M, class P>
void save(ShardedOptimizer<M, P>& optimizer, const std::filesystem::path& folder, const SaveOptions& options = {}) {
  detail::checkpoint::require_hooks<P>();
  detail::checkpoint::save(*detail::Access::engine(optimizer), detail::checkpoint::real_disk(), folder, options);
}

/// Like `save`, but returns as soon as each rank has copied its share to host memory.
template <class M, class P>
BackgroundSave save_in_background(ShardedOptimizer<M, P>& optimizer, const std::filesystem::path& folder,
                                  const SaveOptions& options = {}) {
  detail::checkpoint::require_hooks<P>();
  return BackgroundSave(std::make_unique<detail::checkpoint::RunningSave>(
      detail::Access::engine(optimizer), detail::checkpoint::real_disk(), folder, options));
}

/// Between steps. Restores a checkpoint of any ranks, stage, placement, storage and precision. A bad one changes
/// nothing. If reading fails after all has been verified, every call but `load` throws until a load succeeds.
inline LoadResult load(OptimizerBase& optimizer, const std::filesystem::path& folder, const LoadOptions& options = {}) {
  const auto& engine = detail::Access::engine(optimizer);
  return detail::changing_weights(
      engine, [&] { return detail::checkpoint::load(*engine, detail::checkpoint::real_disk(), folder, options); });
}

/// The bytes that one rank saved with a checkpoint.
[[nodiscard]] inline std::vector<std::byte> read_user_data(const std::filesystem::path& folder, int rank) {
  return detail::checkpoint::read_user_data(detail::checkpoint::real_disk(), folder, rank);
}

/// Between steps. Loads the newest checkpoint that verifies, among `root` and the folders in it, and says which newer
/// ones it skipped. Nothing if no save there has ever finished. If one has, but none verifies, it throws.
inline std::optional<NewestLoad> load_newest(OptimizerBase& optimizer, const std::filesystem::path& root,
                                             const LoadOptions& options = {}) {
  const auto& engine = detail::Access::engine(optimizer);
  return detail::changing_weights(
      engine, [&] { return detail::checkpoint::load_newest(*engine, detail::checkpoint::real_disk(), root, options); });
}

/// What saves have left in `root` and the folders in it, newest first.
[[nodiscard]] inline std::vector<CheckpointInfo> list_checkpoints(const std::filesystem::path& root,
                                                                  const ListOptions& options = {}) {
  return detail::checkpoint::list_checkpoints(detail::checkpoint::real_disk(), root, options.verify);
}

/// The newest of those that is complete. Nothing if no save there has ever finished. It names newer, damaged ones on
/// standard error, and throws if there are only damaged ones. Unlike `load_newest`, it reads no data.
[[nodiscard]] inline std::optional<std::filesystem::path> newest_checkpoint(const std::filesystem::path& root) {
  return detail::checkpoint::newest(detail::checkpoint::real_disk(), root);
}

/// Removes all but the `count` newest complete checkpoints in `root`, and what crashed saves left there. It removes no
/// file that zerocore did not write.
inline void keep_last_checkpoints(const std::filesystem::path& root, std::int64_t count) {
  detail::checkpoint::keep_last(detail::checkpoint::real_disk(), root, count);
}

/// The same as a meeting, at which rank 0 alone prunes. It also keeps the checkpoint that the optimizer last
/// loaded or saved.
inline void keep_last_checkpoints(OptimizerBase& optimizer, const std::filesystem::path& root, std::int64_t count) {
  detail::Engine& engine = *detail::Access::engine(optimizer);
  const std::string call = detail::checkpoint::meeting_name("keep_last_checkpoints", root, detail::text(", ", count));
  engine.run([&] {
    engine.agreement.meet(call);
    engine.context.peers.together("remove old checkpoints", [&] {
      if (optimizer.rank() != 0) return;
      const std::vector<std::int64_t>& own = engine.progress.checkpoint_stamps;
      detail::checkpoint::keep_last(detail::checkpoint::real_disk(), root, count,
                                    own.empty() ? std::nullopt : std::optional(own.back()));
    });
  });
}

/// Writes the masters, under every name that they have. A `path` that ends in .index.json gets an indexed set, a
/// folder gets model.safetensors, and any other path one file. It replaces what the path held in either form. Only rank
/// 0 writes.
inline void export_weights(OptimizerBase& optimizer, const std::filesystem::path& path,
                           const ExportOptions& options = {}) {
  detail::checkpoint::export_weights(*detail::Access::engine(optimizer), detail::checkpoint::real_disk(), path,
                                     options);
}

/// The names and shapes in a safetensors file, an index, or a folder with either, in order of name. It reads no data.
[[nodiscard]] inline std::vector<ParamSpec> list_weights(const std::filesystem::path& path) {
  const detail::checkpoint::WeightFiles files(detail::checkpoint::real_disk(), path);
  std::vector<ParamSpec> tensors;
  for (const auto& [name, entry] : files.entries()) tensors.push_back({name, entry.tensor.shape});
  return tensors;
}

/// Between steps. Sets masters and weights from a safetensors file, an index, or a folder with either. Moments and step
/// counts stay. One name of a tied parameter is enough.
inline ImportResult import_weights(OptimizerBase& optimizer, const std::filesystem::path& path,
                                   const ImportOptions& options = {}) {
  const auto& engine = detail::Access::engine(optimizer);
  return detail::changing_weights(engine, [&] {
    return detail::checkpoint::import_weights(*engine, detail::checkpoint::real_disk(), path, options);
  });
}

}  // namespace zerocore
