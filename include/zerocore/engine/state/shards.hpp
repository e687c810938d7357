#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>
#include <vector>

#include <zerocore/binding/placing.hpp>
#include <zerocore/engine/context.hpp>
#include <zerocore/engine/ranks/partition.hpp>

namespace zerocore::detail {

/// On the disk, these only count the bytes. See Homes.
struct HomeBuffers {
  Buffer weights;
  Buffer sum;
  Buffer master;
  Buffer moments;
};

/// This rank's shard of one chunk. It has no pieces and no memory if the chunk lives on other ranks.
struct Shard : PlacedChunk {
  std::size_t index;
  std::uint32_t squared;  ///< See StateArrays.
  Partition among_shards;
  Partition among_replicas;

  std::vector<Piece> pieces;
  std::vector<Row> rows;            ///< The pieces, as kernels take them.
  std::vector<std::uint64_t> keys;  ///< For the random bits of each of the chunk's parameters.
  /// What this rank takes gradient statistics of. Replicas divide a shard among themselves for that, and the rows'
  /// offsets count from the start of this rank's share.
  std::vector<Piece> measured;
  std::vector<Row> measured_rows;

  Buffer whole;
  HomeBuffers home;

  ZEROCORE_DETAIL_RARE Shard(const Context& context, const PlacedChunk& placed, std::size_t number)
      : PlacedChunk(placed),
        index(number),
        squared(squared_bits(context.moments(chunk))),
        among_shards(context.splits.among_shards(chunk)),
        among_replicas(context.splits.among_replicas(chunk)) {
    if (!chunk.held()) return;
    pieces = context.layout.pieces(chunk, chunk.own_shard());
    set_seed(context.manifest, context.settings.seed);
    const std::int64_t first = among_replicas.own_offset();
    for (const Piece& piece : pieces) {
      rows.push_back({piece.in_shard, piece.size, piece.in_chunk});
      const std::int64_t begin = std::max(piece.in_shard, first);
      const std::int64_t size = std::min(piece.in_shard + piece.size, first + among_replicas.share()) - begin;
      if (size <= 0) continue;
      const std::int64_t skipped = begin - piece.in_shard;
      measured.push_back({piece.param, piece.in_param + skipped, piece.in_chunk + skipped, begin, size});
      measured_rows.push_back({begin - first, size, begin - first});
    }
  }

  void set_seed(const Manifest& manifest, std::uint64_t seed) {
    keys.clear();
    for (const ParamId param : chunk.params) keys.push_back(parameter_key(seed, manifest.name(param)));
  }

  /// What lies in a member's share of one of the two partitions above. `in_shard` counts from the start of the share,
  /// and `in_chunk` from that of the partition's whole.
  [[nodiscard]] std::vector<Piece> pieces_of(const Layout& layout, const Partition& partition, int member) const {
    if (&partition == &among_shards) return layout.pieces(chunk, member);
    std::vector<Piece> found;
    const std::int64_t first = member * partition.share();
    for (const Piece& piece : pieces) {
      const std::int64_t shift = piece.in_param - piece.in_shard;
      const Piece part = piece.within(first + shift, first + partition.share() + shift);
      if (part.size > 0) found.push_back({part.param, part.in_param, part.in_shard, part.in_shard - first, part.size});
    }
    return found;
  }

  [[nodiscard]] bool offloaded() const { return residence.offloaded(); }

  /// This shard's slice of the resident weights.
  [[nodiscard]] Place in_whole() const { return {whole, among_shards.own_offset() * weight_bytes()}; }

  /// The weights that an update writes.
  [[nodiscard]] Place weights() const {
    return home.weights->bytes == 0 && chunk.weights_resident() ? in_whole() : Place{home.weights};
  }

  /// Where this shard starts in the gradient sum, in bytes. Below stage 2 the sum is whole.
  [[nodiscard]] std::int64_t sum_offset() const {
    return chunk.stage < 2 ? among_shards.own_offset() * sum_bytes() : 0;
  }
  [[nodiscard]] std::int64_t measured_offset() const {
    return sum_offset() + among_replicas.own_offset() * sum_bytes();
  }

  /// The stream on which its state is worked on.
  [[nodiscard]] StreamRole stream() const {
    return residence.memory == Memory::device || residence.windowed() ? StreamRole::compute : StreamRole::host;
  }
};

/// Owns all lasting memory: every chunk's shard, and where it lives. The homes are allocated later, by
/// `allocate_homes`.
class Shards {
 public:
  ZEROCORE_DETAIL_RARE explicit Shards(Context& context) : context_(context) {
    AnyPlacement& placement = *context.policies.placement;
    const bool accelerated = context.streams.accelerated();
    const std::vector<PlacedChunk> chunks = place_chunks(context.layout, context.formats, placement, accelerated);
    reserves_ = {chunks, accelerated && placement.adapts(), stretch_bytes(context.settings),
                 placement.page_memory_bytes()};
    shards_.reserve(chunks.size());
    for (const PlacedChunk& placed : chunks) {
      Shard& shard = shards_.emplace_back(context, placed, shards_.size());
      shard.whole = allocate(shard, context.streams.device_memory(), MemoryKind::weights, shard.whole_bytes());
    }
  }

  Shard& operator[](std::size_t chunk) { return shards_[chunk]; }
  Shard& of(ParamId param) { return shards_[context_.layout.locate(param).chunk]; }
  auto begin() { return shards_.begin(); }
  auto end() { return shards_.end(); }
  [[nodiscard]] auto begin() const { return shards_.begin(); }
  [[nodiscard]] auto end() const { return shards_.end(); }
  [[nodiscard]] std::size_t size() const { return shards_.size(); }
  [[nodiscard]] const Reserves& reserves() const { return reserves_; }
  /// See Reserves::gradients_on_host. It is there once any trainable chunk has lived behind the bus.
  [[nodiscard]] const std::array<Buffer, 2>& gradient_staging() const { return gradient_staging_; }

  /// Gives a chunk its first home. If that throws OutOfMemory, nothing has changed.
  ZEROCORE_DETAIL_RARE void allocate_homes(std::size_t index, Memory memory) {
    shards_[index].home = allocate_home(shards_[index], memory);
    shards_[index].residence.memory = memory;
  }

  /// Gives it another, in the same way. Neither is the disk.
  ZEROCORE_DETAIL_RARE void move(std::size_t index, Memory to, bool with_sum) {
    Shard& shard = shards_[index];
    HomeBuffers home = allocate_home(shard, to);
    context_.copy(shard.chunk, {home.weights}, shard.weights(), home.weights->bytes);
    if (with_sum) context_.copy(shard.chunk, {home.sum}, {shard.home.sum}, home.sum->bytes);
    context_.copy(shard.chunk, {home.master}, {shard.home.master}, home.master->bytes);
    context_.copy(shard.chunk, {home.moments}, {shard.home.moments}, home.moments->bytes);
    shard.home = std::move(home);
    shard.residence.memory = to;
  }

 private:
  ZEROCORE_DETAIL_RARE Buffer allocate(const Shard& shard, Memory memory, MemoryKind kind, std::int64_t bytes) {
    if (Buffer buffer = context_.allocator.try_allocate(memory, kind, bytes)) return buffer;
    throw context_.allocator.shortage(
        memory, bytes, text("the ", to_string(kind), " of unit ", in_quotes(context_.unit_name(shard.chunk))));
  }

  ZEROCORE_DETAIL_RARE HomeBuffers allocate_home(const Shard& shard, Memory memory) {
    PlacedChunk there = static_cast<const PlacedChunk&>(shard);
    there.residence.memory = memory;
    for (std::size_t slot = 0; slot < gradient_staging_.size(); ++slot) {
      if (gradient_staging_[slot] || !there.residence.behind_bus() || !shard.chunk.trainable || !shard.chunk.held())
        continue;
      gradient_staging_[slot] = context_.allocator.allocate(
          Memory::host, MemoryKind::buffers, reserves_.gradients_on_host.bytes[slot], "downloading gradients");
    }
    const auto of = [&](Array array) { return allocate(shard, memory, kind_of[array], there.bytes_at_home()[array]); };
    return {of(Array::weights), of(Array::sum), of(Array::master), of(Array::moments)};
  }

  Context& context_;
  std::vector<Shard> shards_;
  Reserves reserves_;
  std::array<Buffer, 2> gradient_staging_;
};

}  // namespace zerocore::detail
