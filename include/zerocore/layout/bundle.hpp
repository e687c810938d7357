#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <tuple>
#include <vector>

#include <zerocore/layout/chunk.hpp>
#include <zerocore/model/manifest.hpp>

namespace zerocore::detail {

/// For a parameter under a MatrixRule.
inline std::vector<MatrixShape> matrices_of(const ParamSpec& spec) {
  if (!spec.matrices.empty()) return spec.matrices;
  if (spec.shape.size() == 2) return {{spec.shape[0], spec.shape[1], spec.shape[0] * spec.shape[1] > 0 ? 1 : 0}};
  fail<UsageError>("parameter ", in_quotes(spec.name), " has ", spec.shape.size(),
                   spec.shape.size() == 1 ? " dimension" : " dimensions", ", but the rule of its group, ", spec.group,
                   ", works on matrices. Put it in a group with another rule",
                   spec.shape.size() > 2 ? ", or declare the matrices that it holds with `matrices`" : "");
}

inline bool is_one_matrix(const ParamSpec& spec) {
  return spec.matrices.empty() || spec.shape == std::vector{spec.matrices.front().rows, spec.matrices.front().columns};
}

inline std::int64_t count_matrix_rows(const ParamSpec& spec) {
  std::int64_t rows = 0;
  for (const MatrixShape& shape : matrices_of(spec)) rows += shape.rows * shape.count;
  return rows;
}

/// A stretch of a whole parameter that one rank transforms: one matrix, or all that lie side by side.
struct Bundle {
  ParamId param;
  std::int64_t begin = 0;  ///< In the whole parameter.
  std::int64_t end = 0;
  std::vector<MatrixShape> shapes;
  int group = 0;
  std::size_t segment = 0;   ///< An index into its wave's.
  int owner = 0;             ///< The position, in the rank group, of the rank that transforms it.
  std::size_t in_owned = 0;  ///< Its number among those that this rank owns of its wave, if it does.
  /// Under a rule with a row moment: how many rows it has, and where they start in the parameter's and the owner's.
  std::int64_t moment_rows = 0;
  std::int64_t first_row = 0;
  std::int64_t in_moments = 0;

  [[nodiscard]] std::int64_t size() const { return end - begin; }

  /// What lies in it of a piece of one tensor-parallel part.
  [[nodiscard]] Piece overlap(const Interleaving& cut, int part, const Piece& piece) const {
    return piece.within(cut.before(part, begin), cut.before(part, end));
  }

  /// Whether its parts, end to end, are not yet its matrix in row-major order.
  [[nodiscard]] bool needs_rearranging(const Interleaving& cut) const {
    const std::int64_t turn = cut.parts * cut.run;
    return shapes.size() > 1 || shapes.front().count > 1 || (cut.parts > 1 && begin / turn != (end - 1) / turn);
  }

  /// The elements that its matrices take, each with its padding.
  [[nodiscard]] std::int64_t room() const {
    std::int64_t room = 0;
    for (const MatrixShape& shape : shapes)
      room += shape.count * round_up(shape.rows * shape.columns, element_alignment);
    return room;
  }

  /// In proportion to the multiplications of a Newton-Schulz iteration. Two of its three products are symmetric.
  [[nodiscard]] double cost() const {
    double cost = 0;
    for (const auto& [rows, columns, count] : shapes) {
      const auto shorter = static_cast<double>(std::min(rows, columns));
      cost += static_cast<double>(count) * shorter * (3 * static_cast<double>(rows * columns) + shorter * shorter);
    }
    return cost;
  }

  /// Sorting by this puts those that can share a batch next to each other.
  [[nodiscard]] auto order() const { return std::tuple(cost(), group, shapes.front().rows, shapes.front().columns); }
};

/// Matrices of one shape and group that lie end to end on their owner, and are transformed together.
struct BatchOfBundles {
  ParamId param;  ///< The first one's.
  int group;
  MatrixShape shape;
  std::int64_t offset;      ///< In elements, from the start of all that the rank owns of the wave.
  std::int64_t in_moments;  ///< -1 without a row moment.
};

/// For some of the bundles that one rank owns of a wave, in order. No batch joins across one that is left out, so none
/// is larger than with them all, for which the scratch was reserved.
inline std::vector<BatchOfBundles> batches_of(const std::vector<const Bundle*>& bundles) {
  std::vector<BatchOfBundles> batches;
  std::int64_t offset = 0;
  std::size_t last_bundle = 0;
  for (const Bundle* bundle : bundles) {
    std::int64_t in_moments = bundle->moment_rows > 0 ? bundle->in_moments : -1;
    for (const MatrixShape& shape : bundle->shapes) {
      BatchOfBundles* const last = batches.empty() ? nullptr : &batches.back();
      const bool joins = last != nullptr && last->group == bundle->group && last->shape.rows == shape.rows &&
                         last->shape.columns == shape.columns && bundle->in_owned <= last_bundle + 1;
      last_bundle = bundle->in_owned;
      joins ? void(last->shape.count += shape.count)
            : batches.push_back({bundle->param, bundle->group, shape, offset, in_moments});
      offset += shape.count * round_up(shape.rows * shape.columns, element_alignment);
      if (in_moments >= 0) in_moments += shape.count * shape.rows;
    }
  }
  return batches;
}

}  // namespace zerocore::detail
