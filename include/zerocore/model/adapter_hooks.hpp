#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace zerocore::detail {

/// A tensor that the model owns and that belongs with its weights in a file, such as a batch norm's running mean.
struct ModelBuffer {
  std::string name;
  std::string dtype;  ///< As safetensors spells it.
  std::vector<std::int64_t> shape;
  std::function<std::string()> read;  ///< Its bytes.
  std::function<void(std::string_view dtype, std::span<const std::byte>)> write;
};

/// What the library's own adapters add to a model's hooks. They are set on the core, so they also work when a user's
/// model wraps the adapter. Each may be empty.
struct AdapterHooks {
  /// Whether the framework has written to weights since they were last settled.
  std::function<bool()> has_edits;
  /// On all ranks, in a collective call: takes those writes into the masters, or throws a UsageError.
  std::function<void()> settle_edits;
  std::function<std::vector<ModelBuffer>()> buffers;
  /// On all ranks, before those are written to files: gives the ranks that do not own one its owner's values.
  std::function<void()> spread_owned_buffers;
};

}  // namespace zerocore::detail
