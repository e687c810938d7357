#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include <zerocore/engine/flow/weight_flow.hpp>
#include <zerocore/engine/step/term_norms_phase.hpp>

namespace zerocore::detail {

/// A policy that throws in here leaves the ranks out of step, so no error may say that the optimizer is usable.
template <class Work>
void with_no_way_back(const Work& work) {
  try {
    work();
  } catch (const CommError&) {
    throw;
  } catch (const DiskError&) {
    throw;
  } catch (const Error& error) {
    fail<Error>("a step failed halfway: ", error.what());
  }
}

/// Carries out a step that the ranks have agreed on, and decides nothing. A chunk goes through the phases that its rule
/// needs, term norms or transform, and then through apply and publish. All buffers are reserved beforehand, so no step
/// is left half applied for want of memory.
class Executor {
 public:
  /// A GPU updates chunks of this many elements in one launch. Their all-gathers then overlap the next launch.
  static constexpr std::int64_t launched_together = 1 << 25;

  ZEROCORE_DETAIL_RARE Executor(Context& context, Shards& shards, Homes& homes, Windows& windows,
                                DeferredUpdates& deferred, WeightFlow& weights, const Sums& sums,
                                const Progress& progress)
      : context_(context),
        shards_(shards),
        homes_(homes),
        windows_(windows),
        progress_(progress),
        deferred_(deferred),
        weights_(weights),
        sums_(sums),
        updater_(context, shards, homes, sums, progress, decision_),
        term_norms_(context, shards, progress) {
    if (MatrixPhaseFactory* factory = context.policies.arithmetic->matrices)
      matrices_ = factory->make(context, shards, weights);
    weights.updated = &decision_.present;
    deferred.update = [this](const std::vector<std::size_t>& chunks) {
      std::vector<UpdateTarget> targets;
      targets.reserve(chunks.size());
      for (const std::size_t chunk : chunks) targets.push_back({chunk, shards_[chunk].pieces});
      with_no_way_back([&] { apply(targets); });
    };
  }

  /// On all ranks. Under Options::defer_update it leaves most of the work to DeferredUpdates.
  void run(Decision decision) {
    decision_ = std::move(decision);
    context_.policies.arithmetic->fix_settings(context_.policies.update->group_count());
    sums_.non_finite_flag() = 0;
    note_update();
    term_norms_.run(updater_, decision_);
    if (context_.formats.averages) move_other_averages();
    apply_and_publish();
    if (matrices_) matrices_->run(updater_, decision_);
    context_.transfers.finish_all();
  }

  /// Waits for this rank's last update. The first call after it says whether a new master is not finite.
  [[nodiscard]] bool has_left_bad_masters() {
    if (!std::exchange(unchecked_, false)) return false;
    deferred_.catch_up();
    context_.streams.order(StreamRole::host, sums_.stats_allocation());
    return std::exchange(sums_.non_finite_flag(), 0) != 0;
  }
  void note_update() { unchecked_ = true; }

  /// Only if some rule is a MatrixRule.
  [[nodiscard]] MatrixPhase& matrices() const { return *matrices_; }

 private:
  /// Those of the parameters that have no gradient in this step. The update moves the rest.
  void move_other_averages() {
    std::vector<UpdateTarget> targets;
    for (const Shard& shard : shards_) {
      const UpdateTarget target{shard.index, shard.pieces};
      const auto moves = [&](const Piece& piece) { return updater_.includes(Phase::average, target, piece); };
      if (shard.format.averages && std::ranges::any_of(shard.pieces, moves)) targets.push_back(target);
    }
    updater_.run(Phase::average, targets);
  }

  void apply(std::span<const UpdateTarget> targets, FunctionRef<void(const UpdateTarget&)> then = {}) {
    for (const UpdateTarget& target : targets) {
      for (const Piece& piece : target.pieces) {
        if (!progress_.late[piece.param.index()].empty() && decision_.present.contains(piece.param.index()))
          update_by_age(context_, homes_, windows_, updater_, progress_, shards_[target.chunk], piece);
      }
    }
    updater_.run(Phase::apply, targets, then);
  }

  void apply_and_publish() {
    std::vector<UpdateTarget> targets;
    std::int64_t elements = 0;
    const auto flush = [&] {
      apply(targets, [&](const UpdateTarget& target) { weights_.all_gather(shards_[target.chunk]); });
      targets.clear();
      elements = 0;
    };
    // A model starts with its embedding, its largest chunk. The host takes that later, with transfers to hide it
    // behind.
    const std::size_t count = decision_.chunks.size();
    const bool hides = !context_.streams.accelerated() && !context_.settings.defer_update && !homes_.any_disk() &&
                       context_.settings.weight_bits > 0;
    for (std::size_t turn = 0; turn < count; ++turn) {
      const std::size_t chunk = decision_.chunks[(turn + (hides ? count / 2 : 0)) % count];
      const Shard& shard = shards_[chunk];
      if (!shard.chunk.held() || context_.formats.rule_of(shard.chunk).on_matrices) continue;
      if (context_.settings.defer_update && may_defer(context_.manifest, shard.chunk)) {
        deferred_.add(chunk);
        continue;
      }
      targets.push_back({chunk, shard.pieces});
      if ((elements += shard.chunk.size()) >= launched_together) flush();
    }
    flush();
  }

  Context& context_;
  Shards& shards_;
  Homes& homes_;
  Windows& windows_;
  const Progress& progress_;
  DeferredUpdates& deferred_;
  WeightFlow& weights_;
  const Sums& sums_;
  Decision decision_;
  Updater updater_;
  TermNormsPhase term_norms_;
  std::shared_ptr<MatrixPhase> matrices_;
  bool unchecked_ = false;
};

}  // namespace zerocore::detail
