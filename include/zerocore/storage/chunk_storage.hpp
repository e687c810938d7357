#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>

#include <zerocore/numeric/kernel.hpp>
#include <zerocore/numeric/random_bits.hpp>

namespace zerocore {

/// Where one block of masters lies. Each pointer leads to `V::size` values.
template <class V, class Weight, class Element>
struct MasterBlock {
  const Weight* weights;  ///< Null under a storage that does not keep them.
  Element* elements;
  /// For `store` to round by. In an update each lane has random bits: take the top ones. Otherwise it has 2^31, so that
  /// a storage which adds the top ones before it cuts a value short rounds to nearest.
  typename V::Bits random = detail::one_half;
};

/// Where one block of one moment lies.
template <class V, class Element, class Scale = void>
struct MomentBlock {
  Element* elements;                           ///< `V::size` of them.
  Scale* scale;                                ///< One, under a storage that declares a `Scale`.
  bool squared;                                ///< See Moment.
  typename V::Bits random = detail::one_half;  ///< See MasterBlock.
};

namespace detail {

template <class S>
struct ScaleOf {
  using Type = void;
};
template <class S>
requires requires { typename S::Scale; }
struct ScaleOf<S> {
  using Type = typename S::Scale;
};

template <class S>
inline constexpr int granule_of = 1;
template <class S>
requires requires { S::granule; }
inline constexpr int granule_of<S> = S::granule;

template <class S>
inline constexpr bool has_valid_granule =
    granule_of<S> == 1 ? std::is_void_v<typename ScaleOf<S>::Type>
                       : granule_of<S> >= 16 && element_alignment % granule_of<S> == 0;

template <class S>
inline constexpr bool keeps_weights = true;
template <class S>
requires requires { S::keeps_weights; }
inline constexpr bool keeps_weights<S> = S::keeps_weights;

template <class T>
inline constexpr std::int64_t size_or_zero = sizeof(T);
template <>
inline constexpr std::int64_t size_or_zero<void> = 0;

template <class S>
concept HasElement = requires {
  typename S::Element;
};

template <class T>
concept ValuesOrBits = std::same_as<T, ProbeLanes> || std::same_as<T, ProbeLanes::Bits>;

template <class S, class Weight>
concept StoresMasterOf = requires(MasterBlock<ProbeLanes, Weight, typename S::Element> block,
                                  const ProbeLanes& master) {
  { S::load(block) } -> std::same_as<ProbeLanes>;
  { S::store(block, master) } -> ValuesOrBits;
};

/// A storage may be for one precision only. Checking against just one lets the compiler say what is missing.
template <class S>
using WeightFor = std::conditional_t<StoresMasterOf<S, f16>, f16, bf16>;

/// For fp32 parameters, which are their own masters, and untrainable ones, which need none.
struct WeightsAreMaster {
  using Element = void;

  template <class V, class Weight>
  ZEROCORE_KERNEL static V load(MasterBlock<V, Weight, Element> block) {
    return V::load(block.weights);
  }
  template <class V, class Weight>
  ZEROCORE_KERNEL static V store(MasterBlock<V, Weight, Element>, const V& master) {
    return master;
  }
};

}  // namespace detail

template <>
inline constexpr bool splits_across_threads<detail::WeightsAreMaster> = true;

/// How a chunk holds the masters of 16-bit weights: one `Element` for each weight, and two static kernel functions.
/// `V load(block)` gives the masters. `V store(block, masters)` writes the elements, and returns the values that the
/// engine is to round into the weights; one that rounds them itself returns their 16 bits, as `V::Bits`. Storing what
/// was loaded must change nothing.
///
/// Optional member: `static constexpr bool keeps_weights = false`, if `load` never reads the weights. A stage-3 shard
/// is then not kept, but rounded from the masters for each gather.
template <class S>
concept MasterStorage = detail::HasElement<S> && detail::StoresMasterOf<S, detail::WeightFor<S>>;

/// How a chunk holds a moment: one `Element` for each value, `V load(block)` and `void store(block, values)`.
/// Storing what was loaded must change nothing.
///
/// Optional members: `static constexpr int granule` (16, 32, 64 or 128) makes every block exactly that long, within
/// one parameter and counted from its start. `Scale` is then a type of which each block has one.
template <class S>
concept MomentStorage = detail::HasElement<S> &&
    requires(MomentBlock<detail::ProbeLanes, typename S::Element, typename detail::ScaleOf<S>::Type> block,
             const detail::ProbeLanes& values) {
  { S::load(block) } -> std::same_as<detail::ProbeLanes>;
  S::store(block, values);
  requires detail::has_valid_granule<S>;
};

}  // namespace zerocore
