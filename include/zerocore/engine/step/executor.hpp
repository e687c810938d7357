#pragma once

#include <cstdint>
#include <vector>

#include <zerocore/engine/step/measure_phase.hpp>
#include <zerocore/engine/step/transform_phase.hpp>

namespace zerocore::detail {

/// Carries out a step that the ranks have agreed on, and decides nothing. A chunk goes through the phases that its rule
/// needs, measure or transform, and then through apply and publish. All buffers are reserved beforehand, so no step is
/// left half applied for want of memory.
class Executor {
 public:
  ZEROCORE_DETAIL_RARE Executor(Context& context, Shards& shards, WeightFlow& weights, const Sums& sums,
                                const StepState& step, const Progress& progress)
      : context_(context),
        shards_(shards),
        weights_(weights),
        sums_(sums),
        step_(step),
        progress_(progress),
        measure_(context, shards),
        transform_(context, shards, weights) {}

  [[nodiscard]] bool has_matrices() const { return transform_.has_matrices(); }

  /// On all ranks. Returns whether all of this rank's new masters are finite.
  [[nodiscard]] bool run(const Decision& decision) {
    sums_.alarm() = 0;
    Updater updater(context_, shards_, sums_, step_, progress_, decision);
    updater.norms_of = [this](ParamId param) { return measure_.norms_of(param); };
    measure_.run(updater, decision);
    apply_and_publish(updater, decision);
    if (has_matrices()) transform_.run(updater, decision);
    context_.transfers.finish_all();
    context_.queues.order(Queue::host, sums_.stats_block());
    return sums_.alarm() == 0;
  }

 private:
  /// A GPU updates chunks of this many elements in one launch. Their all-gathers then overlap the next launch.
  static constexpr std::int64_t launched_together = 1 << 25;

  void apply_and_publish(Updater& updater, const Decision& decision) {
    std::vector<UpdatePart> parts;
    std::int64_t elements = 0;
    const auto flush = [&] {
      updater.run(Phase::apply, parts, [&](const UpdatePart& part) { weights_.publish(shards_[part.chunk]); });
      parts.clear();
      elements = 0;
    };
    for (const std::size_t chunk : decision.chunks) {
      const Shard& shard = shards_[chunk];
      if (context_.formats.rule_of(shard.chunk).on_matrices) continue;
      parts.push_back({chunk, shard.pieces});
      if ((elements += shard.chunk.size()) >= launched_together) flush();
    }
    flush();
  }

  Context& context_;
  Shards& shards_;
  WeightFlow& weights_;
  const Sums& sums_;
  const StepState& step_;
  const Progress& progress_;
  MeasurePhase measure_;
  TransformPhase transform_;
};

}  // namespace zerocore::detail
