#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include <zerocore/engine/engine.hpp>

namespace zerocore::detail {

/// The update of a queued step. Its launches have their shapes from the start, and get their arguments once the step is
/// decided. A skipped step makes the same launches, on no elements. A graph runs one program many times.
class StepProgram {
 public:
  using RuleSettings = std::vector<std::shared_ptr<const void>>;

  /// It calls the rules, but not the device.
  ZEROCORE_DETAIL_RARE StepProgram(Engine& engine, BitSet present)
      : e_(engine), present_(std::move(present)), without_gradient_(e_.stepper.find_missing(present_)) {
    std::int64_t elements = Executor::launched_together;
    std::vector<std::vector<const Shard*>> waves;
    for (const std::size_t chunk : e_.stepper.chunks_of(present_)) {
      const Shard& shard = e_.shards[chunk];
      if (!shard.chunk.held()) continue;
      if (elements >= Executor::launched_together) {
        waves.emplace_back();
        elements = 0;
      }
      waves.back().push_back(&shard);
      elements += shard.chunk.size();
      held_.push_back(chunk);
      for (const Piece& piece : shard.measured) {
        const std::size_t param = piece.param.index();
        const bool has_stats = !shard.chunk.alone() || e_.step.given.contains(param);
        if (present_.contains(param)) measured_.push_back({&shard, &piece, has_stats});
      }
    }
    for (std::vector<const Shard*>& wave : waves) {
      while (!wave.empty()) add_batch(wave);
    }
  }

  [[nodiscard]] const BitSet& present() const { return present_; }
  [[nodiscard]] const std::vector<ParamId>& without_gradient() const { return without_gradient_; }
  /// The chunks with gradients that this rank holds.
  [[nodiscard]] const std::vector<std::size_t>& held() const { return held_; }

  /// After Arithmetic::fix_settings.
  [[nodiscard]] RuleSettings copy_settings() const {
    RuleSettings all;
    for (const Batch& batch : batches_) all.push_back(batch.update->copy_settings());
    return all;
  }

  void reserve() {
    for (Batch& batch : batches_) batch.update->reserve();
  }

  /// Queues the updates, and the all-gathers of the new weights.
  ZEROCORE_DETAIL_RARE void launch() {
    for (Batch& batch : batches_) {
      std::vector<Allocation*> used;
      std::vector<Reporter::Scope> scopes;
      for (const Shard* shard : batch.shards) {
        for (Allocation* allocation : Homes::whole(*shard).allocations()) used.push_back(allocation);
        scopes.push_back(e_.context.reporter.begin(Activity::update, e_.context.unit_name(shard->chunk)));
      }
      e_.context.streams.submit(StreamRole::compute, used, [&](Launch) { batch.update->launch(); });
      e_.context.streams.note_last_work(StreamRole::compute, e_.sums.stats_allocation());
      scopes.clear();
      for (const Shard* shard : batch.shards) e_.weights.all_gather(*shard);
    }
  }

  // The rest is called in the stream.

  void for_each_measured(double unscale, const std::vector<double>& limits,
                         FunctionRef<void(const MeasuredPiece&)> visit) const {
    for (const auto& [shard, piece, has_stats] : measured_) {
      visit({*piece, has_stats ? *e_.sums.stats(piece->param) : GradientStats{}, unscale * shard->chunk.mean_factor,
             limits[to_size(e_.context.manifest.spec(piece->param).group)]});
    }
  }

  /// For each parameter's next step count. The rules may throw.
  void prepare(const RuleSettings& settings) {
    for (std::size_t i = 0; i < batches_.size(); ++i) {
      std::vector<UpdateRow> rows;
      for (const auto& [shard, piece] : batches_[i].pieces)
        rows.push_back(row_of(e_.context, *shard, *piece, e_.progress.steps[piece->param.index()] + 1));
      batches_[i].update->prepare(rows, settings[i].get());
    }
  }

  /// `factor` unscales and clips the sums. Without one, the launches do nothing.
  void publish(std::optional<double> factor) {
    for (Batch& batch : batches_) {
      batch.update->publish([&](std::size_t row) {
        return factor ? std::optional(*factor * batch.pieces[row].first->chunk.mean_factor) : std::nullopt;
      });
    }
  }

 private:
  struct Batch {
    std::vector<const Shard*> shards;
    std::vector<std::pair<const Shard*, const Piece*>> pieces;
    std::unique_ptr<LateUpdate> update;
  };

  struct Measured {
    const Shard* shard;
    const Piece* piece;
    bool has_stats;  ///< Where no other rank adds to a sum, they are kept only of what this one has given.
  };

  /// Takes the shards that have the first one's kernel.
  void add_batch(std::vector<const Shard*>& shards) {
    const ChunkCode& code = e_.context.code(shards.front()->chunk);
    Batch& batch = batches_.emplace_back();
    std::vector<ShardUpdate> updates;
    for (const Shard* shard : std::exchange(shards, {})) {
      const bool alike = &e_.context.code(shard->chunk) == &code;
      (alike ? batch.shards : shards).push_back(shard);
      if (!alike) continue;
      const Span whole = Homes::whole(*shard);
      updates.push_back(
          {whole.arrays(), whole.data(Array::sum), e_.sums.type_of(shard->index) != DataType::f32, {}, {}, {}, {}});
      for (const Piece& piece : shard->pieces) {
        if (!present_.contains(piece.param.index())) continue;
        updates.back().rows.push_back(row_of(e_.context, *shard, piece, 1));
        batch.pieces.emplace_back(shard, &piece);
      }
    }
    batch.update = code.state->run_later(e_.context.streams.launch_on(StreamRole::compute),
                                         {Phase::apply, updates, 1, &e_.sums.non_finite_flag(), 0});
  }

  Engine& e_;
  BitSet present_;
  std::vector<ParamId> without_gradient_;
  std::vector<std::size_t> held_;
  std::vector<Measured> measured_;
  std::vector<Batch> batches_;
};

}  // namespace zerocore::detail
