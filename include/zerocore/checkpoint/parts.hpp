// Between the row-major order of a whole tensor and that of its tensor-parallel parts, a window at a time.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include <zerocore/model/tensor_part.hpp>
#include <zerocore/numeric/scalars.hpp>

namespace zerocore::detail::checkpoint {

/// Fills a window of one part, given `read(first, values)` for the whole.
template <class Read>
void read_part(const Interleaving& cut, std::int64_t part, std::int64_t first, std::span<float> values,
               const Read& read) {
  constexpr std::int64_t worth_a_read = 1 << 14;
  if (cut.parts == 1 || cut.run >= worth_a_read || values.empty()) {
    return cut.for_each_run(part, first, std::ssize(values),
                            [&](std::int64_t at, std::int64_t done, std::int64_t count) {
                              read(at, values.subspan(to_size(done), to_size(count)));
                            });
  }
  const std::int64_t origin = cut.in_whole(part, first);
  std::vector<float> stretch(to_size(cut.in_whole(part, first + std::ssize(values) - 1) + 1 - origin));
  read(origin, std::span(stretch));
  cut.extract(part, first, values, stretch.data(), origin);
}

/// Fills a window of the whole, given `read(part, first, values)`.
template <class Read>
void read_from_parts(const Interleaving& cut, std::int64_t first, std::span<float> values, const Read& read) {
  if (cut.parts == 1) return read(0, first, values);
  std::vector<float> stretch;
  for (std::int64_t part = 0; part < cut.parts; ++part) {
    const std::int64_t begin = cut.before(part, first);
    stretch.resize(to_size(cut.before(part, first + std::ssize(values)) - begin));
    if (!stretch.empty()) read(part, begin, std::span(stretch));
    cut.insert(part, begin, stretch, values.data(), first);
  }
}

}  // namespace zerocore::detail::checkpoint
