#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include <zerocore/engine/kernels/gradient_kernels.hpp>
#include <zerocore/engine/kernels/state_kernels.hpp>
#include <zerocore/engine/memory/queues.hpp>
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

/// The kernels of one kind of trainable chunk. A null `stats` asks for none.
class ChunkKernels {
 public:
  virtual ~ChunkKernels() = default;
  virtual void add(Launch launch, std::byte* target, const void* source, std::int64_t size, bool keep,
                   GradientStats* stats) = 0;
  /// The terms have the weights' type, or the sum's if `of_sums`.
  virtual void sum(Launch launch, std::byte* sum, const Terms& terms, bool of_sums, bool keep,
                   std::span<const Row> rows, GradientStats* stats) = 0;
  virtual void measure(Launch launch, const std::byte* sum, std::span<const Row> rows, GradientStats* stats) = 0;
  virtual void update(Launch launch, const StateArrays& state, const std::byte* sum, double factor,
                      std::span<const UpdateRow> rows) = 0;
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

  void add(Launch launch, std::byte* target, const void* source, std::int64_t size, bool keep,
           GradientStats* stats) override {
    const bool stream = launch.queue == Queue::host && size * size_or_zero<Weight> >= streamed_from;
    const Row row{0, size};
    run_measured(launch,
                 AddKernel<Weight>{static_cast<const Weight*>(source), reinterpret_cast<Weight*>(target), keep, stream},
                 {&row, 1}, stats);
  }

  void sum(Launch launch, std::byte* sum, const Terms& terms, bool of_sums, bool keep, std::span<const Row> rows,
           GradientStats* stats) override {
    // NOLINTNEXTLINE(bugprone-branch-clone): they are the same only where the sum has the weights' type
    of_sums ? run_measured(launch, SumKernel<Sum, Sum>(terms, sum, keep), rows, stats)
            : run_measured(launch, SumKernel<Weight, Sum>(terms, sum, keep), rows, stats);
  }

  void measure(Launch launch, const std::byte* sum, std::span<const Row> rows, GradientStats* stats) override {
    run_measured(launch, AddKernel<Sum>{reinterpret_cast<const Sum*>(sum), nullptr, false, false}, rows, stats);
  }

  void update(Launch launch, const StateArrays& state, const std::byte* sum, double factor,
              std::span<const UpdateRow> rows) override {
    table_.clear();
    for (std::size_t i = 0; i < rows.size(); ++i) {
      const auto& [row, group, step] = rows[i];
      const bool as_before = i > 0 && rows[i - 1].group == group && rows[i - 1].step == step;
      table_.push_back({row.offset, row.size,
                        as_before ? table_.back().coefficients : rule_.prepare({groups_[to_size(group)], step})});
    }
    run(launch, Update{{state}, reinterpret_cast<const Sum*>(sum), Multiplier::of(factor)}, table_);
  }

  void cast([[maybe_unused]] Launch launch, [[maybe_unused]] std::byte* weights,
            [[maybe_unused]] const StateArrays& state, [[maybe_unused]] std::span<const Row> rows) override {
    if constexpr (!keeps_weights<Master>) {
      run(launch, CastKernel<View, Weight>{{state}, reinterpret_cast<Weight*>(weights)}, rows);
    }
  }

 private:
  using Update = UpdateKernel<View, Sum, Rule>;
  static constexpr std::int64_t streamed_from = 4 << 20;

  template <class Kernel>
  void run(Launch launch, const Kernel& kernel, std::span<const typename Kernel::Row> rows) {
    if constexpr (Accelerator<Device>) {
      if (launch.queue != Queue::host) return device_.run(launch.queue, kernel, rows);
    }
    launch.loops.run(kernel, rows);
  }

  /// Gradients are only ever summed where the model computes.
  template <class Kernel>
  void run_measured(Launch launch, const Kernel& kernel, std::span<const Row> rows, GradientStats* stats) {
    if constexpr (Accelerator<Device>) {
      device_.measure(launch.queue, kernel, rows, stats);
    } else {
      launch.loops.measure(kernel, rows, stats);
    }
  }

  Device& device_;
  const Rule& rule_;
  const std::vector<typename Rule::Hyper>& groups_;
  std::vector<typename Update::Row> table_;
};

}  // namespace zerocore::detail
