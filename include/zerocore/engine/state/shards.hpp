#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include <zerocore/engine/context.hpp>
#include <zerocore/engine/ranks/division.hpp>

namespace zerocore::detail {

/// What lives in a chunk's home. See Footprint.
struct HomeBuffers {
  Memory memory = Memory::host;
  Buffer weights;
  Buffer sum;
  Buffer master;
  Buffer moments;
};

/// This rank's part of one chunk.
struct Shard {
  const Chunk& chunk;
  ChunkFormat format;
  std::uint32_t squared;  ///< See StateArrays.
  Division among_shards;
  Division among_replicas;

  std::vector<Piece> pieces;
  std::vector<Row> rows;            ///< The pieces, as kernels take them.
  std::vector<std::uint64_t> keys;  ///< For the random bits of each of the chunk's parameters.
  /// The parts of the pieces that this rank measures: replicas divide them up. Offsets are within its part.
  std::vector<Piece> measured;
  std::vector<Row> measured_rows;

  Buffer whole;
  HomeBuffers home;
  bool offloaded = false;  ///< Its home is not where the model computes.

  ZEROCORE_DETAIL_RARE Shard(const Context& context, const Chunk& of)
      : chunk(of),
        format(context.formats.of(of)),
        squared(squared_bits(context.moments(of))),
        among_shards(Division::among_shards(of, context.peers.rank())),
        among_replicas(Division::among_replicas(of, context.peers.rank())),
        pieces(context.layout.pieces(of, among_shards.own())) {
    for (const ParamId param : of.params)
      keys.push_back(parameter_key(context.settings.seed, context.manifest.name(param)));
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

  [[nodiscard]] std::int64_t weight_bytes() const { return bytes_of(chunk.type); }
  [[nodiscard]] std::int64_t sum_bytes() const { return bytes_of(format.sum_type); }
  [[nodiscard]] bool keeps_weights() const { return chunk.weights_resident() || format.keeps_weights; }

  /// This shard's slice of the resident weights.
  [[nodiscard]] Place in_whole() const { return {whole, among_shards.own_offset() * weight_bytes()}; }

  /// The weights that an update writes.
  [[nodiscard]] Place weights() const {
    return home.weights->bytes == 0 && chunk.weights_resident() ? in_whole() : Place{home.weights};
  }

  [[nodiscard]] Place average() const { return {home.moments, format.average_offset(chunk.shard_size)}; }

  /// Where this shard starts in the gradient sum, in bytes. Below stage 2 the sum is whole.
  [[nodiscard]] std::int64_t sum_offset() const {
    return chunk.stage < 2 ? among_shards.own_offset() * sum_bytes() : 0;
  }
  [[nodiscard]] std::int64_t measured_offset() const {
    return sum_offset() + among_replicas.own_offset() * sum_bytes();
  }

  /// The queue on which its state is worked on.
  [[nodiscard]] Queue queue() const { return weights().buffer->memory == Memory::host ? Queue::host : Queue::compute; }
};

/// Owns all lasting memory: every chunk's shard, and where it lives.
class Shards {
 public:
  ZEROCORE_DETAIL_RARE explicit Shards(Context& context) : context_(context) {
    shards_.reserve(context.layout.chunks().size());
    const bool may_move = context.queues.accelerated() && context.policies.placement->adapts();
    for (const Chunk& chunk : context.layout.chunks()) {
      Shard& shard = shards_.emplace_back(context, chunk);
      const Memory home =
          context.queues.accelerated() ? context.policies.placement->place(info(shards_.size() - 1)) : Memory::host;
      shard.offloaded = home != context.queues.device_memory();
      shard.whole = allocate(shard, context.queues.device_memory(), MemoryKind::weights,
                             Footprint(chunk, shard.format, shard.offloaded).whole);
      shard.home = allocate_home(shard, home);
      staging_.fit(StagingNeeds(chunk, shard.format, shard.offloaded || may_move));
    }
  }

  Shard& operator[](std::size_t chunk) { return shards_[chunk]; }
  [[nodiscard]] std::size_t size() const { return shards_.size(); }
  [[nodiscard]] const StagingSizes& staging() const { return staging_; }

  [[nodiscard]] ChunkInfo info(std::size_t index) const {
    const Shard& shard = shards_[index];
    return {index, shard.chunk.unit, Footprint(shard.chunk, shard.format, false).at_home(), shard.home.memory};
  }

  [[nodiscard]] StateArrays arrays(const Shard& shard) const {
    return arrays(shard, shard.keeps_weights() ? shard.weights().data() : nullptr, shard.home.master->data,
                  shard.home.moments->data, shard.chunk.shard_size);
  }

  /// Arrays in a shard's format that have room for `elements`.
  [[nodiscard]] StateArrays arrays(const Shard& shard, std::byte* weights, std::byte* master, std::byte* moments,
                                   std::int64_t elements) const {
    return {weights,      master, moments, shard.format.moment_stride(elements), shard.format.scales_offset(elements),
            shard.squared};
  }

  /// Gives a chunk another home. If that throws OutOfMemory, it stays where it was.
  ZEROCORE_DETAIL_RARE void move(std::size_t index, Memory to, bool with_sum) {
    Shard& shard = shards_[index];
    HomeBuffers home = allocate_home(shard, to);
    context_.copy(shard.chunk, {home.weights}, shard.weights(), home.weights->bytes);
    if (with_sum) context_.copy(shard.chunk, {home.sum}, {shard.home.sum}, home.sum->bytes);
    context_.copy(shard.chunk, {home.master}, {shard.home.master}, home.master->bytes);
    context_.copy(shard.chunk, {home.moments}, {shard.home.moments}, home.moments->bytes);
    shard.home = std::move(home);
    shard.offloaded = to != context_.queues.device_memory();
  }

 private:
  ZEROCORE_DETAIL_RARE Buffer allocate(const Shard& shard, Memory memory, MemoryKind kind, std::int64_t bytes) {
    if (Buffer buffer = context_.allocator.try_allocate(memory, kind, bytes)) return buffer;
    throw context_.allocator.shortage(
        memory, bytes, text("the ", to_string(kind), " of unit ", in_quotes(context_.unit_name(shard.chunk))));
  }

  ZEROCORE_DETAIL_RARE HomeBuffers allocate_home(const Shard& shard, Memory memory) {
    const Footprint bytes(shard.chunk, shard.format, memory != context_.queues.device_memory());
    return {memory, allocate(shard, memory, MemoryKind::weights, bytes.weights),
            allocate(shard, memory, MemoryKind::gradients, bytes.sum),
            allocate(shard, memory, MemoryKind::masters, bytes.master),
            allocate(shard, memory, MemoryKind::moments, bytes.moments)};
  }

  Context& context_;
  std::vector<Shard> shards_;
  StagingSizes staging_;
};

}  // namespace zerocore::detail
