#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include <zerocore/comm/transport.hpp>
#include <zerocore/engine/binding/chunk_kernels.hpp>
#include <zerocore/engine/binding/hardware.hpp>
#include <zerocore/engine/reporter.hpp>
#include <zerocore/layout/shard_plan.hpp>
#include <zerocore/model/fields.hpp>
#include <zerocore/norm/norm_reducer.hpp>
#include <zerocore/placement/placement_policy.hpp>
#include <zerocore/scaler/loss_scaler.hpp>

namespace zerocore::detail {

/// One policy instance: its slot, its type, and the state that it declares.
struct PolicyState {
  std::string_view slot;
  std::string_view type;
  std::vector<Field> fields;
  bool same_on_all_ranks;
  std::vector<Field> settings{};  ///< What it was built with. They are compared between ranks, but never saved.
};

/// A set of policies, as the engine sees it. The engine asks it once for each chunk or step, never for each element,
/// so the engine itself is compiled once, whatever the policies.
class Composition {
 public:
  virtual ~Composition() = default;

  virtual Hardware& hardware() = 0;
  virtual Transport& transport() = 0;
  /// Null without an observer.
  virtual Listener* listener() = 0;

  [[nodiscard]] virtual Formats formats() const = 0;
  virtual Codec& codec(const Chunk& chunk) = 0;
  virtual ChunkKernels& kernels(const Chunk& chunk) = 0;

  [[nodiscard]] virtual std::span<const Moment> moments() const = 0;
  [[nodiscard]] virtual std::size_t group_count() const = 0;
  virtual std::vector<Field> group_fields(std::size_t group) = 0;
  /// Lets the update rule refuse a group's settings while all ranks can still drop the step.
  virtual void try_group(std::size_t group, std::int64_t step) const = 0;
  virtual std::vector<PolicyState> policy_states() = 0;

  [[nodiscard]] virtual ShardPlan shard(const ShardContext& chunk) const = 0;

  virtual Memory place(const ChunkInfo& chunk) = 0;
  [[nodiscard]] virtual bool placement_adapts() const = 0;
  [[nodiscard]] virtual std::optional<std::int64_t> device_budget() const = 0;
  virtual std::vector<ChunkMove> rebalance(const PlacementContext& context) = 0;
  virtual std::optional<std::size_t> evict(const PlacementContext& context) = 0;

  [[nodiscard]] virtual float scale() const = 0;
  /// Returns whether a lower scale may yet cure an overflow.
  virtual bool update_scale(const ScaleFeedback& feedback) = 0;

  [[nodiscard]] virtual double norm_of(const GradientPiece& piece) const = 0;
  [[nodiscard]] virtual double combine_norms(double a, double b) const = 0;
  [[nodiscard]] virtual double finish_norm(double total) const = 0;
  /// Null unless the norm spans a second communicator.
  virtual Transport* norm_transport() = 0;
};

}  // namespace zerocore::detail
