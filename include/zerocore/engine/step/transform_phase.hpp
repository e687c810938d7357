#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include <zerocore/engine/flow/weight_flow.hpp>
#include <zerocore/engine/step/matrix_work.hpp>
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
                    context.streams.accelerated() && !context.settings.fp32_matrices,
                    stretch_bytes(context.settings)}) {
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
    }
  }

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
    std::vector<ScheduledMatrix> owned;
    std::ranges::copy_if(
        schedule_->waves()[wave].matrices, std::back_inserter(owned), [&](const ScheduledMatrix& matrix) {
          return matrix.owner == schedule_->holders().own_member() && present.contains(matrix.param.index());
        });
    std::byte* data = slot(wave).matrices->data;
    for (auto first = owned.begin(); first != owned.end();) {
      const auto end =
          std::find_if(first, owned.end(), [&](const auto& other) { return other.kind() != first->kind(); });
      const MatrixBatch batch{data, first->rows, first->columns, end - first};
      const Chunk& chunk = context_.layout.chunk_of(first->param);
      const auto scope = context_.reporter.begin(Activity::transform, context_.unit_name(chunk));
      StreamMatrixWork work(context_.streams, *kernels_, {slot(wave).matrices, scratch_, stats_}, schedule_->type(),
                            batch, context_.formats.rule_of(chunk).scratch_count, !context_.settings.fp32_matrices);
      work.finish(context_.rule(chunk).transform(to_size(first->group), work, work.given()));
      data += bytes(batch.count * batch.stride());
      first = end;
    }
    exchange(wave, present, false);
  }

  void apply(std::size_t wave, Updater& updater, const Decision& decision) {
    context_.transfers.finish(slot(wave).exchange);
    const std::vector<UpdateTarget> targets = targets_of(wave, decision.present);
    for (const UpdateTarget& target : targets) cross_the_bus(wave, target, false);
    updater.run(Phase::apply, targets);
    for (const std::size_t chunk : schedule_->waves()[wave].completed) {
      if (std::ranges::binary_search(decision.chunks, chunk)) weights_.all_gather(shards_[chunk]);
    }
  }

  /// Starts moving a wave from the pieces to the owners' matrices, or back.
  void exchange(std::size_t index, const BitSet& present, bool to_owners) {
    const Wave& wave = schedule_->waves()[index];
    Slot& buffers = slot(index);
    const RankGroup& holders = schedule_->holders();
    const int rank = holders.own_member();
    Exchange exchange;
    std::vector<Message>& as_holder = to_owners ? exchange.sends : exchange.receives;
    std::vector<Message>& as_owner = to_owners ? exchange.receives : exchange.sends;
    Place whole{buffers.matrices};
    for (const ScheduledMatrix& matrix : wave.matrices) {
      if (!present.contains(matrix.param.index())) continue;
      const Segment& segment = wave.segments[matrix.segment];
      const Piece own = matrix.overlap(segment.own);
      const Place staged{buffers.pieces, bytes(segment.staged + own.in_param - segment.own.in_param)};
      if (matrix.owner != rank) {
        if (own.size > 0 && (!to_owners || schedule_->supplies(matrix)))
          as_holder.push_back({holders.rank_of(0, matrix.owner), staged.data(), bytes(own.size)});
        continue;
      }
      const int shards = context_.layout.chunk_of(matrix.param).shards;
      const int first = to_owners ? rank - rank % shards : 0, end = to_owners ? first + shards : holders.members();
      for (int holder = first; holder < end; ++holder) {
        const Piece piece = matrix.overlap(context_.layout.piece(matrix.param, holder % shards));
        if (piece.size == 0) continue;
        const Place in_whole = whole + bytes(piece.in_param - matrix.in_param);
        if (holder != rank) {
          as_owner.push_back({holders.rank_of(0, holder), in_whole.data(), bytes(piece.size)});
        } else {
          context_.streams.copy(to_owners ? in_whole : staged, to_owners ? staged : in_whole, bytes(piece.size));
        }
      }
      whole.offset += bytes(round_up(matrix.size(), element_alignment));
    }
    if (exchange.sends.empty() && exchange.receives.empty()) return;
    const std::string& unit = context_.unit_name(context_.layout.chunk_of(wave.matrices.front().param));
    buffers.exchange =
        context_.transfers.start({Activity::exchange, unit, std::move(exchange), buffers.pieces, buffers.matrices});
  }

  Context& context_;
  Shards& shards_;
  WeightFlow& weights_;
  MatrixSchedules schedules_;
  const MatrixSchedule* schedule_ = nullptr;  ///< The one that is running.
  std::unique_ptr<MatrixKernels> kernels_;
  std::vector<Slot> slots_;
  Buffer scratch_;
  Buffer stats_;
};

}  // namespace zerocore::detail
