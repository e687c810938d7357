#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include <zerocore/engine/flow/sums.hpp>
#include <zerocore/engine/flow/weight_flow.hpp>

namespace zerocore::detail {

/// Applies one step's update to this rank's shards, and spreads the new weights. It decides nothing.
class Updater {
 public:
  /// `factor` unscales and clips the sums.
  Updater(Context& context, Shards& shards, WeightFlow& weights, const Sums& sums, const StepState& step,
          const Progress& progress, double factor)
      : context_(context),
        shards_(shards),
        weights_(weights),
        sums_(sums),
        step_(step),
        progress_(progress),
        factor_(factor) {}

  /// All ranks give the same chunks. Returns whether all of this rank's new masters are finite.
  [[nodiscard]] bool update(std::span<const std::size_t> chunks) {
    sums_.alarm() = 0;
    while (!chunks.empty()) {
      std::size_t count = 0;
      for (std::int64_t elements = 0; count < chunks.size() && elements < launched_together; ++count) {
        elements += shards_[chunks[count]].chunk.size();
      }
      for (const bool fp32 : {false, true}) update_on_gpu(chunks.first(count), fp32);
      for (const std::size_t chunk : chunks.first(count)) {
        if (shards_[chunk].queue() == Queue::host) launch({&chunk, 1});
        weights_.publish(shards_[chunk]);
      }
      chunks = chunks.subspan(count);
    }
    context_.transfers.finish_all();
    context_.queues.order(Queue::host, sums_.stats_block());
    return sums_.alarm() == 0;
  }

 private:
  /// A GPU updates chunks of this many elements in one launch. Their all-gathers then overlap the next launch.
  static constexpr std::int64_t launched_together = 1 << 25;

  void update_on_gpu(std::span<const std::size_t> chunks, bool fp32) {
    std::vector<std::size_t> alike;
    for (const std::size_t chunk : chunks) {
      const Shard& shard = shards_[chunk];
      if (shard.queue() != Queue::host && (shard.chunk.type == DataType::f32) == fp32) alike.push_back(chunk);
    }
    if (!alike.empty()) launch(alike);
  }

  /// The chunks have one type and one home.
  void launch(std::span<const std::size_t> chunks) {
    std::vector<Reporter::Scope> scopes;
    blocks_.clear();
    updates_.resize(chunks.size());
    for (std::size_t i = 0; i < chunks.size(); ++i) {
      const Shard& shard = shards_[chunks[i]];
      const HomeBuffers& home = shard.home;
      if (auto scope = context_.reporter.begin(Activity::update, context_.unit_name(shard.chunk))) {
        scopes.push_back(std::move(scope));
      }
      blocks_.insert(blocks_.end(),
                     {shard.weights().buffer.get(), home.sum.get(), home.master.get(), home.moments.get()});
      describe(chunks[i], updates_[i]);
    }
    const Shard& first = shards_[chunks.front()];
    context_.queues.submit(first.queue(), blocks_, [&](Launch launch) {
      context_.code(first.chunk).state->update(launch, updates_, factor_, &sums_.alarm());
    });
    if (first.queue() != Queue::host) context_.queues.note_last_work(first.queue(), sums_.stats_block());
  }

  void describe(std::size_t chunk, ShardUpdate& update) const {
    const Shard& shard = shards_[chunk];
    update.state = shards_.arrays(shard);
    update.sum = shard.home.sum->data + shard.sum_offset();
    update.narrow = step_.sums[chunk].narrow || shard.format.sum_type != DataType::f32;
    update.rows.clear();
    for (std::size_t i = 0; i < shard.pieces.size(); ++i) {
      const ParamId param = shard.pieces[i].param;
      if (!step_.present.contains(param.index())) continue;
      const std::int64_t step = progress_.steps[param.index()];
      update.rows.push_back({shard.rows[i], context_.manifest.spec(param).group, step,
                             counter_of(shard.keys[i], step, shard.pieces[i].in_param)});
    }
  }

  Context& context_;
  Shards& shards_;
  WeightFlow& weights_;
  const Sums& sums_;
  const StepState& step_;
  const Progress& progress_;
  double factor_;
  std::vector<Block*> blocks_;
  std::vector<ShardUpdate> updates_;
};

}  // namespace zerocore::detail
