#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include <zerocore/engine/state/shards.hpp>

namespace zerocore::detail {

/// Calls `see(piece)` for what lies in [begin, end) of the shard, of each of some pieces that are in order.
template <class See>
void for_each_piece_in(std::span<const Piece> pieces, std::int64_t begin, std::int64_t end, const See& see) {
  auto piece = std::ranges::partition_point(pieces, [&](const Piece& p) { return p.in_shard + p.size <= begin; });
  for (; piece != pieces.end() && piece->in_shard < end; ++piece) {
    const std::int64_t shift = piece->in_param - piece->in_shard;
    see(piece->within(begin + shift, end + shift));
  }
}

/// A run of one shard's state that is in memory: the whole shard, a page from the disk, or a copy in a window. An array
/// that is not there has no buffer. Positions are in elements, from the start of the shard.
struct Span {
  const Shard* shard;
  std::int64_t origin;    ///< The position of each array's first element.
  std::int64_t capacity;  ///< How many elements the arrays are laid out for.
  std::int64_t begin;     ///< With `end`, the elements to work on.
  std::int64_t end;
  PerArray<Place> places;

  [[nodiscard]] Place weights_at(std::int64_t at) const {
    return element(Array::weights, 0, at, shard->weight_bytes());
  }
  [[nodiscard]] Place sum_at(std::int64_t at, DataType type) const {
    return element(Array::sum, 0, at, bytes_of(type));
  }
  [[nodiscard]] Place average_at(std::int64_t at) const {
    return element(Array::moments, shard->format.average_offset(capacity), at, sizeof(float));
  }

  [[nodiscard]] std::byte* data(Array array) const { return places[array].buffer ? places[array].data() : nullptr; }

  [[nodiscard]] StateArrays arrays() const {
    return {data(Array::weights),
            data(Array::master),
            data(Array::moments),
            shard->format.moment_stride(capacity),
            shard->format.scales_offset(capacity),
            shard->squared};
  }

  [[nodiscard]] std::array<Allocation*, all_arrays.size()> allocations() const {
    std::array<Allocation*, all_arrays.size()> all{};
    std::ranges::transform(places, all.begin(), [](const Place& place) { return place.buffer.get(); });
    return all;
  }

  [[nodiscard]] bool is_on_host() const {
    return std::ranges::none_of(
        allocations(), [](Allocation* allocation) { return allocation && allocation->memory == Memory::device; });
  }

  /// Calls `copy(place here, place in other, bytes)` for each run of bytes that holds a field in [begin, end).
  template <class Copy>
  void pair_with(const Span& other, StateField field, const Copy& copy) const {
    const ChunkFormat& format = shard->format;
    const std::int64_t count = round_up(end - begin, element_alignment);
    const auto pair = [&](Array array, const auto& start_in, std::int64_t bytes_each, std::int64_t granule = 1) {
      if (!places[array].buffer || bytes_each == 0) return;
      const auto find = [&](const Span& span) {
        return span.places[array] + (start_in(span.capacity) + (begin - span.origin) / granule * bytes_each);
      };
      if (find(*this).data() != find(other).data()) copy(find(*this), find(other), count / granule * bytes_each);
    };
    const auto first = [](std::int64_t) { return 0; };
    const auto moment = [&](std::int64_t room) { return field.moment * format.moment_stride(room); };
    if (field.is_master()) {
      pair(Array::weights, first, shard->weight_bytes());
      pair(Array::master, first, format.master_bytes);
    } else if (field.is_average()) {
      pair(
          Array::moments, [&](std::int64_t room) { return format.average_offset(room); }, sizeof(float));
    } else {
      pair(Array::moments, moment, format.moment_bytes);
      pair(
          Array::moments, [&](std::int64_t room) { return moment(room) + format.scales_offset(room); },
          format.scale_bytes, format.granule);
    }
  }

 private:
  [[nodiscard]] Place element(Array array, std::int64_t start, std::int64_t at, std::int64_t bytes_each) const {
    return places[array] + (start + (at - origin) * bytes_each);
  }
};

}  // namespace zerocore::detail
