// An optional hook that cannot be called would be passed over in silence. These checks make it a compile error.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <type_traits>
#include <utility>
#include <vector>

#include <zerocore/comm/communicator.hpp>
#include <zerocore/model/fields.hpp>
#include <zerocore/model/model.hpp>
#include <zerocore/placement/placement_policy.hpp>

// NOLINTBEGIN(bugprone-macro-parentheses): a type cannot be in parentheses

// Whether `Type` has one public function of that name. Private helpers and data members are no hooks.
#define ZEROCORE_DETAIL_HAS_FUNCTION(Type, name) (requires { requires is_function_address<decltype(&Type::name)>; })

// A function of that name must be callable on `object`, with these arguments.
#define ZEROCORE_DETAIL_HOOK(Type, object, Result, name, arguments, signature)                               \
  static_assert(                                                                                             \
      requires { requires gives<decltype(std::declval<object>().name arguments), Result>; } ||               \
          !(ZEROCORE_DETAIL_HAS_FUNCTION(Type, name) || requires { std::declval<Type&>().name arguments; }), \
      "The optional hook " #name "() has the wrong signature. Declare it as: " signature)

#define ZEROCORE_DETAIL_MODEL_HOOK(name, call, signature)                                               \
  static_assert(                                                                                        \
      requires(M & model) { ModelTraits<M>::name call; } || !ZEROCORE_DETAIL_HAS_FUNCTION(Owner, name), \
      "The model's optional hook " #name "() has the wrong signature. It is called as: " signature)

// NOLINTEND(bugprone-macro-parentheses)

namespace zerocore::detail {

template <class T>
inline constexpr bool is_function_address =
    std::is_member_function_pointer_v<T> || std::is_function_v<std::remove_pointer_t<T>>;

/// A `Wanted` of void accepts any result.
template <class Given, class Wanted>
inline constexpr bool gives = std::is_void_v<Wanted> || std::is_convertible_v<Given, Wanted>;

template <class P>
constexpr bool check_state_hooks() {
  ZEROCORE_DETAIL_HOOK(P, P&, void, fields, (std::declval<Fields&>()), "void fields(Fields&)");
  ZEROCORE_DETAIL_HOOK(P, P&, void, settings, (std::declval<Fields&>()), "void settings(Fields&)");
  return true;
}

template <class P>
constexpr bool check_placement_hooks() {
  ZEROCORE_DETAIL_HOOK(P, const P&, std::optional<std::int64_t>, budget, (),
                       "std::optional<std::int64_t> budget() const");
  ZEROCORE_DETAIL_HOOK(P, P&, bool, updated_on_device, (std::declval<const ChunkInfo&>()),
                       "bool updated_on_device(const ChunkInfo&)");
  ZEROCORE_DETAIL_HOOK(P, P&, std::vector<ChunkMove>, first_homes, (std::declval<const PlacementContext&>()),
                       "std::vector<ChunkMove> first_homes(const PlacementContext&)");
  ZEROCORE_DETAIL_HOOK(P, P&, std::vector<ChunkMove>, give_way, (std::declval<const PlacementContext&>()),
                       "std::vector<ChunkMove> give_way(const PlacementContext&)");
  ZEROCORE_DETAIL_HOOK(P, P&, std::vector<ChunkMove>, rebalance, (std::declval<const PlacementContext&>()),
                       "std::vector<ChunkMove> rebalance(const PlacementContext&)");
  ZEROCORE_DETAIL_HOOK(P, P&, std::optional<std::size_t>, evict, (std::declval<const PlacementContext&>()),
                       "std::optional<std::size_t> evict(const PlacementContext&)");
  return check_state_hooks<P>();
}

template <class L>
constexpr bool check_scaler_hooks() {
  ZEROCORE_DETAIL_HOOK(L, L&, bool, can_back_off, (), "bool can_back_off() const");
  return check_state_hooks<L>();
}

template <class N>
constexpr bool check_norm_hooks() {
  static_assert(
      requires(N & norm) {
        requires std::is_lvalue_reference_v<decltype(norm.peers())> &&
            Communicator<std::remove_reference_t<decltype(norm.peers())>>;
      } || !ZEROCORE_DETAIL_HAS_FUNCTION(N, peers),
      "The optional hook peers() has the wrong signature. Declare it as: SomeCommunicator& peers()");
  return check_state_hooks<N>();
}

template <class C>
constexpr bool check_comm_hooks() {
  ZEROCORE_DETAIL_HOOK(C, C&, void, connect, (std::declval<const ConnectContext&>()),
                       "void connect(const ConnectContext&)");
  ZEROCORE_DETAIL_HOOK(C, C&, bool, sums, (), "bool sums() const");
  ZEROCORE_DETAIL_HOOK(C, C&, bool, progresses_in_background, (), "bool progresses_in_background() const");
  return true;
}

template <class S>
constexpr bool check_storage_hooks() {
  static_assert(
      !requires { &S::keeps_weights; } || requires { requires std::same_as<decltype(&S::keeps_weights), const bool*>; },
      "Declare the optional member keeps_weights as: static constexpr bool keeps_weights");
  return true;
}

template <class M>
concept HasMemberHooks = requires {
  typename ModelTraits<M>::CallsMembers;
};

template <class M>
constexpr bool check_model_hooks() {
  using Owner = std::conditional_t<HasMemberHooks<M>, M, ModelTraits<M>>;
  ZEROCORE_DETAIL_MODEL_HOOK(weights_arrived, (model, std::declval<const Weights&>()),
                             "weights_arrived(const Weights&)");
  ZEROCORE_DETAIL_MODEL_HOOK(weights_left, (model, std::declval<UnitId&>()), "weights_left(UnitId)");
  ZEROCORE_DETAIL_MODEL_HOOK(weights_changing, (model), "weights_changing()");
  ZEROCORE_DETAIL_MODEL_HOOK(attached, (model, std::declval<const OptimizerRef&>()), "attached(const OptimizerRef&)");
  ZEROCORE_DETAIL_MODEL_HOOK(detaching, (model), "detaching()");
  return true;
}

}  // namespace zerocore::detail

#undef ZEROCORE_DETAIL_HAS_FUNCTION
#undef ZEROCORE_DETAIL_HOOK
#undef ZEROCORE_DETAIL_MODEL_HOOK
