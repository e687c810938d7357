#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>

#include <zerocore/storage/chunk_storage.hpp>
#include <zerocore/update/layerwise_rule.hpp>
#include <zerocore/update/matrix_rule.hpp>

namespace zerocore {
struct CastOnGather;
}

namespace zerocore::detail {

/// Where a shard's state lies. See ChunkFormat.
struct StateArrays {
  std::byte* weights = nullptr;
  std::byte* master = nullptr;
  std::byte* moments = nullptr;
  std::int64_t moment_stride = 0;
  std::int64_t scales_offset = 0;
  std::uint32_t squared = 0;  ///< A bit for each moment.
};

constexpr std::uint32_t squared_bits(std::span<const Moment> moments) {
  std::uint32_t bits = 0;
  for (std::size_t m = 0; m < moments.size(); ++m) bits |= static_cast<std::uint32_t>(moments[m].squared) << m;
  return bits;
}

/// Reads and writes blocks of a shard's state as fp32, through its storages.
template <class Weight, class Master, class Moments>
struct StateView {
  using WeightType = Weight;
  using MasterType = Master;
  using MomentsType = Moments;
  static constexpr int granule = granule_of<Moments>;

  StateArrays arrays;

  template <class V>
  [[nodiscard]] ZEROCORE_KERNEL V master(std::int64_t at) const {
    return Master::load(master_block<V>(at));
  }

  /// Also rounds the weights, where they are kept.
  template <class V>
  ZEROCORE_KERNEL void set_master(std::int64_t at, const V& value, const typename V::Bits& random = one_half) const {
    auto block = master_block<V>(at);
    block.random = random;
    const auto weight = Master::store(block, value);
    using Stored = std::conditional_t<std::is_same_v<decltype(weight), const V>, Weight, std::uint16_t>;
    if (has_weights()) weight.store(reinterpret_cast<Stored*>(weights() + at));
  }

  template <class V>
  [[nodiscard]] ZEROCORE_KERNEL V moment(int index, std::int64_t at) const {
    return Moments::load(moment_block<V>(index, at));
  }

  template <class V>
  ZEROCORE_KERNEL void set_moment(int index, std::int64_t at, const V& value,
                                  const typename V::Bits& random = one_half) const {
    auto block = moment_block<V>(index, at);
    block.random = random;
    Moments::store(block, value);
  }

 private:
  using Scale = typename ScaleOf<Moments>::Type;

  [[nodiscard]] ZEROCORE_KERNEL bool has_weights() const { return keeps_weights<Master> || arrays.weights != nullptr; }
  [[nodiscard]] ZEROCORE_KERNEL Weight* weights() const { return element<Weight>(arrays.weights, 0); }

  template <class T>
  ZEROCORE_KERNEL static T* element([[maybe_unused]] std::byte* array, [[maybe_unused]] std::int64_t index) {
    if constexpr (std::is_void_v<T>) {
      return nullptr;
    } else {
      return in_global_memory(reinterpret_cast<T*>(array)) + index;
    }
  }

  template <class V>
  [[nodiscard]] ZEROCORE_KERNEL auto master_block(std::int64_t at) const {
    using Element = typename Master::Element;
    return MasterBlock<V, Weight, Element>{keeps_weights<Master> ? weights() + at : nullptr,
                                           element<Element>(arrays.master, at)};
  }

  template <class V>
  [[nodiscard]] ZEROCORE_KERNEL auto moment_block(int index, std::int64_t at) const {
    using Element = typename Moments::Element;
    std::byte* array = arrays.moments + index * arrays.moment_stride;
    return MomentBlock<V, Element, Scale>{
        element<Element>(array, at),
        element<Scale>(array + arrays.scales_offset, static_cast<std::int64_t>(to_size(at) / granule)),
        (arrays.squared >> index & 1U) != 0};
  }
};

/// The factor that unscales and clips a gradient. It may lie outside fp32's range, so it is applied in two parts.
struct Multiplier {
  float power_of_two;
  float rest;

  static Multiplier of(double factor) {
    const bool in_range = factor == 0 || (factor > 0x1p-100 && factor < 0x1p100);
    const double power = in_range ? 1 : factor < 1 ? 0x1p-100 : 0x1p100;
    return {static_cast<float>(power), static_cast<float>(factor / power)};
  }
};

/// One row's elements of a MatrixRule's direction or result, in fp32 or bf16.
struct MatrixElements {
  std::byte* data = nullptr;
  bool narrow = false;

  template <class V>
  [[nodiscard]] ZEROCORE_KERNEL V load(std::int64_t at) const {
    return narrow ? V::load(as<bf16>() + at) : V::load(as<float>() + at);
  }

  template <class V>
  ZEROCORE_KERNEL void store(std::int64_t at, const V& values) const {
    narrow ? values.store(as<bf16>() + at) : values.store(as<float>() + at);
  }

 private:
  template <class T>
  [[nodiscard]] ZEROCORE_KERNEL T* as() const {
    return in_global_memory(reinterpret_cast<T*>(data));
  }
};

struct NoMatrixElements {};

template <class V>
ZEROCORE_KERNEL void move_average(float* average, std::int64_t at, const V& master, float rate) {
  const V before = V::load(in_global_memory(average) + at);
  (before + (master - before) * rate).store(in_global_memory(average) + at);
}

/// Unscales, clips, updates and rounds, in one pass.
template <class View, class Rule>
struct UpdateKernel {
  struct Row {
    std::int64_t offset;
    std::int64_t size;
    typename Rule::Coefficients coefficients;
    std::uint32_t counter = 0;  ///< For the random bits of its first element.
  };
  static constexpr int granule = View::granule;
  static constexpr std::size_t count = Rule::moments.size();
  static constexpr int moments = static_cast<int>(count);
  static constexpr std::uint32_t squared = squared_bits(Rule::moments);

  View state;
  const void* gradients;
  Multiplier multiplier;
  bool narrow = false;                       ///< The gradients have the weights' 16-bit type, and are not fp32.
  std::uint32_t* non_finite_flag = nullptr;  ///< Is set to 1 if a new master is infinite or NaN.
  float* average = nullptr;                  ///< The moving average of the masters, if one is kept.
  float average_rate = 0;
  std::conditional_t<MatrixRule<Rule>, MatrixElements, NoMatrixElements> matrix{};

  template <class V>
  ZEROCORE_KERNEL void apply(const Row& row, std::int64_t at) const {
    UpdateBlock<V, count> values = load<V>(row, at);
    if constexpr (MatrixRule<Rule>) {
      static_cast<void>(Rule::direction(row.coefficients, values));
      Rule::apply(row.coefficients, values, matrix.template load<V>(at));
    } else {
      if constexpr (LayerwiseRule<Rule>) {
        V terms[Rule::norm_count];
        Rule::measure(row.coefficients, values, terms);
      }
      Rule::apply(row.coefficients, values);
    }
    store(row, at, values);
  }

  template <class V>
  [[nodiscard]] ZEROCORE_KERNEL UpdateBlock<V, count> load(const Row& row, std::int64_t at) const {
    const std::int64_t index = row.offset + at;
    UpdateBlock<V, count> values;
    values.gradient = gradient<V>(index);
    if (__builtin_expect(multiplier.power_of_two != 1, 0)) values.gradient *= multiplier.power_of_two;
    values.gradient *= multiplier.rest;
    values.weight = state.template master<V>(index);
    ZEROCORE_DETAIL_UNROLL for (int m = 0; m < moments; ++m) values.moment[m] = known().template moment<V>(m, index);
    return values;
  }

 private:
  template <class V>
  ZEROCORE_KERNEL void store(const Row& row, std::int64_t at, const UpdateBlock<V, count>& values) const {
    const std::int64_t index = row.offset + at;
    const RandomBits<typename V::Bits> random(row.counter, at);
    if (__builtin_expect(values.weight.any_non_finite(), 0)) flag_non_finite(values.weight, row.size - at);
    if (__builtin_expect(average != nullptr, 0)) move_average(average, index, values.weight, average_rate);
    state.set_master(index, values.weight, random.draw(0));
    ZEROCORE_DETAIL_UNROLL for (int m = 0; m < moments; ++m) {
      V moment = values.moment[m];
      // Padding may hold anything, and a block's scale must not depend on it.
      if constexpr (granule > 1) clear_padding(moment, row.size - at);
      known().set_moment(m, index, moment, random.draw(1 + m));
    }
  }

  /// With `squared` as a constant, each moment compiles only one branch of its storage.
  [[nodiscard]] ZEROCORE_KERNEL View known() const {
    View view = state;
    view.arrays.squared = squared;
    return view;
  }

  template <class V>
  ZEROCORE_KERNEL void flag_non_finite(V masters, std::int64_t remaining) const {
    clear_padding(masters, remaining);
    if (non_finite_flag == nullptr || !masters.any_non_finite()) return;
#if defined(__CUDA_ARCH__)
    *in_global_memory(non_finite_flag) = 1;
#else
    __atomic_store_n(non_finite_flag, 1, __ATOMIC_RELAXED);
#endif
  }

  template <class V>
  [[nodiscard]] ZEROCORE_KERNEL V gradient(std::int64_t index) const {
    using Weight = typename View::WeightType;
    if constexpr (!std::is_same_v<Weight, float>) {
      // Adding zero does what widening into a sum does: it turns -0 into 0.
      if (narrow) return V::load(in_global_memory(static_cast<const Weight*>(gradients)) + index) + 0.0F;
    }
    return V::load(in_global_memory(static_cast<const float*>(gradients)) + index);
  }
};

/// Moves the average alone. It needs no moments, so one kernel serves every rule.
template <class View>
struct AverageKernel {
  using Row = detail::Row;
  static constexpr int granule = 1;

  View state;
  float* average;
  float rate;

  template <class V>
  ZEROCORE_KERNEL void apply(const Row& row, std::int64_t at) const {
    move_average(average, row.offset + at, state.template master<V>(row.offset + at), rate);
  }
};

/// Makes weights from masters, for a storage that keeps none. Its own `store` decides their bits, as at every stage,
/// and storing what was loaded changes nothing else.
template <class View, class Weight>
struct CastKernel {
  using Row = detail::Row;
  static constexpr int granule = 1;

  View state;
  Weight* weights;

  template <class V>
  ZEROCORE_KERNEL void apply(const Row& row, std::int64_t at) const {
    const V master = state.template master<V>(row.offset + at);
    if constexpr (std::is_same_v<typename View::MasterType, CastOnGather>) {  // which spares writing the masters
      master.store(in_global_memory(weights) + row.offset + at);
    } else {
      View into = state;
      into.arrays.weights = reinterpret_cast<std::byte*>(weights);
      into.set_master(row.offset + at, master);
    }
  }
};

/// Names one of a parameter's arrays: its master, one of its moments, the moving average of its master, or its working
/// weights.
struct StateField {
  int moment = -1;

  static constexpr StateField average() { return {-2}; }
  static constexpr StateField working() { return {-3}; }  ///< See Chunk::has_working_weights.

  [[nodiscard]] bool is_master() const { return moment == -1; }
  [[nodiscard]] bool is_average() const { return moment == average().moment; }
  [[nodiscard]] bool is_working() const { return moment == working().moment; }
};

/// Moves a master or a moment between a shard's state and plain floats, which are not padded. It runs on the host only.
template <class View>
struct CodecKernel {
  using Row = detail::Row;
  static constexpr int granule = View::granule;

  View state;
  StateField field;
  const float* in;
  float* out;

  template <class V>
  ZEROCORE_DETAIL_INLINE void apply(const Row& row, std::int64_t at) const {
    const std::int64_t index = row.offset + at;
    const bool partial = row.size - at < V::size;
    float padded[to_size(V::size)];
    if (out != nullptr) {
      const V value =
          field.is_master() ? state.template master<V>(index) : state.template moment<V>(field.moment, index);
      value.store(partial ? padded : out + at);
      if (partial) memcpy(out + at, padded, to_size(row.size - at) * sizeof(float));
    } else {
      if (partial) memcpy(memset(padded, 0, sizeof(padded)), in + at, to_size(row.size - at) * sizeof(float));
      const V value = V::load(partial ? padded : in + at);
      field.is_master() ? state.set_master(index, value) : state.set_moment(field.moment, index, value);
    }
  }
};

}  // namespace zerocore::detail
