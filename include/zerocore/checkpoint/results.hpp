#pragma once

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include <zerocore/checkpoint/file.hpp>

namespace zerocore {
namespace detail::checkpoint {

/// The first few names, for a message.
inline std::string some_names(const std::vector<std::string>& names) {
  const std::size_t shown = std::min<std::size_t>(names.size(), 8);
  std::string list = names.empty() ? "none" : "";
  for (std::size_t i = 0; i < shown; ++i) list += (i == 0 ? "" : ", ") + in_quotes(names[i]);
  return shown < names.size() ? text(list, " and ", names.size() - shown, " more") : list;
}

/// The names on which a model and a file differ.
struct Unmatched {
  std::vector<std::string> missing;
  std::vector<std::string> extra;

  /// Names both sides at once, since a parameter that was renamed is on both.
  void require_allowed(const Path& path, bool allow_missing, bool allow_extra) const {
    std::string complaint;
    if (!missing.empty() && !allow_missing) complaint += " It lacks " + some_names(missing) + " (see allow_missing).";
    if (!extra.empty() && !allow_extra) complaint += " The model lacks " + some_names(extra) + " (see allow_extra).";
    if (!complaint.empty()) refuse(path, "does not fit the model.", complaint);
  }
};

struct LoadRecord {
  Unmatched unmatched;
  int saved_ranks = 0;
  std::vector<std::byte> user_data;
  std::vector<std::string> unrestored_policies;
  std::vector<std::string> grown;
};

}  // namespace detail::checkpoint

class ImportResult {
 public:
  explicit ImportResult(detail::checkpoint::Unmatched unmatched) : unmatched_(std::move(unmatched)) {}

  /// The model's parameters that the files lack.
  [[nodiscard]] const std::vector<std::string>& missing() const& { return unmatched_.missing; }
  [[nodiscard]] std::vector<std::string> missing() && { return std::move(unmatched_.missing); }
  /// The files' tensors that the model lacks.
  [[nodiscard]] const std::vector<std::string>& extra() const& { return unmatched_.extra; }
  [[nodiscard]] std::vector<std::string> extra() && { return std::move(unmatched_.extra); }

 private:
  detail::checkpoint::Unmatched unmatched_;
};

class LoadResult {
 public:
  explicit LoadResult(detail::checkpoint::LoadRecord record) : record_(std::move(record)) {}

  /// The model's parameters that the checkpoint lacks.
  [[nodiscard]] const std::vector<std::string>& missing() const& { return record_.unmatched.missing; }
  [[nodiscard]] std::vector<std::string> missing() && { return std::move(record_.unmatched.missing); }
  /// The checkpoint's parameters that the model lacks.
  [[nodiscard]] const std::vector<std::string>& extra() const& { return record_.unmatched.extra; }
  [[nodiscard]] std::vector<std::string> extra() && { return std::move(record_.unmatched.extra); }

  /// The model's parameters that have more rows than were saved.
  [[nodiscard]] const std::vector<std::string>& grown() const& { return record_.grown; }
  [[nodiscard]] std::vector<std::string> grown() && { return std::move(record_.grown); }

  [[nodiscard]] int saved_ranks() const { return record_.saved_ranks; }
  /// What the rank of this number saved; empty if there was none. `read_user_data` gives any rank's.
  [[nodiscard]] const std::vector<std::byte>& user_data() const& { return record_.user_data; }
  [[nodiscard]] std::vector<std::byte> user_data() && { return std::move(record_.user_data); }

  /// The slots, such as "Scaler", whose policy kept its own state because it was saved with another policy. It
  /// lists "average" if only one of the checkpoint and the optimizer has a moving average, and "buffers" if some of a
  /// module's were not saved or have another shape.
  [[nodiscard]] const std::vector<std::string>& unrestored_policies() const& { return record_.unrestored_policies; }
  [[nodiscard]] std::vector<std::string> unrestored_policies() && { return std::move(record_.unrestored_policies); }

 private:
  detail::checkpoint::LoadRecord record_;
};

enum class CheckpointState {
  complete,
  unfinished,    ///< Its save is still running, or never ended.
  damaged,       ///< A file is missing, has the wrong size or fails a checksum, or a weight is not finite.
  unreadable,    ///< The system refused to read it.
  newer_format,  ///< A later zerocore wrote it.
};

constexpr const char* to_string(CheckpointState state) {
  constexpr const char* names[] = {"complete", "unfinished", "damaged", "unreadable", "newer format"};
  return names[static_cast<int>(state)];
}

struct CheckpointInfo {
  std::filesystem::path folder;
  CheckpointState state = CheckpointState::complete;
  std::string problem{};  ///< What is wrong, unless it is complete.
};

/// What `load_newest` has loaded.
struct NewestLoad {
  std::filesystem::path folder;
  std::vector<CheckpointInfo> skipped;  ///< The newer ones that were damaged or unreadable.
  LoadResult result;
};

}  // namespace zerocore
