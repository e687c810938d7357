// What a MatrixRule's transform does besides its products. Those take nearly all of its time, so these are plain.
#pragma once

#include <cmath>
#include <cstdint>

#include <zerocore/model/tensor_part.hpp>
#include <zerocore/numeric/kernel.hpp>

namespace zerocore::detail {

/// Scales matrices that have been measured. It reads their statistics itself, so the host does not wait for a GPU.
template <class T>
struct NormalizeKernel {
  struct Row {
    std::int64_t offset;
    std::int64_t size;
    const GradientStats* stats;
    const GradientStats* like;  ///< If there are any, `norm` is a multiple of theirs.
  };
  static constexpr int granule = 1;

  T* matrices;
  double norm;
  double eps;

  template <class V>
  ZEROCORE_KERNEL void apply(const Row& row, std::int64_t at) const {
    const double found = std::sqrt(in_global_memory(row.stats)->squares), divisor = found < eps ? eps : found;
    const double wanted = row.like == nullptr ? norm : norm * std::sqrt(in_global_memory(row.like)->squares);
    T* const values = in_global_memory(matrices) + row.offset + at;
    (V::load(values) * static_cast<float>(divisor == 0 ? 0 : wanted / divisor)).store(values);
  }
};

template <class From, class To>
struct ConvertKernel {
  using Row = detail::Row;
  static constexpr int granule = 1;

  const From* from;
  To* to;

  template <class V>
  ZEROCORE_KERNEL void apply(const Row& row, std::int64_t at) const {
    V::load(from + row.offset + at).store(to + row.offset + at);
  }
};

/// Copies a block of a symmetric matrix to the other side of the diagonal. Neighbouring threads read neighbouring
/// columns, and each writes a whole vector.
template <class T>
struct MirrorKernel {
  using Row = detail::Row;  ///< `source` is where the block starts, and `offset` where its image does.
  static constexpr int granule = 1;
  /// The block's rows, and the matrix's side, are multiples of this.
  static constexpr std::int64_t alignment = 16;

  T* matrices;
  std::int64_t side;
  std::int64_t columns;  ///< Of the block.

  template <class V>
  ZEROCORE_KERNEL void apply(const Row& row, std::int64_t at) const {
    const std::int64_t column = at / V::size % columns, first_row = at / V::size / columns * V::size;
    const T* const from = in_global_memory(matrices) + row.source + first_row * side + column;
    T* const to = in_global_memory(matrices) + row.offset + column * side + first_row;
    if constexpr (V::on_gpu) {
      V::load_singly(from, V::size, side).store(to);
    } else {
      for (int lane = 0; lane < V::size; ++lane) to[lane] = from[lane * side];
    }
  }
};

/// Runs `Work::operator()(row, begin, end)` on runs of single elements.
template <class Work>
struct ElementKernel {
  using Row = detail::Row;
  static constexpr int granule = 1;

  Work work;

  template <class V>
  ZEROCORE_KERNEL void apply(const Row& row, std::int64_t at) const {
    work(row, at, at + V::size < row.size ? at + V::size : row.size);
  }
};

template <class T>
struct AddToDiagonal {
  T* matrices;
  std::int64_t side;
  float value;

  ZEROCORE_KERNEL void operator()(const Row& row, std::int64_t begin, std::int64_t end) const {
    ZEROCORE_DETAIL_KEEP_ROLLED for (std::int64_t i = begin; i < end; ++i) {
      T& element = in_global_memory(matrices)[row.offset + i * (side + 1)];
      element = T(static_cast<float>(element) + value);
    }
  }
};

/// Moves each row's running mean of squares towards that of the row as it was measured. One that is not finite starts
/// again, so that writing its weights mends a parameter.
struct AdvanceRowMoments {
  float* moments;
  const GradientStats* stats;
  double columns;
  double decay;

  ZEROCORE_KERNEL void operator()(const Row&, std::int64_t begin, std::int64_t end) const {
    ZEROCORE_DETAIL_KEEP_ROLLED for (std::int64_t i = begin; i < end; ++i) {
      float& moment = in_global_memory(moments)[i];
      const double before = bit_cast<std::uint32_t>(moment) < float_infinity ? double{moment} : 0;
      moment = static_cast<float>(decay * before + (1 - decay) * in_global_memory(stats)[i].squares / columns);
    }
  }
};

template <class T>
struct DivideRows {
  T* matrices;
  const float* moments;  ///< Indexed by Row::source.
  std::int64_t columns;
  float eps;

  ZEROCORE_KERNEL void operator()(const Row& row, std::int64_t begin, std::int64_t end) const {
    ZEROCORE_DETAIL_KEEP_ROLLED for (std::int64_t line = begin / columns; begin < end; ++line) {
      const float divisor = std::sqrt(in_global_memory(moments)[row.source + line]) + eps;
      const float factor = divisor > 0 ? 1 / divisor : 0;
      ZEROCORE_DETAIL_KEEP_ROLLED for (; begin < end && begin < (line + 1) * columns; ++begin) {
        T& element = in_global_memory(matrices)[row.offset + begin];
        element = T(static_cast<float>(element) * factor);
      }
    }
  }
};

/// A stretch of a whole tensor, as it arrives from the ranks: all that one tensor-parallel part has of it, then all
/// that the next has, and so on.
struct ByParts {
  Interleaving cut;
  std::int64_t begin = 0;
  std::int64_t end = 0;

  /// Where a part's elements start, less the number that it has before the stretch.
  [[nodiscard]] ZEROCORE_KERNEL std::int64_t origin(std::int64_t part) const {
    return in_earlier_parts(part, end) - in_earlier_parts(part + 1, begin);
  }

 private:
  [[nodiscard]] ZEROCORE_KERNEL std::int64_t in_earlier_parts(std::int64_t part, std::int64_t position) const {
    const std::int64_t turns = position / (cut.parts * cut.run), rest = position - turns * cut.parts * cut.run;
    return turns * part * cut.run + (rest < part * cut.run ? rest : part * cut.run);
  }
};

/// Copies one matrix out of such a stretch, or back. Row::source is the position of its first element in the whole.
template <class T>
struct Rearrange {
  T* matrices;
  T* arrived;
  ByParts stretch;
  std::int64_t columns;
  std::int64_t pitch;  ///< From one of its rows to the next, in the whole.
  bool back;

  ZEROCORE_KERNEL void operator()(const Row& row, std::int64_t begin, std::int64_t end) const {
    const Interleaving& cut = stretch.cut;
    ZEROCORE_DETAIL_KEEP_ROLLED while (begin < end) {
      const std::int64_t line = begin / columns, position = row.source + line * pitch + (begin - line * columns);
      const std::int64_t run = position / cut.run, turn = run / cut.parts, within = position - run * cut.run;
      T* there = in_global_memory(arrived) + (stretch.origin(run - turn * cut.parts) + turn * cut.run + within);
      const std::int64_t run_end = begin + cut.run - within;
      ZEROCORE_DETAIL_KEEP_ROLLED for (; begin < end && begin < run_end && begin < (line + 1) * columns; ++begin) {
        T& here = in_global_memory(matrices)[row.offset + begin];
        back ? * there++ = here : here = *there++;
      }
    }
  }
};

}  // namespace zerocore::detail
