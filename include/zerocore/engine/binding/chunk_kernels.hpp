#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include <zerocore/engine/binding/kernel_batch.hpp>
#include <zerocore/engine/kernels/gradient_kernels.hpp>
#include <zerocore/engine/kernels/state_kernels.hpp>
#include <zerocore/layout/footprint.hpp>

namespace zerocore::detail {

/// Converts one kind of chunk's state to and from fp32, in host memory.
class Codec {
 public:
  virtual ~Codec() = default;
  virtual void decode(const StateArrays& state, StateField field, std::int64_t offset, std::span<float> out) = 0;
  virtual void encode(const StateArrays& state, StateField field, std::int64_t offset, std::span<const float> in) = 0;
};

/// One parameter's part in an update.
struct UpdateRow {
  Row row;
  int group;
  std::int64_t step;
};

/// One shard's part in an update.
struct ShardUpdate {
  StateArrays state;
  const std::byte* sum;
  bool narrow;  ///< See SumState.
  std::vector<UpdateRow> rows;
};

/// One gradient of the framework's, and where it goes.
struct Addition {
  std::byte* target;
  const void* source;
  std::int64_t size;
  bool keep;  ///< Adds to the target, instead of replacing it.
  GradientStats* stats;
};

/// The kernels of one kind of trainable chunk. On a GPU each call is one launch. A null `stats` asks for none.
class ChunkKernels {
 public:
  virtual ~ChunkKernels() = default;
  /// No two may have the same target.
  virtual void add(Launch launch, std::span<const Addition> additions) = 0;
  /// The terms have the weights' type, or the sum's if `of_sums`.
  virtual void sum(Launch launch, std::byte* sum, const Terms& terms, bool of_sums, bool keep,
                   std::span<const Row> rows, GradientStats* stats) = 0;
  virtual void measure(Launch launch, const std::byte* sum, bool narrow, std::span<const Row> rows,
                       GradientStats* stats) = 0;
  virtual void update(Launch launch, std::span<const ShardUpdate> shards, double factor, std::uint32_t* alarm) = 0;
  virtual void cast(Launch launch, std::byte* weights, const StateArrays& state, std::span<const Row> rows) = 0;
};

template <class View>
class BoundCodec final : public Codec {
 public:
  void decode(const StateArrays& state, StateField field, std::int64_t offset, std::span<float> out) override {
    HostLoops::run_portably(CodecKernel<View>{{state}, field, nullptr, out.data()}, {offset, std::ssize(out)});
  }
  void encode(const StateArrays& state, StateField field, std::int64_t offset, std::span<const float> in) override {
    HostLoops::run_portably(CodecKernel<View>{{state}, field, in.data(), nullptr}, {offset, std::ssize(in)});
  }
};

/// This is where policies compose: each kernel is compiled with its precision, storages and rule inlined.
template <class Device, class Weight, class Sum, class Master, class Moments, class Rule>
class BoundKernels final : public ChunkKernels {
 public:
  using View = StateView<Weight, Master, Moments>;

  BoundKernels(Device& device, const Rule& rule, const std::vector<typename Rule::Hyper>& groups)
      : device_(device), rule_(rule), groups_(groups) {}

  void add(Launch launch, std::span<const Addition> additions) override {
    KernelBatch<Device, AddKernel<Weight>, true> batch(device_, launch);
    for (const auto& [target, source, size, keep, stats] : additions) {
      const bool stream = launch.queue == Queue::host && is_worth_streaming(size * size_or_zero<Weight>);
      const Row row{0, size};
      batch.add({static_cast<const Weight*>(source), reinterpret_cast<Weight*>(target), keep, stream}, {&row, 1},
                stats);
    }
    batch.finish();
  }

  void sum(Launch launch, std::byte* sum, const Terms& terms, bool of_sums, bool keep, std::span<const Row> rows,
           GradientStats* stats) override {
    const bool stream = launch.queue == Queue::host && !keep && !rows.empty() &&
                        is_worth_streaming((rows.back().offset + rows.back().size) * size_or_zero<Sum>);
    // NOLINTNEXTLINE(bugprone-branch-clone): they are the same only where the sum has the weights' type
    of_sums ? run_measured(launch, SumKernel<Sum, Sum>(terms, sum, keep), rows, stats)
            : run_measured(launch, SumKernel<Weight, Sum>(terms, sum, keep, stream), rows, stats);
  }

  void measure(Launch launch, const std::byte* sum, bool narrow, std::span<const Row> rows,
               GradientStats* stats) override {
    // NOLINTNEXTLINE(bugprone-branch-clone): as above
    narrow ? run_measured(launch, reader<Weight>(sum), rows, stats)
           : run_measured(launch, reader<Sum>(sum), rows, stats);
  }

  void update(Launch launch, std::span<const ShardUpdate> shards, double factor, std::uint32_t* alarm) override {
    KernelBatch<Device, Update, false> batch(device_, launch);
    for (const auto& [state, sum, narrow, rows] : shards) {
      table_.clear();
      for (std::size_t i = 0; i < rows.size(); ++i) {
        const auto& [row, group, step] = rows[i];
        const bool as_before = i > 0 && rows[i - 1].group == group && rows[i - 1].step == step;
        table_.push_back({row.offset, row.size,
                          as_before ? table_.back().coefficients : rule_.prepare({groups_[to_size(group)], step})});
      }
      batch.add({{state}, sum, Multiplier::of(factor), narrow, alarm}, table_);
    }
    batch.finish();
  }

  void cast([[maybe_unused]] Launch launch, [[maybe_unused]] std::byte* weights,
            [[maybe_unused]] const StateArrays& state, [[maybe_unused]] std::span<const Row> rows) override {
    if constexpr (!keeps_weights<Master>) {
      KernelBatch<Device, CastKernel<View, Weight>, false> batch(device_, launch);
      batch.add({{state}, reinterpret_cast<Weight*>(weights)}, rows);
      batch.finish();
    }
  }

 private:
  using Update = UpdateKernel<View, Sum, Rule>;

  template <class T>
  static AddKernel<T> reader(const std::byte* sum) {
    return {reinterpret_cast<const T*>(sum), nullptr, false, false};
  }

  template <class Kernel>
  void run_measured(Launch launch, const Kernel& kernel, std::span<const Row> rows, GradientStats* stats) {
    KernelBatch<Device, Kernel, true> batch(device_, launch);
    batch.add(kernel, rows, stats);
    batch.finish();
  }

  Device& device_;
  const Rule& rule_;
  const std::vector<typename Rule::Hyper>& groups_;
  std::vector<typename Update::Row> table_;
};

}  // namespace zerocore::detail
