#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include <zerocore/engine/flow/collector.hpp>
#include <zerocore/engine/flow/offloaded_sums.hpp>
#include <zerocore/engine/flow/staging.hpp>
#include <zerocore/engine/state/progress.hpp>
#include <zerocore/engine/state/step_state.hpp>

namespace zerocore::detail {

/// Keeps the step's gradient sums: over commits, and over ranks. The ranks' mean is taken where the model computes, and
/// is added to a sum where that lives. Statistics are taken in the same pass.
class Sums {
 public:
  ZEROCORE_DETAIL_RARE Sums(Context& context, Shards& shards, Homes& homes, StepState& step, Progress& progress)
      : context_(context),
        shards_(shards),
        step_(step),
        progress_(progress),
        collector_(context, shards),
        staged_(context.allocator, context.transfers, context.streams.device_memory(), shards.reserves().sum,
                "staging gradient sums"),
        offloaded_(context, shards, homes),
        stats_index_(context.manifest.parameter_count()),
        last_step_(shards.size()) {
    std::size_t count = 1;  // after the non_finite_flag
    for (const Shard& shard : shards) {
      for (const Piece& piece : shard.measured) stats_index_[piece.param.index()] = count++;
    }
    const auto bytes = static_cast<std::int64_t>(count * sizeof(GradientStats));
    stats_ = context.allocator.allocate(Memory::host, MemoryKind::buffers, bytes, "gradient statistics");
    non_finite_flag() = 0;
  }

  /// Of the piece of a parameter that this rank measures.
  [[nodiscard]] GradientStats* stats(ParamId param) const {
    return reinterpret_cast<GradientStats*>(stats_->data) + stats_index_[param.index()];
  }
  [[nodiscard]] Allocation& stats_allocation() const { return *stats_; }
  /// For UpdateKernel::non_finite_flag. It lies in that allocation.
  [[nodiscard]] std::uint32_t& non_finite_flag() const {
    return reinterpret_cast<GradientStats*>(stats_->data)->largest_bits;
  }

  /// Whether a handle may leave its 16-bit gradient in a chunk's fp32 sum. Widening it later costs a copy, so a chunk
  /// that was opened several times in its last step is widened from the first. The results are the same either way.
  [[nodiscard]] bool may_stay_narrow(std::size_t chunk) const {
    return shards_[chunk].chunk.alone() && step_.sums[chunk].times_opened == 0 && last_step_[chunk].times_opened <= 1;
  }

  /// The type that a chunk's sum now has.
  [[nodiscard]] DataType type_of(std::size_t chunk) const {
    return step_.sums[chunk].narrow ? shards_[chunk].chunk.type : shards_[chunk].format.sum_type;
  }

  /// Moves a narrow gradient to a buffer of the chunk's size, and leaves the sum empty.
  void take_narrow(std::size_t chunk, const Buffer& to) {
    const Shard& shard = shards_[chunk];
    context_.copy(shard.chunk, {to}, {shard.home.sum}, shard.chunk.size() * shard.weight_bytes());
    step_.sums[chunk].narrow = step_.sums[chunk].filled = false;
  }

  /// Adds committed gradients to a sum that is whole on this rank.
  void accumulate(std::size_t chunk, const Buffer& opened) {
    const Shard& shard = shards_[chunk];
    ++step_.sums[chunk].additions;
    if (shard.offloaded()) return accumulate_offloaded(shard, opened);
    std::vector<Row> rows;
    for (const ParamId param : shard.chunk.params) {
      const std::int64_t offset = context_.layout.locate(param).offset;
      if (context_.layout.size(param) > 0) rows.push_back({offset, context_.layout.size(param), offset});
    }
    const bool keep = std::exchange(step_.sums[chunk].filled, true);
    const bool complete = shard.chunk.alone();
    const Buffer& sum = shard.home.sum;
    submit(shard, sum, opened, nullptr, complete, [&](Launch launch, GradientStats* stats) {
      kernels(shard).sum(launch, sum->data, rounded(shard, {.own = opened->data, .own_position = 0, .count = 1}), false,
                         keep, rows, stats);
    });
    step_.sums[chunk].measured = complete;
  }

  /// Starts adding some ranks' gradients to a sharded sum. `opened` is null unless this rank is one of them.
  void reduce(std::size_t chunk, const Buffer& opened, const RankSet& giving) {
    const Shard& shard = shards_[chunk];
    const Partition& partition = shard.among_shards;
    if (partition.includes_any(giving)) {
      const bool keep = std::exchange(step_.sums[chunk].filled, true);
      const std::int64_t number = ++step_.sums[chunk].additions;
      last_reduction_ =
          start(shard, collector_.collect(shard, partition, {opened}, 0, false, giving, packing_counter(shard)),
                [this, &shard, keep, number](const Collection& got) { add_mean(shard, got, keep, number); });
      // On a slow link the next commit's round queues behind this transfer. Summing the last one now, and not after
      // that round, keeps the link busy meanwhile.
      if (shard.chunk.shard_packing.bits > 0 && !context_.streams.accelerated())
        context_.transfers.finish(std::exchange(last_packed_, last_reduction_));
    }
    if (shard.chunk.replicas > 1 && std::ranges::count(giving, true) > 0) reduce_replicas_if_last(shard);
  }

  void finish_reductions() { context_.transfers.finish(last_reduction_); }

  /// When the step's state is replaced.
  void forget() {
    offloaded_.forget();
    context_.pool.stop_holding();
  }

  /// Makes each of these chunks' sums the mean over its ranks, and measures it. This rank holds them. Those that are
  /// reduced at the step need the same call on their other ranks; for the rest it may be repeated. On a GPU the
  /// statistics are there once the work on their allocation has ended.
  void complete(std::span<const std::size_t> chunks) {
    context_.transfers.finish_all();
    offloaded_.finish();
    expect_these_passes();
    const auto differs = [&](std::size_t chunk) {
      return shards_[chunk].chunk.replicas > 1 && !step_.sums[chunk].same_on_replicas;
    };
    for (const std::size_t chunk : chunks) {
      const Shard& shard = shards_[chunk];
      last_step_[chunk] = {step_.sums[chunk].times_opened, step_.sums[chunk].additions};
      zero_if_empty(shard);
      if (shard.chunk.stage < 2 && shard.chunk.shards > 1) reduce_in_place(chunk, false);
    }
    context_.transfers.finish_all();
    for (const std::size_t chunk : chunks) {
      if (differs(chunk)) reduce_in_place(chunk, true);
    }
    context_.transfers.finish_all();
    for (const std::size_t chunk : chunks) {
      if (differs(chunk)) all_gather_among_replicas(shards_[chunk]);
      if (!std::exchange(step_.sums[chunk].measured, true)) measure(shards_[chunk]);
    }
    context_.transfers.finish_all();
  }

 private:
  using Action = Contribution::Action;

  struct Counts {
    std::int64_t times_opened = 0;
    std::int64_t additions = 0;
  };

  GradientKernels& kernels(const Shard& shard) { return *context_.code(shard.chunk).gradients; }

  void zero_if_empty(const Shard& shard) {
    if (std::exchange(step_.sums[shard.index].filled, true)) return;
    shard.offloaded() ? offloaded_.zero(shard)
                      : context_.streams.zero({shard.home.sum}, shard.home.sum->bytes, StreamRole::network);
  }

  /// On a GPU, replicas take their mean during what should be the last pass, which hides it. If more gradients follow,
  /// each replica adds its own to that mean, and the step takes the mean again.
  void reduce_replicas_if_last(const Shard& shard) {
    SumState& sum = step_.sums[shard.index];
    sum.same_on_replicas = ++sum.reductions == progress_.expected_passes && context_.streams.accelerated();
    if (!sum.same_on_replicas) return;
    zero_if_empty(shard);
    reduce_in_place(shard.index, true);
    all_gather_among_replicas(shard);
  }

  /// Only the chunks that all ranks reduce together count, so that all expect the same.
  void expect_these_passes() {
    std::int64_t fewest = 0;
    for (const Shard& shard : shards_) {
      const std::int64_t count = step_.sums[shard.index].reductions;
      if (count > 0 && shard.chunk.holders->members() == context_.peers.size())
        fewest = fewest == 0 ? count : std::min(fewest, count);
    }
    progress_.expected_passes = fewest;
  }

  /// Keys the random bits by the chunk, by how far it has trained, and by which of the step's roundings this is.
  [[nodiscard]] std::uint32_t counter_for(const Shard& shard, std::uint64_t rounding) const {
    std::int64_t steps = 0;
    for (const ParamId param : shard.chunk.params) steps += progress_.steps[param.index()];
    const std::uint64_t key = parameter_key(progress_.seed, context_.manifest.name(shard.chunk.params.front()));
    return counter_of(mix_bits(key + (rounding << 32 | to_size(context_.peers.rank()))), steps, 0);
  }

  Terms rounded(const Shard& shard, Terms terms) {
    terms.stochastic = context_.settings.stochastic_sums;
    if (terms.stochastic) terms.counter = counter_for(shard, ++step_.sums[shard.index].roundings);
    return terms;
  }

  /// It has a count of its own, since the order of packing and rounding depends on Options::overlap.
  std::uint32_t packing_counter(const Shard& shard) {
    return shard.chunk.may_pack ? counter_for(shard, ~step_.sums[shard.index].packings++) : 0;
  }

  /// Calls `then(collection)` once it can submit work that sees what has arrived.
  template <class Then>
  Transfers::Ticket start(const Shard& shard, Collection collection, const Then& then) {
    Exchange exchange = std::exchange(collection.exchange, {});
    return context_.transfers.start({Activity::reduce, context_.unit_name(shard.chunk), std::move(exchange),
                                     collection.source, collection.received, [then, collection] { then(collection); }});
  }

  [[nodiscard]] GradientStats* first_stats(const Shard& shard) const {
    return shard.measured.empty() ? nullptr : stats(shard.measured.front().param);
  }

  /// The host measures a sum along with the addition that was the last one in the step before, while the GPU is busy.
  /// If that guess is wrong, the step measures it again.
  void add_on_host(Contribution given, bool complete, std::int64_t number) {
    const Shard& shard = *given.shard;
    const bool measuring = step_.sums[shard.index].measured = complete && number == last_step_[shard.index].additions;
    if (measuring) given.stats = first_stats(shard);
    offloaded_.take(std::move(given));
  }

  /// So that the placement changes no bit, a first gradient is copied and not added wherever a sum on the device would
  /// be lent to it.
  void accumulate_offloaded(const Shard& shard, const Buffer& opened) {
    SumState& sum = step_.sums[shard.index];
    const bool keep = std::exchange(sum.filled, true), complete = shard.chunk.alone();
    const DataType type = shard.chunk.type;
    if (!keep && (complete || shard.format.sum_type == type)) {
      sum.narrow = shard.format.sum_type != type;
      sum.measured = complete;
      if (complete) measure(shard, opened, 0, true);
      offloaded_.take({&shard, {opened}, type, Action::copy});
    } else {
      const Action action = !keep                              ? Action::convert
                            : std::exchange(sum.narrow, false) ? Action::widen_and_add
                                                               : Action::add;
      add_on_host({&shard, {opened}, type, action, rounded(shard, {})}, complete, sum.additions);
    }
    if (shard.residence.behind_bus())
      context_.pool.hold(shard.chunk.unit, context_.layout.chunks(shard.chunk.unit).size(), opened);
  }

  /// An offloaded 16-bit sum is uploaded and added to on the device: rounding the mean to download it would change the
  /// result.
  void add_mean(const Shard& shard, const Collection& got, bool keep, std::int64_t number) {
    const bool complete = step_.sums[shard.index].measured = shard.chunk.replicas == 1;
    const bool apart = keep && shard.offloaded() && shard.format.sum_type == DataType::f32;
    const Buffer sum = bring(shard, keep && !apart);
    submit(shard, sum, got.source, got.received, complete && !apart, [&](Launch launch, GradientStats* stats) {
      kernels(shard).sum(launch, sum->data, rounded(shard, got.terms), got.of_sums, keep && !apart, shard.rows, stats);
    });
    if (apart) return add_on_host({&shard, {sum}, DataType::f32, Action::add}, complete, number);
    if (shard.offloaded()) offloaded_.take({&shard, {sum}, shard.format.sum_type, Action::copy});
  }

  /// The sum, where the model computes. An offloaded one is staged, and must be put back.
  Buffer bring(const Shard& shard, bool with_contents) {
    if (!shard.offloaded()) return shard.home.sum;
    Buffer sum = staged_.take(shard.home.sum->bytes);
    if (with_contents) offloaded_.copy_out(shard, sum);
    return sum;
  }

  void put_back(const Shard& shard, const Buffer& sum, std::int64_t offset, std::int64_t bytes) {
    if (!shard.offloaded()) return;
    offloaded_.copy_in(shard, {sum}, shard.format.sum_type, offset / shard.sum_bytes(),
                       (offset + bytes) / shard.sum_bytes());
  }

  /// Statistics need no ordering of their own: each chunk's are written in the order of the work on its sum.
  template <class Work>
  void submit(const Shard& shard, const Buffer& sum, const Buffer& own, const Buffer& received, bool measuring,
              const Work& work) {
    GradientStats* const first = measuring ? first_stats(shard) : nullptr;
    context_.streams.submit(StreamRole::network, {sum.get(), own.get(), received.get()},
                            [&](Launch launch) { work(launch, first); });
    if (first != nullptr) context_.streams.note_last_work(StreamRole::network, *stats_);
  }

  /// Divides a sum among the shards' ranks or the replicas, and leaves each with the mean of its share.
  void reduce_in_place(std::size_t chunk, bool among_replicas) {
    const Shard& shard = shards_[chunk];
    const Partition& partition = among_replicas ? shard.among_replicas : shard.among_shards;
    const std::int64_t first = among_replicas ? shard.sum_offset() : 0;
    const std::int64_t own = first + partition.own_offset() * shard.sum_bytes();
    const bool complete = step_.sums[chunk].measured = among_replicas || shard.chunk.replicas == 1;
    const Buffer sum = bring(shard, true);
    start(
        shard,
        collector_.collect(shard, partition, {sum, first}, among_replicas ? own : 0, true, {}, packing_counter(shard)),
        [this, &shard, &partition, sum, own, among_replicas, complete](const Collection& got) {
          submit(shard, sum, nullptr, got.received, complete, [&](Launch launch, GradientStats* stats) {
            kernels(shard).sum(launch, sum->data + own, rounded(shard, got.terms), true, false,
                               among_replicas ? shard.measured_rows : shard.rows, stats);
          });
          partition.for_each_slice(partition.own(), [&](std::int64_t, std::int64_t, std::int64_t size) {
            put_back(shard, sum, own, size * shard.sum_bytes());
          });
        });
  }

  void all_gather_among_replicas(const Shard& shard) {
    const Buffer sum = bring(shard, true);
    const Place whole{sum, shard.sum_offset()}, own{sum, shard.measured_offset()};
    const auto keep = [this, &shard, sum] {
      put_back(shard, sum, shard.sum_offset(), shard.chunk.shard_size * shard.sum_bytes());
    };
    if (const Packing packing = shard.chunk.replica_packing; packing.bits > 0) {
      const auto then = [this, &shard, sum, keep] {
        measure(shard, sum, shard.measured_offset(), false);  // The norm is that of what the update will read.
        keep();
      };
      return collector_.start({shard, shard.among_replicas, packing, own, whole, true, packing_counter(shard)}, then);
    }
    context_.transfers.start({Activity::reduce, context_.unit_name(shard.chunk),
                              shard.among_replicas.gather(whole.data(), own.data(), shard.sum_bytes(), {}), nullptr,
                              sum, keep});
  }

  void measure(const Shard& shard) {
    if (shard.offloaded()) return offloaded_.measure(shard, type_of(shard.index), first_stats(shard));
    measure(shard, shard.home.sum, shard.measured_offset(), step_.sums[shard.index].narrow);
  }

  void measure(const Shard& shard, const Buffer& values, std::int64_t offset, bool narrow) {
    submit(shard, values, nullptr, nullptr, true, [&](Launch launch, GradientStats* stats) {
      kernels(shard).measure(launch, values->data + offset, narrow, shard.measured_rows, stats);
    });
  }

  Context& context_;
  Shards& shards_;
  StepState& step_;
  Progress& progress_;
  Collector collector_;
  Staging staged_;
  OffloadedSums offloaded_;
  Buffer stats_;
  std::vector<std::size_t> stats_index_;
  std::vector<Counts> last_step_;  ///< For each chunk. See SumState.
  Transfers::Ticket last_reduction_ = 0;
  Transfers::Ticket last_packed_ = 0;
};

}  // namespace zerocore::detail
