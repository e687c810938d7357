#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include <zerocore/engine/flow/weight_flow.hpp>
#include <zerocore/engine/step/matrix_work.hpp>
#include <zerocore/engine/step/row_moments.hpp>
#include <zerocore/engine/step/updater.hpp>
#include <zerocore/layout/matrix_schedule.hpp>

namespace zerocore::detail {

/// Updates the chunks of MatrixRules, a wave at a time. Each rank computes the direction of its pieces and sends it to
/// the matrices' owners. They transform the whole matrices, and send the result to every rank that holds a piece.
class TransformPhase final : public MatrixPhase {
 public:
  ZEROCORE_DETAIL_RARE TransformPhase(Context& context, Shards& shards, WeightFlow& weights,
                                      FunctionRef<std::unique_ptr<MatrixKernels>()> make_kernels)
      : context_(context),
        shards_(shards),
        weights_(weights),
        schedules_({context.manifest, context.layout, context.formats,
                    context.streams.accelerated() && !context.settings.fp32_matrices, stretch_bytes(context.settings)}),
        row_moments_(context, schedules_) {
    if (schedules_.needs.slots == 0) return;
    kernels_ = make_kernels();
    const auto reserve = [&](Memory memory, std::int64_t bytes) {
      return context.allocator.allocate(memory, MemoryKind::buffers, bytes, "the update rule's whole matrices");
    };
    const Memory device = context.streams.device_memory();
    const MatrixNeeds& needs = schedules_.needs;
    while (std::ssize(slots_) < needs.slots) {
      slots_.push_back({reserve(device, needs.pieces), reserve(Memory::host, may_be_offloaded() ? needs.pieces : 0),
                        reserve(device, needs.matrices)});
    }
    scratch_ = reserve(device, needs.scratch);
    stats_ = reserve(device, needs.stats);
  }

  /// On all ranks. While one wave is transformed, the next is on its way to its owners and the last on its way back.
  void run(Updater& updater, const Decision& decision) override {
    for (const MatrixSchedule& schedule : schedules_.each) {
      schedule_ = &schedule;
      const std::size_t waves = schedule.waves().size(), lag = schedule.lag();
      for (std::size_t turn = 0; turn < waves + 2 * lag; ++turn) {
        if (turn < waves) send_directions(turn, updater, decision.present);
        if (turn >= lag && turn - lag < waves) transform(turn - lag, decision.present);
        if (turn >= 2 * lag) apply(turn - 2 * lag, updater, decision);
      }
      // In a GPU's one stream of transfers they would hold up the later waves. Now they overlap the next forward pass.
      for (std::size_t wave = 0; wave < waves && context_.streams.accelerated(); ++wave) all_gather(wave, decision);
    }
  }

  std::vector<float> read_row_moment(ParamId param, bool on_all_ranks) override {
    return row_moments_.read(param, on_all_ranks);
  }
  void write_row_moment(ParamId param, std::span<const float> rows) override { row_moments_.write(param, rows); }

 private:
  /// The buffers of one wave that is under way.
  struct Slot {
    Buffer pieces;
    Buffer pieces_on_host;  ///< For the shards that the host updates for a GPU.
    Buffer matrices;
    Transfers::Ticket exchange = 0;
  };

  [[nodiscard]] bool may_be_offloaded() const {
    for (const Shard& shard : shards_) {
      const bool on_matrices =
          shard.chunk.held() && shard.chunk.trainable && context_.formats.rule_of(shard.chunk).on_matrices;
      if (on_matrices && shard.residence.behind_bus()) return true;
    }
    return context_.streams.accelerated() && context_.policies.placement->adapts();
  }

  Slot& slot(std::size_t wave) { return slots_[wave % slots_.size()]; }
  [[nodiscard]] std::int64_t bytes(std::int64_t elements) const { return elements * bytes_of(schedule_->type()); }

  std::vector<UpdateTarget> targets_of(std::size_t wave, const BitSet& present) {
    std::vector<UpdateTarget> targets;
    for (const Segment& segment : schedule_->waves()[wave].segments) {
      if (segment.own.size == 0 || !present.contains(segment.own.param.index())) continue;
      const std::size_t chunk = context_.layout.locate(segment.own.param).chunk;
      const Buffer& buffer = shards_[chunk].residence.behind_bus() ? slot(wave).pieces_on_host : slot(wave).pieces;
      targets.push_back({chunk, {&segment.own, 1}, {}, {buffer, bytes(segment.staged)}, schedule_->type()});
    }
    return targets;
  }

  void cross_the_bus(std::size_t wave, const UpdateTarget& target, bool up) {
    if (!shards_[target.chunk].residence.behind_bus()) return;
    const Place on_device{slot(wave).pieces, target.matrix.offset};
    context_.copy(shards_[target.chunk].chunk, up ? on_device : target.matrix, up ? target.matrix : on_device,
                  bytes(target.pieces.front().size));
  }

  void send_directions(std::size_t wave, Updater& updater, const BitSet& present) {
    const std::vector<UpdateTarget> targets = targets_of(wave, present);
    updater.run(Phase::direction, targets);
    for (const UpdateTarget& target : targets) cross_the_bus(wave, target, true);
    exchange(wave, present, true);
  }

  void transform(std::size_t wave, const BitSet& present) {
    context_.transfers.finish(slot(wave).exchange);
    std::vector<const Bundle*> owned;
    for (const Bundle& bundle : schedule_->waves()[wave].bundles) {
      if (bundle.owner == schedule_->holders().position && present.contains(bundle.param.index()))
        owned.push_back(&bundle);
    }
    const Buffer& matrices = slot(wave).matrices;
    rearrange(owned, matrices, false);
    for (const auto& [param, group, shape, offset, in_moments] : batches_of(owned)) {
      const Chunk& chunk = context_.layout.chunk_of(param);
      const auto scope = context_.reporter.begin(Activity::transform, context_.unit_name(chunk));
      StreamMatrixWork work(context_.streams, *kernels_,
                            {matrices, scratch_, stats_, in_moments < 0 ? Place{} : row_moments_.at(in_moments)},
                            schedule_->type(), {matrices->data + bytes(offset), shape.rows, shape.columns, shape.count},
                            context_.formats.rule_of(chunk).scratch_count, !context_.settings.fp32_matrices);
      work.finish(context_.rule(chunk).transform(to_size(group), work, work.given()));
    }
    rearrange(owned, matrices, true);
    exchange(wave, present, false);
  }

  [[nodiscard]] ByParts stretch_of(const Bundle& bundle) const {
    return {interleaving(context_.manifest, bundle.param), bundle.begin, bundle.end};
  }

  /// Turns what has arrived into row-major matrices, or back, by way of the scratch.
  void rearrange(std::span<const Bundle* const> owned, const Buffer& matrices, bool back) {
    Place next{matrices};
    for (const Bundle* bundle : owned) {
      const Place home = std::exchange(next, next + bytes(bundle->room()));
      if (!bundle->needs_rearranging(stretch_of(*bundle).cut)) continue;
      if (!back) context_.streams.copy({scratch_}, home, bytes(bundle->size()), StreamRole::compute);
      context_.streams.submit(StreamRole::compute, {matrices.get(), scratch_.get()}, [&](Launch launch) {
        const std::int64_t pitch = bundle->size() / bundle->shapes.front().rows;
        std::byte* data = home.data();
        std::int64_t first = bundle->begin;
        for (const auto& [rows, columns, count] : bundle->shapes) {
          const MatrixBatch batch{data, rows, columns, count};
          kernels_->rearrange(launch, schedule_->type(), batch, scratch_->data, stretch_of(*bundle), first, pitch,
                              back);
          data += bytes(count * batch.stride());
          first += count * columns;
        }
      });
      if (back) context_.streams.copy(home, {scratch_}, bytes(bundle->size()), StreamRole::compute);
    }
  }

  void apply(std::size_t wave, Updater& updater, const Decision& decision) {
    context_.transfers.finish(slot(wave).exchange);
    const std::vector<UpdateTarget> targets = targets_of(wave, decision.present);
    for (const UpdateTarget& target : targets) cross_the_bus(wave, target, false);
    updater.run(Phase::apply, targets);
    if (!context_.streams.accelerated()) all_gather(wave, decision);
  }

  void all_gather(std::size_t wave, const Decision& decision) {
    for (const std::size_t chunk : schedule_->waves()[wave].completed) {
      if (std::ranges::binary_search(decision.chunks, chunk)) weights_.all_gather(shards_[chunk]);
    }
  }

  /// Starts moving a wave from the pieces to the owners' matrices, or back.
  void exchange(std::size_t index, const BitSet& present, bool to_owners) {
    const Wave& wave = schedule_->waves()[index];
    Slot& buffers = slot(index);
    const RankGroup& holders = schedule_->holders();
    const int own = holders.position;
    Exchange exchange;
    std::vector<Message>& as_holder = to_owners ? exchange.sends : exchange.receives;
    std::vector<Message>& as_owner = to_owners ? exchange.receives : exchange.sends;
    Place whole{buffers.matrices};
    for (const Bundle& bundle : wave.bundles) {
      if (!present.contains(bundle.param.index())) continue;
      const Segment& segment = wave.segments[bundle.segment];
      const Piece held = schedule_->piece_of(bundle, own);
      const Place staged{buffers.pieces, bytes(segment.staged + held.in_param - segment.own.in_param)};
      if (bundle.owner != own) {
        if (held.size > 0 && (!to_owners || schedule_->supplies(bundle, own)))
          as_holder.push_back({holders.ranks[to_size(bundle.owner)], staged.data(), bytes(held.size)});
        continue;
      }
      for (int holder = 0; holder < std::ssize(holders.ranks); ++holder) {
        const Piece piece = schedule_->piece_of(bundle, holder);
        if (piece.size == 0 || (to_owners && !schedule_->supplies(bundle, holder))) continue;
        const Place in_whole = whole + bytes(stretch_of(bundle).origin(holder / holders.members()) + piece.in_param);
        if (holder != own) {
          as_owner.push_back({holders.ranks[to_size(holder)], in_whole.data(), bytes(piece.size)});
        } else {
          context_.streams.copy(to_owners ? in_whole : staged, to_owners ? staged : in_whole, bytes(piece.size));
        }
      }
      whole.offset += bytes(bundle.room());
    }
    if (exchange.sends.empty() && exchange.receives.empty()) return;
    const std::string& unit = context_.unit_name(context_.layout.chunk_of(wave.bundles.front().param));
    buffers.exchange =
        context_.transfers.start({Activity::exchange, unit, std::move(exchange), buffers.pieces, buffers.matrices});
  }

  Context& context_;
  Shards& shards_;
  WeightFlow& weights_;
  MatrixSchedules schedules_;
  RowMoments row_moments_;
  const MatrixSchedule* schedule_ = nullptr;  ///< The one that is running.
  std::unique_ptr<MatrixKernels> kernels_;
  std::vector<Slot> slots_;
  Buffer scratch_;
  Buffer stats_;
};

}  // namespace zerocore::detail
