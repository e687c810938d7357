#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include <zerocore/engine/flow/sums.hpp>
#include <zerocore/engine/step/device_windows.hpp>
#include <zerocore/function_ref.hpp>

namespace zerocore::detail {

/// What the ranks have agreed about a step that is to be applied. It may outlive the step's state.
struct Decision {
  std::vector<std::size_t> chunks{};  ///< Those in which any parameter has a gradient.
  BitSet present{0};                  ///< Those parameters.
  double factor = 1;                  ///< Unscales and clips the sums.
  std::vector<DataType> sum_types{};  ///< For every chunk. See SumState::narrow.
};

/// Some pieces of one shard, for one phase of the update.
struct UpdateTarget {
  std::size_t chunk = 0;
  std::span<const Piece> pieces{};
  Place stats{};   ///< For Phase::term_norms. See ShardUpdate.
  Place matrix{};  ///< Under a MatrixRule, where the direction of its one piece goes, and the result is found.
  DataType matrix_type = DataType::f32;
  /// For rows that have had this many updates fewer than their parameter. Without it, such parameters are left out.
  std::optional<std::int64_t> lag{};
};

/// For the update that brings a piece to this step count.
inline UpdateRow row_of(const Context& context, const Shard& shard, const Piece& piece, std::int64_t step) {
  const std::uint64_t key = shard.keys[context.layout.locate(piece.param).in_list];
  const std::int64_t element = shard.chunk.holders->own_part() * context.layout.size(piece.param) + piece.in_param;
  return {
      piece.in_shard, piece.size, context.manifest.spec(piece.param).group, step, counter_of(key, step, element), {}};
}

/// Brings state to the processor that updates it, runs the update rules' kernels, and puts it back.
class Updater {
 public:
  Updater(Context& context, Shards& shards, Homes& homes, const Sums& sums, const Progress& progress,
          const Decision& decision)
      : context_(context),
        shards_(shards),
        homes_(homes),
        sums_(sums),
        progress_(progress),
        decision_(decision),
        windows_(context, shards.reserves().device_windows) {}

  /// The norms that LayerwiseRules are given in Phase::apply, and where each parameter's start.
  std::vector<double> norms;
  std::vector<std::size_t> first_norm;

  /// Whether a phase works on a piece of a target. The average of a parameter that never trained is its master already.
  [[nodiscard]] bool includes(Phase phase, const UpdateTarget& target, const Piece& piece) const {
    const std::size_t param = piece.param.index();
    if (phase == Phase::average) return !decision_.present.contains(param) && progress_.steps[param] > 0;
    return decision_.present.contains(param) && (progress_.late[param].empty() || target.lag || target.matrix.buffer);
  }

  /// A GPU takes all targets that it holds and that have the same code in
  /// one launch. `then` is called on each target in turn, once its work is queued or done.
  void run(Phase phase, std::span<const UpdateTarget> targets, FunctionRef<void(const UpdateTarget&)> then = {}) {
    std::vector<const ChunkCode*> launched;
    for (const UpdateTarget& target : targets) {
      if (!on_device(target) || std::ranges::count(launched, code(target)) > 0) continue;
      launched.push_back(code(target));
      std::vector<Job> alike;
      for (const UpdateTarget& other : targets) {
        if (on_device(other) && code(other) == code(target))
          alike.push_back({other, Homes::whole(shards_[other.chunk])});
      }
      launch(phase, alike, StreamRole::compute);
    }
    for (const UpdateTarget& target : targets) {
      if (shards_[target.chunk].residence.windowed()) run_elsewhere(phase, target);
    }
    for (const UpdateTarget& target : targets) {
      if (shards_[target.chunk].stream() == StreamRole::host) run_elsewhere(phase, target);
      if (then) then(target);
    }
  }

 private:
  struct Job {
    const UpdateTarget& target;
    Span span;
    GradientStats* stats = target.stats.buffer ? reinterpret_cast<GradientStats*>(target.stats.data()) : nullptr;
  };

  [[nodiscard]] bool on_device(const UpdateTarget& target) const {
    return shards_[target.chunk].residence.memory == Memory::device;
  }
  [[nodiscard]] const ChunkCode* code(const UpdateTarget& target) const {
    return &context_.code(shards_[target.chunk].chunk);
  }

  /// For a shard that lives on the host or the disk.
  void run_elsewhere(Phase phase, const UpdateTarget& target) {
    std::span<const Piece> pieces = target.pieces;
    while (!pieces.empty() && !includes(phase, target, pieces.front())) pieces = pieces.subspan(1);
    while (!pieces.empty() && !includes(phase, target, pieces.back())) pieces = pieces.first(pieces.size() - 1);
    if (pieces.empty()) return;

    const Shard& shard = shards_[target.chunk];
    const auto work = [&](const Span& span) {
      const auto on = [&](StreamRole stream, const Job& job) { launch(phase, {&job, 1}, stream); };
      if (shard.residence.windowed()) {  // on a stream of the library's, where it does not queue behind the model
        windows_.pass(span, decision_.sum_types[target.chunk], [&](const Span& copy) {
          on(StreamRole::network, {target, copy});
        });
      } else if (phase == Phase::term_norms && shard.on_disk()) {
        add_page_norms(target, span);
      } else {
        on(StreamRole::host, {target, span});
      }
      if (phase == Phase::apply && !shard.chunk.has_working_weights()) homes_.upload_weights(span);
    };
    const Use use = phase == Phase::apply ? Use::change : Use::read;
    homes_.visit(shard, {{{use, Use::read, use, phase == Phase::average ? Use::change : use}}}, pieces.front().in_shard,
                 pieces.back().in_shard + pieces.back().size, work, Homes::Ahead::all);
  }

  /// Adds one page's statistics to those of its pieces.
  void add_page_norms(const UpdateTarget& target, const Span& page) {
    const std::size_t terms = context_.formats.rule_of(page.shard->chunk).norm_count;
    std::vector<GradientStats> found(terms * target.pieces.size());
    const Job job{target, page, found.data()};
    launch(Phase::term_norms, {&job, 1}, StreamRole::host);
    auto* total = reinterpret_cast<GradientStats*>(target.stats.data());
    const GradientStats* next = found.data();
    for (std::size_t term = 0; term < terms; ++term) {
      for (const Piece& piece : target.pieces) {
        if (!includes(Phase::term_norms, target, piece)) continue;
        if (piece.in_shard >= page.begin) *total = {};
        if (piece.in_shard < page.end && piece.in_shard + piece.size > page.begin) *total += *next++;
        ++total;
      }
    }
  }

  /// All the jobs have one ChunkCode.
  void launch(Phase phase, std::span<const Job> jobs, StreamRole stream) {
    std::vector<Reporter::Scope> scopes;
    used_.clear();
    updates_.resize(jobs.size());
    for (std::size_t i = 0; i < jobs.size(); ++i) {
      const std::array allocations = jobs[i].span.allocations();
      used_.insert(used_.end(), allocations.begin(), allocations.end());
      used_.push_back(jobs[i].target.matrix.buffer.get());
      describe(phase, jobs[i], updates_[i]);
    }
    const UpdatePass pass{phase, updates_, decision_.factor, &sums_.non_finite_flag(),
                          static_cast<float>(1 - context_.settings.average_decay.value_or(1))};
    context_.streams.submit(stream, used_, [&](Launch launch) {
      for (const Job& job : jobs) {
        auto scope = context_.reporter.begin(Activity::update, context_.unit_name(job.span.shard->chunk), 0,
                                             stream == StreamRole::host ? traffic(phase, job) : 0);
        if (scope) scopes.push_back(std::move(scope));
      }
      code(jobs.front().target)->state->run(launch, pass);
    });
    if (stream == StreamRole::host) return;
    // Each launch writes its own entries of these, so none has to wait for another.
    context_.streams.note_last_work(stream, sums_.stats_allocation());
    if (const Buffer& stats = jobs.front().target.stats.buffer) context_.streams.note_last_work(stream, *stats);
  }

  /// The bytes that a job reads and writes.
  [[nodiscard]] std::int64_t traffic(Phase phase, const Job& job) const {
    const std::int64_t count = job.span.end - job.span.begin;
    return count * bytes_of(decision_.sum_types[job.target.chunk]) +
           (phase == Phase::apply ? 2 : 1) * job.span.shard->state_bytes(count);
  }

  void describe(Phase phase, const Job& job, ShardUpdate& update) const {
    const auto& [target, span, stats] = job;
    const Shard& shard = *span.shard;
    update.state = span.arrays();
    update.sum = span.data(Array::sum);
    update.narrow = decision_.sum_types[target.chunk] != DataType::f32;
    update.average = shard.format.averages ? reinterpret_cast<float*>(span.average_at(span.origin).data()) : nullptr;
    update.stats = stats;
    update.mean_factor = shard.chunk.mean_factor;
    update.matrix = {nullptr, target.matrix_type == DataType::bf16};
    if (target.matrix.buffer)
      update.matrix.data =
          target.matrix.data() +
          std::max<std::int64_t>(span.begin - target.pieces.front().in_shard, 0) * bytes_of(target.matrix_type);
    update.rows.clear();
    const std::size_t terms = phase == Phase::apply ? context_.formats.rule_of(shard.chunk).norm_count : 0;
    for_each_piece_in(target.pieces, span.begin, span.end, [&](const Piece& piece) {
      if (!includes(phase, job.target, piece)) return;
      UpdateRow& row = update.rows.emplace_back(
          row_of(context_, shard, piece, progress_.steps[piece.param.index()] - job.target.lag.value_or(0)));
      row.offset -= job.span.origin;
      if (terms > 0)
        row.norms = {{&norms[first_norm[piece.param.index()]], terms}, context_.manifest.whole_size(piece.param)};
    });
  }

  Context& context_;
  Shards& shards_;
  Homes& homes_;
  const Sums& sums_;
  const Progress& progress_;
  const Decision& decision_;
  DeviceWindows windows_;
  std::vector<Allocation*> used_;
  std::vector<ShardUpdate> updates_;
};

/// Updates the chunks of MatrixRules, on all ranks.
class MatrixPhase {
 public:
  virtual ~MatrixPhase() = default;
  virtual void run(Updater& updater, const Decision& decision) = 0;
  /// See RowMoments.
  virtual std::vector<float> read_row_moment(ParamId param, bool on_all_ranks) = 0;
  virtual void write_row_moment(ParamId param, std::span<const float> rows) = 0;
};

}  // namespace zerocore::detail
