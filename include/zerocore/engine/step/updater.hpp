#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include <zerocore/engine/flow/sums.hpp>

namespace zerocore::detail {

/// What the ranks have agreed about a step that is to be applied.
struct Decision {
  std::span<const std::size_t> chunks;  ///< Those in which any parameter has a gradient.
  const BitSet& present;                ///< Those parameters.
  double factor;                        ///< Unscales and clips the sums.
};

/// Some pieces of one shard, for one phase of the update.
struct UpdatePart {
  std::size_t chunk = 0;
  std::span<const Piece> pieces{};
  Place stats{};   ///< For Phase::measure. See ShardUpdate.
  Place matrix{};  ///< Under a MatrixRule, where the direction of its one piece goes, and the result is found.
  DataType matrix_type = DataType::f32;
};

/// Runs the update rules' kernels for one step, each where its shard lives.
class Updater {
 public:
  Updater(Context& context, Shards& shards, const Sums& sums, const StepState& step, const Progress& progress,
          const Decision& decision)
      : context_(context), shards_(shards), sums_(sums), step_(step), progress_(progress), decision_(decision) {}

  /// Gives a parameter's norms to a LayerwiseRule. It is asked in Phase::apply.
  std::function<ParamNorms(ParamId)> norms_of;

  /// Passes over the parameters that have no gradient. A GPU takes all parts that share their code in one launch.
  /// `then` is called on each part in turn, once its work is queued or done.
  void run(Phase phase, std::span<const UpdatePart> parts, const std::function<void(const UpdatePart&)>& then = {}) {
    std::vector<const ChunkCode*> launched;
    for (const UpdatePart& part : parts) {
      if (on_host(part) || std::ranges::count(launched, code(part)) > 0) continue;
      launched.push_back(code(part));
      std::vector<UpdatePart> alike;
      std::ranges::copy_if(parts, std::back_inserter(alike),
                           [&](const UpdatePart& other) { return !on_host(other) && code(other) == code(part); });
      launch(phase, alike);
    }
    for (const UpdatePart& part : parts) {
      if (on_host(part)) launch(phase, {&part, 1});
      if (then) then(part);
    }
  }

 private:
  [[nodiscard]] bool on_host(const UpdatePart& part) const { return shards_[part.chunk].queue() == Queue::host; }
  [[nodiscard]] const ChunkCode* code(const UpdatePart& part) const {
    return &context_.code(shards_[part.chunk].chunk);
  }

  /// The parts have one code and one home.
  void launch(Phase phase, std::span<const UpdatePart> parts) {
    std::vector<Reporter::Scope> scopes;
    blocks_.clear();
    updates_.resize(parts.size());
    for (std::size_t i = 0; i < parts.size(); ++i) {
      const Shard& shard = shards_[parts[i].chunk];
      const HomeBuffers& home = shard.home;
      if (auto scope = context_.reporter.begin(Activity::update, context_.unit_name(shard.chunk))) {
        scopes.push_back(std::move(scope));
      }
      blocks_.insert(blocks_.end(), {shard.weights().buffer.get(), home.sum.get(), home.master.get(),
                                     home.moments.get(), parts[i].matrix.buffer.get()});
      describe(phase, parts[i], updates_[i]);
    }
    const Queue queue = shards_[parts.front().chunk].queue();
    const UpdatePass pass{phase, updates_, decision_.factor, &sums_.alarm(),
                          static_cast<float>(1 - context_.settings.average_decay.value_or(1))};
    context_.queues.submit(queue, blocks_, [&](Launch launch) { code(parts.front())->state->run(launch, pass); });
    if (queue == Queue::host) return;
    // Each launch writes its own part of these, so none has to wait for another.
    context_.queues.note_last_work(queue, sums_.stats_block());
    if (parts.front().stats.buffer) context_.queues.note_last_work(queue, *parts.front().stats.buffer);
  }

  void describe(Phase phase, const UpdatePart& part, ShardUpdate& update) const {
    const Shard& shard = shards_[part.chunk];
    update.state = shards_.arrays(shard);
    update.sum = shard.home.sum->data + shard.sum_offset();
    update.narrow = step_.sums[part.chunk].narrow || shard.format.sum_type != DataType::f32;
    update.average = shard.format.averages ? reinterpret_cast<float*>(shard.average().data()) : nullptr;
    update.stats = part.stats.buffer ? reinterpret_cast<GradientStats*>(part.stats.data()) : nullptr;
    update.matrix = {part.matrix.buffer ? part.matrix.data() : nullptr, part.matrix_type == DataType::bf16};
    update.rows.clear();
    const bool needs_norms = phase == Phase::apply && context_.formats.rule_of(shard.chunk).norm_count > 0;
    for (const Piece& piece : part.pieces) {
      if (!decision_.present.contains(piece.param.index())) continue;
      const std::int64_t step = progress_.steps[piece.param.index()];
      const std::uint64_t key = shard.keys[context_.layout.locate(piece.param).in_list];
      update.rows.push_back({piece.in_shard, piece.size, context_.manifest.spec(piece.param).group, step,
                             counter_of(key, step, piece.in_param),
                             needs_norms ? norms_of(piece.param) : ParamNorms{}});
    }
  }

  Context& context_;
  Shards& shards_;
  const Sums& sums_;
  const StepState& step_;
  const Progress& progress_;
  const Decision& decision_;
  std::vector<Block*> blocks_;
  std::vector<ShardUpdate> updates_;
};

}  // namespace zerocore::detail
