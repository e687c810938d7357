#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include <zerocore/engine/flow/mover.hpp>
#include <zerocore/engine/flow/packed_gather.hpp>
#include <zerocore/engine/flow/staging.hpp>
#include <zerocore/engine/flow/use_order.hpp>
#include <zerocore/engine/state/homes.hpp>

namespace zerocore::detail {

/// Brings weights to the model: gathers at stage 3, and the spreading of new weights below it.
class WeightFlow {
 public:
  ZEROCORE_DETAIL_RARE WeightFlow(Context& context, Shards& shards, Homes& homes, DeferredUpdates& deferred,
                                  UseOrder& order, Mover& mover)
      : context_(context),
        shards_(shards),
        homes_(homes),
        deferred_(deferred),
        order_(order),
        mover_(mover),
        units_(context.manifest.unit_count()),
        staging_(context.allocator, context.transfers, context.streams.device_memory(), shards.reserves().weights,
                 "staging weights"),
        host_staging_(context.allocator, context.transfers, Memory::host, shards.reserves().cast_on_host,
                      "rounding weights"),
        packed_staging_(context.allocator, context.transfers, context.streams.device_memory(),
                        shards.reserves().packed_weights, "quantising weights") {}

  /// The parameters that the last update changed. The working weights of the others stay as they are.
  const BitSet* updated = nullptr;

  /// Whether gathering it concerns other ranks. That depends on the layout alone.
  [[nodiscard]] bool is_sharded(UnitId unit) const {
    return !std::ranges::all_of(context_.layout.chunks(unit), &Chunk::weights_resident);
  }

  /// No other rank has the elements that this one has.
  [[nodiscard]] bool is_on_this_rank_alone(UnitId unit) const {
    return std::ranges::all_of(context_.layout.chunks(unit), &Chunk::alone);
  }

  /// Finds room for a unit and for those likely to follow it, and returns up to `most` units that have to be fetched.
  /// `by_itself` keeps to those that need no other rank.
  std::vector<UnitId> reserve(UnitId unit, std::size_t most, bool by_itself) {
    std::vector<UnitId> fetch;
    const bool first = order_.is_at_start();
    std::erase(ahead_, unit);
    if (units_[unit.index()].chunks.empty()) {
      find_room(unit, true);
      fetch.push_back(unit);
    }
    order_.use(unit);
    if (!is_sharded(unit)) return {unit};
    std::erase_if(ahead_, [&](UnitId guess) { return !is_upcoming(guess) && drop(guess); });
    for (const UnitId next : upcoming()) {
      if (fetch.size() == most || (by_itself && !is_on_this_rank_alone(next))) break;
      if (first && deferred_.owes_update(next)) break;  // the device has nothing to do yet
      if (!units_[next.index()].chunks.empty() || !is_sharded(next)) continue;
      if (!find_room(next, false)) break;
      ahead_.push_back(next);
      fetch.push_back(next);
    }
    return fetch;
  }

  /// Takes part in gathering a unit for some ranks. What arrives goes to the `filler`, if there is one.
  void serve(UnitId unit, const RankSet& wanting, const Buffer& filler = {}) {
    deferred_.clear(unit, [&](std::size_t chunk) { all_gather(shards_[chunk]); });
    const bool wanted_here = wanting[to_size(context_.peers.rank())];
    for (std::size_t i = 0; i < context_.layout.chunks(unit).size(); ++i) {
      Shard& shard = shards_[context_.layout.first_chunk(unit) + i];
      if (shard.chunk.held() && !shard.chunk.weights_resident())
        serve(shard, filler || !wanted_here ? filler : units_[unit.index()].chunks[i], wanting);
    }
  }

  /// Waits for a reserved unit, and counts a handle to it.
  void acquire(UnitId unit) {
    for (const Buffer& buffer : units_[unit.index()].chunks) {
      context_.transfers.finish(*buffer);
      context_.streams.order(StreamRole::compute, *buffer);
    }
    mover_.give_way();
    if (homes_.any_disk()) read_ahead();
    ++handles_;
    ++units_[unit.index()].handles;
  }

  [[nodiscard]] bool is_only_handle(UnitId unit) const { return units_[unit.index()].handles == 1; }

  void release(UnitId unit) {
    --handles_;
    if (--units_[unit.index()].handles > 0) return;
    mover_.sample_free_memory();
    for (const Buffer& buffer : units_[unit.index()].chunks) context_.streams.note_model_work(*buffer);
    is_upcoming(unit) && is_sharded(unit) ? ahead_.push_back(unit) : static_cast<void>(drop(unit));
  }

  /// A pin holds an acquired unit as a handle does, but does not count as one. False if it is pinned already.
  bool pin(UnitId unit) {
    if (std::exchange(units_[unit.index()].pinned, true)) return false;
    ++units_[unit.index()].handles;
    return true;
  }

  /// Makes a unit's pin an ordinary handle, to be released. False if it has no pin.
  bool pin_to_handle(UnitId unit) {
    if (!std::exchange(units_[unit.index()].pinned, false)) return false;
    ++handles_;
    return true;
  }

  void require_no_handle(std::string_view call) const {
    for (std::size_t unit = 0; handles_ > 0; ++unit) {
      if (units_[unit].handles == (units_[unit].pinned ? 1 : 0)) continue;
      fail<UsageError>(call, " was called while the weights of unit ", Quoted{context_.manifest.name(UnitId(unit))},
                       " are gathered: release that handle first");
    }
  }

  [[nodiscard]] const std::byte* address(ParamId param) const {
    const Location& location = context_.layout.locate(param);
    const Chunk& chunk = context_.layout.chunk(location.chunk);
    if (const std::byte* const own = in_own_shard(shards_[location.chunk], param)) return own;
    const Buffer& buffer = units_[chunk.unit.index()].chunks[location.chunk - context_.layout.first_chunk(chunk.unit)];
    return buffer->data + location.offset * bytes_of(chunk.type);
  }

  /// Lets go of what was gathered ahead, and says whether there was any.
  bool forget() {
    return std::erase_if(ahead_, [&](UnitId unit) { return drop(unit); }) > 0;
  }

  /// Spreads a shard's new weights over the resident copies. All ranks call it, in a collective call.
  void publish(const Shard& shard) {
    if (!shard.chunk.held()) return;
    homes_.upload_weights(shard, 0, shard.chunk.shard_size);
    spread(shard);
  }

  /// The same after an update, which has written this rank's copy unless that holds working weights.
  void all_gather(const Shard& shard) {
    if (!shard.chunk.held() || !shard.chunk.has_working_weights()) return spread(shard);
    Place own = shard.weights();
    if (shard.offloaded()) produce_weights(shard, own = {staging_.take(shard.chunk.shard_size * shard.weight_bytes())});
    PackedGather{shard, shard.among_shards, shard.chunk.weight_packing, own, {shard.whole}, false, 0, updated}.start(
        context_, packed_staging_);
  }

  /// Sends this rank's slice of the resident weights to the others, as it is.
  void spread(const Shard& shard) {
    if (!shard.chunk.held() || !shard.chunk.weights_resident() || shard.chunk.shards == 1) return;
    context_.transfers.start(
        {Activity::gather, context_.unit_name(shard.chunk),
         shard.among_shards.gather(shard.whole->data, shard.in_whole().data(), shard.weight_bytes(), {}), nullptr,
         shard.whole});
  }

  /// On all ranks, in a collective call.
  void finish_deferred() {
    deferred_.clear([&](std::size_t chunk) { all_gather(shards_[chunk]); });
  }

  ZEROCORE_DETAIL_RARE void for_each_needed_to_gather(FunctionRef<void(const Buffer&)> see) const {
    for (const Buffer& slot : staging_.slots()) see(slot);
    for (const Buffer& slot : packed_staging_.slots()) see(slot);
    for (const Shard& shard : shards_)
      see(shard.chunk.weights_resident() ? shard.whole
          : shard.format.keeps_weights   ? shard.home.weights
                                         : shard.home.master);
  }

  /// Device memory for one whole chunk. To find it, it will end transfers, evict chunks and give up prefetches.
  Buffer borrow(const Chunk& chunk, const char* purpose) {
    const std::int64_t bytes = chunk.size() * bytes_of(chunk.type);
    // Overlapping one huge embedding with the small transfers before it is not worth a second slab of its size.
    if (context_.pool.needs_huge_slab(bytes)) context_.transfers.finish_all();
    for (;;) {
      if (Buffer buffer = try_borrow(bytes)) return buffer;
      if (context_.transfers.finish_oldest() || context_.pool.stop_holding()) continue;
      if (Buffer buffer = context_.pool.try_lend(bytes, true)) return buffer;
      if (!mover_.evict() && !forget()) {
        throw context_.allocator.shortage(
            context_.streams.device_memory(), bytes,
            text(purpose, " of unit ", in_quotes(context_.unit_name(chunk)), ", which does not fit"));
      }
    }
  }

 private:
  struct Gathered {
    std::vector<Buffer> chunks;
    std::int64_t handles = 0;
    bool pinned = false;
  };

  [[nodiscard]] std::span<const UnitId> upcoming() const {
    return order_.upcoming(to_size(context_.settings.prefetch_depth));
  }
  [[nodiscard]] bool is_upcoming(UnitId unit) const { return order_.gathers_until(unit) < std::ssize(upcoming()); }

  /// Ending the oldest transfers joins up the arena's free ranges, and so keeps the pool from growing.
  Buffer try_borrow(std::int64_t bytes) {
    while (context_.pool.is_fragmented_for(bytes) && context_.transfers.finish_oldest()) continue;
    return context_.pool.try_lend(bytes);
  }

  /// Has the disk read the next unit that will be gathered, while the model computes.
  void read_ahead() {
    for (const UnitId next : order_.upcoming(to_size(context_.settings.prefetch_depth) + 1)) {
      if (!units_[next.index()].chunks.empty() || !is_sharded(next)) continue;
      return homes_.read_weights_ahead(&shards_[context_.layout.first_chunk(next)],
                                       context_.layout.chunks(next).size());
    }
  }

  bool drop(UnitId unit) {
    units_[unit.index()].chunks.clear();
    return true;
  }

  bool find_room(UnitId unit, bool needed) {
    std::vector<Buffer> buffers;
    for (std::size_t i = 0; i < context_.layout.chunks(unit).size(); ++i) {
      const Shard& shard = shards_[context_.layout.first_chunk(unit) + i];
      const bool shard_is_whole = shard.chunk.shards == 1 && !shard.offloaded() && shard.format.keeps_weights;
      buffers.push_back(shard.chunk.weights_resident() ? shard.whole
                        : shard_is_whole               ? shard.home.weights
                        : needed                       ? borrow(shard.chunk, "the gathered weights")
                                                       : try_borrow(shard.chunk.size() * shard.weight_bytes()));
      if (!buffers.back()) return false;
    }
    units_[unit.index()].chunks = std::move(buffers);
    return true;
  }

  /// `gathered` is null unless this rank wants the chunk.
  void serve(const Shard& shard, const Buffer& gathered, const RankSet& wanting) {
    const Partition& partition = shard.among_shards;
    if (!partition.includes_any(wanting) || (gathered && gathered->kind == MemoryKind::weights)) return;

    const std::int64_t bytes = shard.weight_bytes();
    Place own = shard.weights();
    if (shard.offloaded() || !shard.format.keeps_weights) {
      own = gathered && partition.contiguous() ? Place{gathered, partition.own_offset() * bytes}
                                               : Place{staging_.take(partition.share() * bytes)};
      produce_weights(shard, own);
    }
    if (const Packing packing = shard.chunk.weight_packing; packing.bits > 0)
      return PackedGather{shard, partition, packing, own, {gathered}, false, 0, nullptr, wanting}.start(
          context_, packed_staging_);
    if (partition.members() > 1) {
      context_.transfers.start({Activity::gather, context_.unit_name(shard.chunk),
                                partition.gather(gathered ? gathered->data : nullptr, own.data(), bytes, wanting),
                                own.buffer, gathered});
    }
    if (!gathered || own.buffer == gathered) return;
    if (shows_own_shard(shard)) {
      for (const Piece& piece : shard.pieces) {
        if (piece.size == context_.layout.size(piece.param)) continue;
        context_.streams.copy({gathered, piece.in_chunk * bytes}, own + piece.in_shard * bytes, piece.size * bytes);
      }
      return;
    }
    partition.for_each_slice(partition.own(), [&](std::int64_t in_whole, std::int64_t in_share, std::int64_t size) {
      context_.streams.copy({gathered, in_whole * bytes}, own + in_share * bytes, size * bytes);
    });
  }

  /// Whether a parameter that lies wholly in this rank's shard is seen there, and not copied beside the others. On a
  /// GPU the all-gather makes that copy anyway, and a placement may move the shard.
  [[nodiscard]] bool shows_own_shard(const Shard& shard) const {
    return !context_.streams.accelerated() && !shard.on_disk() && !shard.chunk.weights_resident() &&
           shard.format.keeps_weights && shard.chunk.weight_packing.bits == 0;
  }

  /// Null if the parameter is seen in the gathered buffer.
  [[nodiscard]] const std::byte* in_own_shard(const Shard& shard, ParamId param) const {
    if (!shows_own_shard(shard)) return nullptr;
    const Piece own = context_.layout.piece(param, shard.among_shards.own());
    const bool whole = own.size > 0 && own.size == context_.layout.size(param);
    return whole ? shard.home.weights->data + own.in_shard * shard.weight_bytes() : nullptr;
  }

  /// Puts a shard's weights where the model computes.
  void produce_weights(const Shard& shard, const Place& to) {
    const std::int64_t size = shard.chunk.shard_size, bytes = shard.weight_bytes();
    if (shard.keeps_weights()) {
      return homes_.visit(shard, {{{Use::read}}}, 0, size, [&](const Span& span) {
        context_.copy(shard.chunk, to + span.begin * bytes, span.weights_at(span.begin),
                      (span.end - span.begin) * bytes);
      });
    }
    const bool behind_bus = shard.residence.behind_bus();
    const Place cast = behind_bus ? Place{host_staging_.take(size * bytes)} : to;
    homes_.visit(shard, {{{Use::none, Use::none, Use::read}}}, 0, size, [&](const Span& span) {
      std::vector<Row> rows;
      for_each_piece_in(shard.pieces, span.begin, span.end, [&](const Piece& piece) {
        rows.push_back({piece.in_shard - span.origin, piece.size});
      });
      context_.streams.submit(
          behind_bus ? StreamRole::host : StreamRole::network,
          {cast.buffer.get(), span.places[Array::master].buffer.get()}, [&](Launch launch) {
            context_.code(shard.chunk).state->cast(launch, cast.data() + span.origin * bytes, span.arrays(), rows);
          });
    });
    if (behind_bus) context_.copy(shard.chunk, to, cast, size * bytes);
  }

  Context& context_;
  Shards& shards_;
  Homes& homes_;
  DeferredUpdates& deferred_;
  UseOrder& order_;
  Mover& mover_;
  std::vector<Gathered> units_;
  std::vector<UnitId> ahead_;  ///< Gathered, with no handle yet.
  std::int64_t handles_ = 0;
  Staging staging_;
  Staging host_staging_;
  Staging packed_staging_;
};

}  // namespace zerocore::detail
