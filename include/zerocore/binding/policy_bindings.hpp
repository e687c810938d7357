// The policies that decide, behind interfaces. The engine asks them once for each chunk or step, never for each
// element, so the engine itself is compiled once, whatever the policies.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include <zerocore/comm/transport.hpp>
#include <zerocore/layout/shard_plan.hpp>
#include <zerocore/model/fields.hpp>
#include <zerocore/norm/norm_reducer.hpp>
#include <zerocore/observer/event_observer.hpp>
#include <zerocore/placement/page_file.hpp>
#include <zerocore/placement/placement_policy.hpp>
#include <zerocore/scaler/no_scale.hpp>
#include <zerocore/scaler/static_scale.hpp>

namespace zerocore::detail {

/// A type's name, as the compiler spells it.
template <class T>
constexpr std::string_view type_name() {
  constexpr std::string_view signature = __PRETTY_FUNCTION__;
  constexpr std::size_t begin = signature.find("T = ") + 4;
  return signature.substr(begin, std::min(signature.find(';', begin), signature.size() - 1) - begin);
}

template <class Policy>
inline constexpr bool can_be_saved = std::is_empty_v<Policy> || HasFields<Policy>;

/// One policy instance: its slot, its type, and the state that it declares.
struct PolicyState {
  std::string_view slot;
  std::string_view type;
  std::vector<Field> fields{};
  bool same_on_all_ranks = true;
  std::vector<Field> settings{};  ///< What it was built with. They are compared between ranks, but never saved.
  bool names_its_state = true;
};

template <class Policy>
PolicyState state_of(std::string_view slot, Policy& policy, bool same_on_all_ranks = true) {
  return {slot, type_name<Policy>(), fields_of(policy), same_on_all_ranks, settings_of(policy), can_be_saved<Policy>};
}

class AnySharding {
 public:
  virtual ~AnySharding() = default;
  [[nodiscard]] virtual ShardPlan plan(const ShardContext& chunk) const = 0;
};

template <class S>
class BoundSharding final : public AnySharding {
 public:
  explicit BoundSharding(const S& sharding) : sharding_(sharding) {}

  [[nodiscard]] ShardPlan plan(const ShardContext& chunk) const override { return sharding_.plan(chunk); }

 private:
  const S& sharding_;
};

class AnyPlacement {
 public:
  virtual ~AnyPlacement() = default;
  virtual PolicyState state() = 0;
  virtual Memory place(const ChunkInfo& chunk) = 0;
  [[nodiscard]] virtual bool needs_accelerator() const = 0;
  [[nodiscard]] virtual bool adapts() const = 0;
  [[nodiscard]] virtual std::optional<std::int64_t> budget() const = 0;
  virtual bool updated_on_device(const ChunkInfo& chunk) = 0;
  /// 0 for a policy that has no disk.
  [[nodiscard]] virtual std::int64_t page_memory_bytes() const = 0;
  virtual std::shared_ptr<PageFile> create_page_file(std::int64_t bytes, std::size_t slots) = 0;
  virtual std::vector<ChunkMove> first_homes(const PlacementContext& context) = 0;
  virtual std::vector<ChunkMove> give_way(const PlacementContext& context) = 0;
  virtual std::vector<ChunkMove> rebalance(const PlacementContext& context) = 0;
  virtual std::optional<std::size_t> evict(const PlacementContext& context) = 0;
};

template <class P>
class BoundPlacement final : public AnyPlacement {
 public:
  explicit BoundPlacement(P& placement) : placement_(placement) {}

  PolicyState state() override { return state_of("Placement", placement_, false); }
  Memory place(const ChunkInfo& chunk) override { return placement_.place(chunk); }
  [[nodiscard]] bool needs_accelerator() const override { return NeedsAccelerator<P>; }
  [[nodiscard]] bool adapts() const override { return starts || gives_way || rebalances || evicts; }

  [[nodiscard]] std::optional<std::int64_t> budget() const override {
    if constexpr (requires { std::as_const(placement_).budget(); }) return std::as_const(placement_).budget();
    return std::nullopt;
  }

  bool updated_on_device([[maybe_unused]] const ChunkInfo& chunk) override {
    if constexpr (requires { placement_.updated_on_device(chunk); }) return placement_.updated_on_device(chunk);
    return false;
  }

  [[nodiscard]] std::int64_t page_memory_bytes() const override {
    if constexpr (has_disk) return placement_.page_memory_bytes();
    return 0;
  }

  std::shared_ptr<PageFile> create_page_file([[maybe_unused]] std::int64_t bytes,
                                             [[maybe_unused]] std::size_t slots) override {
    if constexpr (has_disk) return with_threads(placement_.create_state_file(bytes), slots);
    return nullptr;
  }

  std::vector<ChunkMove> first_homes([[maybe_unused]] const PlacementContext& context) override {
    if constexpr (starts) return placement_.first_homes(context);
    return {};
  }

  std::vector<ChunkMove> give_way([[maybe_unused]] const PlacementContext& context) override {
    if constexpr (gives_way) return placement_.give_way(context);
    return {};
  }

  std::vector<ChunkMove> rebalance([[maybe_unused]] const PlacementContext& context) override {
    if constexpr (rebalances) return placement_.rebalance(context);
    return {};
  }

  std::optional<std::size_t> evict([[maybe_unused]] const PlacementContext& context) override {
    if constexpr (evicts) return placement_.evict(context);
    return std::nullopt;
  }

 private:
  static constexpr bool has_disk = requires(P & placement) { placement.create_state_file(0); };
  static constexpr bool starts = requires(P & placement, const PlacementContext& context) {
    placement.first_homes(context);
  };
  static constexpr bool gives_way = requires(P & placement, const PlacementContext& context) {
    placement.give_way(context);
  };
  static constexpr bool rebalances = requires(P & placement, const PlacementContext& context) {
    placement.rebalance(context);
  };
  static constexpr bool evicts = requires(P & placement, const PlacementContext& context) { placement.evict(context); };

  P& placement_;
};

class AnyScaler {
 public:
  virtual ~AnyScaler() = default;
  virtual PolicyState state() = 0;
  [[nodiscard]] virtual float scale() const = 0;
  /// True only where it is known that no step changes it.
  [[nodiscard]] virtual bool is_constant() const = 0;
  /// Returns whether a lower scale may yet cure an overflow.
  virtual bool update(const ScaleFeedback& feedback) = 0;
};

template <class L>
class BoundScaler final : public AnyScaler {
 public:
  explicit BoundScaler(L& scaler) : scaler_(scaler) {}

  PolicyState state() override { return state_of("Scaler", scaler_); }
  [[nodiscard]] float scale() const override { return std::as_const(scaler_).scale(); }
  [[nodiscard]] bool is_constant() const override {
    return std::is_same_v<L, NoScale> || std::is_same_v<L, StaticScale>;
  }

  bool update(const ScaleFeedback& feedback) override {
    const float before = scale();
    scaler_.update(feedback);
    bool may_cure = scale() < before;
    if constexpr (requires { scaler_.can_back_off(); }) may_cure = may_cure || scaler_.can_back_off();
    return may_cure;
  }

 private:
  L& scaler_;
};

class AnyNorm {
 public:
  virtual ~AnyNorm() = default;
  virtual PolicyState state() = 0;
  [[nodiscard]] virtual double measure(const GradientPiece& piece) const = 0;
  [[nodiscard]] virtual double combine(double a, double b) const = 0;
  [[nodiscard]] virtual double finish(double total) const = 0;
  /// Null unless the norm spans a second communicator.
  virtual Transport* transport() = 0;
};

template <class N>
class BoundNorm final : public AnyNorm {
 public:
  explicit BoundNorm(N& norm) : norm_(norm) {
    if constexpr (requires { norm.peers(); })
      transport_ = std::make_shared<BoundTransport<std::remove_reference_t<decltype(norm.peers())>>>(norm.peers());
  }

  PolicyState state() override { return state_of("Norm", norm_); }
  [[nodiscard]] double measure(const GradientPiece& piece) const override {
    return std::as_const(norm_).measure(piece);
  }
  [[nodiscard]] double combine(double a, double b) const override { return std::as_const(norm_).combine(a, b); }
  [[nodiscard]] double finish(double total) const override { return std::as_const(norm_).finish(total); }
  Transport* transport() override { return transport_.get(); }

 private:
  N& norm_;
  std::shared_ptr<Transport> transport_;
};

/// An EventObserver, as the engine sees it.
class Listener {
 public:
  virtual ~Listener() = default;
  virtual void begin(const Event& event) = 0;
  virtual void end(const Event& event) = 0;
};

template <class O>
class BoundListener final : public Listener {
 public:
  explicit BoundListener(O& observer) : observer_(observer) {}

  void begin(const Event& event) override { observer_.begin(event); }
  void end(const Event& event) override { observer_.end(event); }

 private:
  O& observer_;
};

/// The Update slot's state, and the groups' settings.
class AnyUpdate {
 public:
  virtual ~AnyUpdate() = default;
  virtual PolicyState state() = 0;
  [[nodiscard]] virtual std::size_t group_count() const = 0;
  /// An array, whose type the optimizer that made it knows.
  virtual void* groups() = 0;
  virtual std::vector<Field> group_fields(std::size_t group) = 0;
  [[nodiscard]] virtual std::string_view rule_name(std::size_t group) const = 0;
  /// Lets the rule refuse a group's settings while all ranks can still drop the step.
  virtual void try_group(std::size_t group, std::int64_t step) const = 0;
};

}  // namespace zerocore::detail
