// The calls of <zerocore/checkpoint.hpp>. One that takes an optimizer is a collective call: all ranks name the same
// path, on a file system that they share, and if it fails on one it throws on all.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include <zerocore/checkpoint/file.hpp>
#include <zerocore/checkpoint/options.hpp>
#include <zerocore/checkpoint/results.hpp>
#include <zerocore/optimizer_base.hpp>

namespace zerocore {
namespace detail::checkpoint {

class PendingSave {
 public:
  virtual ~PendingSave() = default;
  /// The part of `wait` after which the save is over, one way or the other.
  virtual void rendezvous() = 0;
  virtual void conclude() = 0;
};

// The calls of the same names below, on any disk.
ZEROCORE_DETAIL_CHECKPOINTS void save(Core& core, Disk& disk, const Path& folder, const SaveOptions& options);
ZEROCORE_DETAIL_CHECKPOINTS std::unique_ptr<PendingSave> save_in_background(Core& core, Disk& disk, const Path& folder,
                                                                            const SaveOptions& options);
ZEROCORE_DETAIL_CHECKPOINTS LoadResult load(Core& core, Disk& disk, const Path& folder, const LoadOptions& options);
ZEROCORE_DETAIL_CHECKPOINTS std::optional<NewestLoad> load_newest(Core& core, Disk& disk, const Path& root,
                                                                  const LoadOptions& options);
ZEROCORE_DETAIL_CHECKPOINTS void export_weights(Core& core, Disk& disk, const Path& path, const ExportOptions& options);
ZEROCORE_DETAIL_CHECKPOINTS ImportResult import_weights(Core& core, Disk& disk, const Path& path,
                                                        const ImportOptions& options);

}  // namespace detail::checkpoint

/// A save that goes on while training does. Dropping it waits for the files, and reports a failure on standard error.
class [[nodiscard]] BackgroundSave {
 public:
  /// No save.
  BackgroundSave() = default;
  explicit BackgroundSave(std::unique_ptr<detail::checkpoint::PendingSave> running) : running_(std::move(running)) {}

  /// Collective. Returns once the checkpoint is durable, or throws on all ranks. Later calls do nothing.
  void wait() {
    if (!running_) return;
    running_->rendezvous();
    const auto running = std::move(running_);
    running->conclude();
  }

 private:
  std::unique_ptr<detail::checkpoint::PendingSave> running_;
};

/// Between steps. Saves all that resuming needs, creating `folder` if need be. Once it returns the checkpoint is
/// durable; until then, whatever happens, the folder's previous checkpoint or this one loads whole.
inline void save(OptimizerBase& optimizer, const std::filesystem::path& folder, const SaveOptions& options = {}) {
  detail::checkpoint::save(detail::core_of(optimizer), detail::checkpoint::real_disk(), folder, options);
}

/// Like `save`, but returns as soon as each rank has copied its shards to host memory.
inline BackgroundSave save_in_background(OptimizerBase& optimizer, const std::filesystem::path& folder,
                                         const SaveOptions& options = {}) {
  return BackgroundSave(detail::checkpoint::save_in_background(detail::core_of(optimizer),
                                                               detail::checkpoint::real_disk(), folder, options));
}

/// Between steps. Restores a checkpoint of any ranks, stage, placement, storage and precision. A bad one changes
/// nothing. If reading fails after all has been verified, every call but `load` throws until a load succeeds.
inline LoadResult load(OptimizerBase& optimizer, const std::filesystem::path& folder, const LoadOptions& options = {}) {
  return detail::checkpoint::load(detail::core_of(optimizer), detail::checkpoint::real_disk(), folder, options);
}

/// The bytes that one rank saved with a checkpoint.
[[nodiscard]] ZEROCORE_DETAIL_CHECKPOINTS std::vector<std::byte> read_user_data(const std::filesystem::path& folder,
                                                                                int rank);

/// Between steps. Loads the newest checkpoint that verifies, among `root` and the folders in it, and says which newer
/// ones it skipped. Nothing if no save there has ever finished. If one has, but none verifies, it throws.
ZEROCORE_DETAIL_CHECKPOINTS std::optional<NewestLoad> load_newest(OptimizerBase& optimizer,
                                                                  const std::filesystem::path& root,
                                                                  const LoadOptions& options = {});

/// What saves have left in `root` and the folders in it, newest first.
[[nodiscard]] ZEROCORE_DETAIL_CHECKPOINTS std::vector<CheckpointInfo> list_checkpoints(
    const std::filesystem::path& root, const ListOptions& options = {});

/// The newest of those that is complete. Nothing if no save there has ever finished. It names newer, damaged ones on
/// standard error, and throws if there are only damaged ones. Unlike `load_newest`, it reads no data.
[[nodiscard]] ZEROCORE_DETAIL_CHECKPOINTS std::optional<std::filesystem::path> newest_checkpoint(
    const std::filesystem::path& root);

/// Removes each checkpoint in `root` that has `count` later ones of its own run, which it first reads and verifies, and
/// what crashed saves left there. It removes no file that zerocore did not write.
ZEROCORE_DETAIL_CHECKPOINTS void keep_last_checkpoints(const std::filesystem::path& root, std::int64_t count);

/// The same as a collective call, for the optimizer's own run alone. The ranks divide the reading. It keeps the
/// checkpoint that was last loaded, until a save has succeeded.
ZEROCORE_DETAIL_CHECKPOINTS void keep_last_checkpoints(OptimizerBase& optimizer, const std::filesystem::path& root,
                                                       std::int64_t count);

/// Writes the masters, under every name that they have. A `path` that ends in .index.json gets an indexed set, a
/// folder gets model.safetensors, and any other path one file. It replaces what the path held in either form. Only rank
/// 0 writes.
inline void export_weights(OptimizerBase& optimizer, const std::filesystem::path& path,
                           const ExportOptions& options = {}) {
  detail::checkpoint::export_weights(detail::core_of(optimizer), detail::checkpoint::real_disk(), path, options);
}

/// The names and shapes in a safetensors file, an index, or a folder with either, in order of name. It reads no data.
[[nodiscard]] ZEROCORE_DETAIL_CHECKPOINTS std::vector<ParamSpec> list_weights(const std::filesystem::path& path);

/// Between steps. Sets masters and weights from a safetensors file, an index, or a folder with either. Moments and step
/// counts stay. One name of a tied parameter is enough.
inline ImportResult import_weights(OptimizerBase& optimizer, const std::filesystem::path& path,
                                   const ImportOptions& options = {}) {
  return detail::checkpoint::import_weights(detail::core_of(optimizer), detail::checkpoint::real_disk(), path, options);
}

}  // namespace zerocore
