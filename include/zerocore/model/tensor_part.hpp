#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

namespace zerocore {

/// The part of a tensor-parallel parameter that this rank holds. The parts are equal, and each is row-major.
struct TensorPart {
  int axis = 0;
  int parts = 1;  ///< It divides the extent of that axis, and the number of ranks that hold the unit.
  int index = 0;  ///< This rank's. It is the only thing in a manifest that may differ between ranks.
  /// The axis consists of this many equal stretches, each of which is cut, as in a fused QKV projection.
  int segments = 1;
  /// Parameters with as many parts have the same index on a rank, unless they differ in this label.
  int grouping = 0;
};

namespace detail {

/// How parts make up a whole tensor in row-major order: they take turns, with `run` elements each.
struct Interleaving {
  std::int64_t parts = 1;
  std::int64_t run = 1;

  /// Where an element of a part lies in the whole.
  [[nodiscard]] std::int64_t in_whole(std::int64_t part, std::int64_t at) const {
    return (at / run * parts + part) * run + at % run;
  }

  /// How many of a part's elements lie before a position in the whole.
  [[nodiscard]] std::int64_t before(std::int64_t part, std::int64_t position) const {
    return position / (parts * run) * run + std::clamp<std::int64_t>(position % (parts * run) - part * run, 0, run);
  }

  /// Calls `see(position in the whole, elements so far, count)` for each run among some elements of a part.
  template <class See>
  void for_each_run(std::int64_t part, std::int64_t first, std::int64_t count, const See& see) const {
    for (std::int64_t done = 0; done < count;) {
      const std::int64_t length = parts == 1 ? count : std::min(count - done, run - (first + done) % run);
      see(in_whole(part, first + done), done, length);
      done += length;
    }
  }

  /// Copies some elements of a part from a stretch of the whole, which starts at `origin`.
  void extract(std::int64_t part, std::int64_t first, std::span<float> out, const float* whole,
               std::int64_t origin = 0) const {
    for_each_run(part, first, std::ssize(out), [&](std::int64_t at, std::int64_t done, std::int64_t count) {
      std::copy_n(whole + (at - origin), count, out.data() + done);
    });
  }

  /// The reverse.
  void insert(std::int64_t part, std::int64_t first, std::span<const float> in, float* whole,
              std::int64_t origin = 0) const {
    for_each_run(part, first, std::ssize(in), [&](std::int64_t at, std::int64_t done, std::int64_t count) {
      std::copy_n(in.data() + done, count, whole + (at - origin));
    });
  }
};

}  // namespace detail
}  // namespace zerocore
