#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <zerocore/model/ids.hpp>
#include <zerocore/numeric/half.hpp>

namespace zerocore::detail {

/// A tensor that the model owns and that belongs with its weights in a file, such as a batch norm's running mean.
struct ModelBuffer {
  std::string name;
  std::string dtype;  ///< As safetensors spells it.
  std::vector<std::int64_t> shape;
  std::function<std::string()> read;  ///< Its bytes.
  std::function<void(std::string_view dtype, std::span<const std::byte>)> write;
};

/// What the library's own adapters add to a model's hooks. They are set on the engine, so they also work when a user's
/// model wraps the adapter. Each may be empty.
struct AdapterHooks {
  /// Whether the framework has written to weights since they were last settled.
  std::function<bool()> has_edits;
  /// On all ranks, in a collective call: takes those writes into the masters, or throws a UsageError.
  std::function<void()> settle_edits;
  std::function<std::vector<ModelBuffer>()> buffers;
};

class Peers;

/// All that an adapter sees of the engine, besides the optimizer's public calls.
class AdapterAccess {
 public:
  virtual ~AdapterAccess() = default;

  virtual void set_hooks(AdapterHooks hooks) = 0;
  [[nodiscard]] virtual Peers& peers() const = 0;
  [[nodiscard]] virtual DataType precision() const = 0;

  [[nodiscard]] virtual bool needs_gather_at_each_use(UnitId unit) const = 0;
  /// Whether gathering it now takes no other rank.
  [[nodiscard]] virtual bool can_gather_alone(UnitId unit) const = 0;
  /// Keeps a gathered unit after its handles end, until `unpin`. False if it is kept already.
  virtual bool pin(UnitId unit) = 0;
  virtual void unpin(UnitId unit) noexcept = 0;

  /// On this rank, in this step.
  [[nodiscard]] virtual bool has_gradient(ParamId param) const = 0;
  /// Makes the step throw a UsageError on all ranks: always, or only if no rank has a gradient. The first reason
  /// counts.
  virtual void refuse_step(bool only_if_empty, const std::function<std::string()>& reason) = 0;

  /// On all ranks, in AdapterHooks::settle_edits. Throws a UsageError if their results differ or are not finite.
  virtual void edit_masters(ParamId param, const std::function<void(std::span<float>)>& edit) = 0;
};

}  // namespace zerocore::detail
