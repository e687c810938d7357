#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace zerocore {

/// A copy of some bytes, so that options may outlive what they were made from.
class UserData {
 public:
  UserData() = default;
  template <std::convertible_to<std::span<const std::byte>> Bytes>
  UserData(const Bytes& bytes) : bytes_(std::begin(bytes), std::end(bytes)) {}

  [[nodiscard]] std::span<const std::byte> bytes() const { return bytes_; }

 private:
  std::vector<std::byte> bytes_;
};

/// What a checkpoint holds of the weights that are not trainable.
enum class BaseWeights {
  saved,
  /// Only their checksums, as suits a base model under LoRA. `load` refuses an optimizer that does not have them
  /// already. Those that were written, came from a checkpoint or are tensor-parallel are saved all the same.
  named,
  named_if_large,  ///< `named` if they have more elements than the trainable ones, and otherwise `saved`.
};

struct SaveOptions {
  /// This rank's own bytes, such as its position in the data and its random state.
  UserData user_data{};
  /// Saves state that is infinite or NaN, for a post-mortem. Otherwise it is refused, and the folder keeps what
  /// it had.
  bool allow_non_finite = false;
  BaseWeights base_weights = BaseWeights::saved;  ///< The same on all ranks.
};

/// The same on all ranks.
struct LoadOptions {
  /// A parameter that the checkpoint lacks stays as it is.
  bool allow_missing = false;
  /// A parameter that the model lacks is ignored.
  bool allow_extra = false;
  /// The groups keep their settings, so parameters may have changed groups.
  bool keep_group_settings = false;
  /// A parameter may have more rows than were saved, as an embedding has after tokens were added. The saved rows are
  /// restored. The new ones keep their present weights, and start with no moments and no steps.
  bool allow_grown = false;
  /// A parameter may have been trained by another rule, if that has the same moments.
  bool allow_other_rule = false;
  /// The checkpoint may have a moving average that this optimizer does not keep.
  bool allow_lost_average = false;
  /// Also sets the buffers of a TorchModel's module.
  bool buffers = true;
};

/// Gives the name in the files for a name or alias in the manifest, so one hook serves both directions. An empty
/// result leaves that name out.
using Rename = std::function<std::string(const std::string&)>;

enum class ExportType { f32, f16, bf16 };

/// The same on all ranks.
struct ExportOptions {
  /// Parameters with `keep_fp32` are always f32.
  ExportType type = ExportType::f32;
  /// The most bytes of tensors in one file of an indexed set; 5 GB unless given. A larger tensor has a file to itself.
  std::optional<std::int64_t> max_file_bytes{};
  Rename rename{};
  /// Also writes the buffers of a TorchModel's module, as rank 0 has them and in their own types.
  bool buffers = true;
  /// As in SaveOptions.
  bool allow_non_finite = false;
};

/// The same on all ranks.
struct ImportOptions {
  /// A parameter that the files lack stays as it is.
  bool allow_missing = false;
  /// A tensor that the model lacks is ignored.
  bool allow_extra = false;
  Rename rename{};
  /// Also sets those buffers of a TorchModel's module that the files have.
  bool buffers = true;
  /// Accepts weights that are infinite or NaN. Otherwise they are refused, and nothing changes.
  bool allow_non_finite = false;
};

struct ListOptions {
  /// Reads every file and checks its checksums. Otherwise only the index and the files' sizes are checked.
  bool verify = false;
};

}  // namespace zerocore
