#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <numeric>
#include <vector>

#include <zerocore/layout/formats.hpp>
#include <zerocore/layout/layout.hpp>
#include <zerocore/layout/memory_usage.hpp>

// The sizes of all that is allocated for a chunk. The engine and `plan` both take them from here.

namespace zerocore::detail {

inline Formats with_average(Formats formats, bool kept) {
  formats.averages = kept;
  return formats;
}

/// What a schedule of matrices is made from.
struct MatrixSettings {
  const Manifest& manifest;
  const Layout& layout;
  const Formats& formats;
  bool in_bf16;              ///< They are exchanged and multiplied in bf16, and not in fp32.
  std::int64_t chunk_bytes;  ///< A wave has at least this much for each rank.
};

/// What lives in a chunk's home.
enum class Array { weights, sum, master, moments };
inline constexpr std::array all_arrays{Array::weights, Array::sum, Array::master, Array::moments};

template <class T>
struct PerArray : std::array<T, all_arrays.size()> {
  T& operator[](Array which) { return this->data()[static_cast<std::size_t>(which)]; }
  const T& operator[](Array which) const { return this->data()[static_cast<std::size_t>(which)]; }
};

struct ArrayBytes : PerArray<std::int64_t> {
  [[nodiscard]] std::int64_t total() const { return std::accumulate(begin(), end(), std::int64_t{0}); }
};

inline constexpr PerArray<MemoryKind> kind_of{
    {MemoryKind::weights, MemoryKind::gradients, MemoryKind::masters, MemoryKind::moments}};

/// Where a chunk's state lives, and which processor updates it.
struct Residence {
  Memory memory = Memory::host;
  bool accelerated = false;  ///< The model computes on a GPU,
  bool gpu_updates = false;  ///< which updates this chunk even when it does not hold it.

  /// It is not where the model computes.
  [[nodiscard]] bool offloaded() const { return memory != (accelerated ? Memory::device : Memory::host); }
  [[nodiscard]] bool behind_bus() const { return accelerated && offloaded(); }
  [[nodiscard]] bool windowed() const { return behind_bus() && gpu_updates; }
};

/// A chunk on one rank.
struct PlacedChunk {
  const Chunk& chunk;
  ChunkFormat format;
  Residence residence;

  [[nodiscard]] std::int64_t weight_bytes() const { return bytes_of(chunk.type); }
  [[nodiscard]] std::int64_t sum_bytes() const { return bytes_of(format.sum_type); }
  [[nodiscard]] bool keeps_weights() const { return chunk.weights_resident() || format.keeps_weights; }
  /// What a gather at stage 3 reads.
  [[nodiscard]] Array gathered_array() const { return format.keeps_weights ? Array::weights : Array::master; }
  [[nodiscard]] bool on_disk() const { return residence.memory == Memory::disk; }

  /// The update writes its shard's weights apart from the resident ones: those are on a GPU that does not update them,
  /// or are working weights.
  [[nodiscard]] bool has_copy_of_weights() const {
    return chunk.has_working_weights() ||
           (chunk.weights_resident() && chunk.trainable && residence.behind_bus() && !residence.gpu_updates);
  }

  /// Of the weights that are always whole, where the model computes.
  [[nodiscard]] std::int64_t whole_bytes() const {
    return chunk.held() && chunk.weights_resident() ? chunk.size() * weight_bytes() : 0;
  }

  /// For a run of its shard.
  [[nodiscard]] ArrayBytes bytes_for(std::int64_t elements) const {
    if (!chunk.held()) return {};
    const bool has_weights = chunk.weights_resident() ? has_copy_of_weights() : format.keeps_weights;
    return {{{has_weights ? elements * weight_bytes() : 0, chunk.trainable ? elements * sum_bytes() : 0,
              elements * format.master_bytes, format.average_offset(elements) + format.average_bytes(elements)}}};
  }

  [[nodiscard]] ArrayBytes bytes_at_home() const {
    ArrayBytes bytes = bytes_for(chunk.shard_size);
    if (chunk.held()) bytes[Array::sum] = chunk.sum_size() * sum_bytes();
    return bytes;
  }

  /// What the update of a run reads and writes, besides the sum.
  [[nodiscard]] std::int64_t state_bytes(std::int64_t elements) const {
    const ArrayBytes bytes = bytes_for(elements);
    return (keeps_weights() ? elements * weight_bytes() : 0) + bytes[Array::master] + bytes[Array::moments];
  }

  /// What one commit sends to an offloaded sum: the gradient as it is, or the ranks' mean of one shard.
  [[nodiscard]] std::int64_t downloaded_bytes() const {
    return chunk.sum_size() * (chunk.reduces_at_commit() ? sum_bytes() : weight_bytes());
  }
};

}  // namespace zerocore::detail
