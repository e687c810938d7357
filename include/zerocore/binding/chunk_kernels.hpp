#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include <zerocore/binding/arithmetic.hpp>
#include <zerocore/binding/composition.hpp>
#include <zerocore/binding/kernel_batch.hpp>
#include <zerocore/kernels/rule_kernels.hpp>
#include <zerocore/storage/fp32.hpp>

namespace zerocore::detail {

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

/// `Gpu` is the accelerator that runs them, or void for the host.
template <class Gpu, class Weight, class Sum>
class BoundGradientKernels final : public GradientKernels {
 public:
  explicit BoundGradientKernels(Gpu* gpu = nullptr) : gpu_(gpu) {}

  void add(Launch launch, std::span<const Addition> additions) override {
    KernelBatch<Gpu, AddKernel<Weight>, true> batch(gpu_, launch);
    for (const auto& [target, source, size, keep, stats] : additions) {
      const bool non_temporal = launch.stream == StreamRole::host && is_worth_streaming(size * size_or_zero<Weight>);
      const Row row{0, size};
      batch.add({static_cast<const Weight*>(source), reinterpret_cast<Weight*>(target), keep, non_temporal}, {&row, 1},
                stats);
    }
    batch.finish();
  }

  void sum(Launch launch, std::byte* sum, const Terms& terms, bool of_sums, bool keep, std::span<const Row> rows,
           GradientStats* stats) override {
    const bool non_temporal = launch.stream == StreamRole::host && !keep && !rows.empty() &&
                              is_worth_streaming((rows.back().offset + rows.back().size) * size_or_zero<Sum>);
    with_type(of_sums, [&]<class T>(T) {
      run_kernel<true>(gpu_, launch, SumKernel<T, Sum>(terms, sum, keep, non_temporal && !of_sums), rows, stats);
    });
  }

  void measure(Launch launch, const std::byte* sum, bool narrow, std::span<const Row> rows,
               GradientStats* stats) override {
    with_type(!narrow, [&]<class T>(T) {
      run_kernel<true>(gpu_, launch, AddKernel<T>{reinterpret_cast<const T*>(sum), nullptr, false, false}, rows, stats);
    });
  }

  void pack(Launch launch, const PackJob& job, bool of_sums, std::span<const Row> rows) override {
    with_type(of_sums, [&]<class T>(T) {
      std::vector<typename PackKernel<T>::Row> blocks;
      for (const Row& row : rows) blocks.push_back(PackKernel<T>::Row::of(row));
      run_kernel<false>(gpu_, launch, PackKernel<T>{job}, blocks);
    });
  }

  void unpack(Launch launch, Packing packing, const std::byte* packed, std::byte* values, bool of_sums, bool keep,
              std::span<const Row> rows) override {
    with_type(of_sums, [&]<class T>(T) {
      run_kernel<false>(gpu_, launch, UnpackKernel<T>{packing, packed, reinterpret_cast<T*>(values), keep}, rows);
    });
  }

 private:
  template <class Work>
  static void with_type(bool of_sums, const Work& work) {
    // NOLINTNEXTLINE(bugprone-branch-clone): they are the same only where the sum has the weights' type
    of_sums ? work(Sum{}) : work(Weight{});
  }

  Gpu* gpu_;
};

template <class View, class Gpu>
void move_averages(Gpu* gpu, Launch launch, const UpdatePass& pass) {
  KernelBatch<Gpu, AverageKernel<View>, false> batch(gpu, launch);
  std::vector<Row> rows;
  for (const ShardUpdate& shard : pass.shards) {
    rows.clear();
    for (const UpdateRow& row : shard.rows) rows.push_back({row.offset, row.size});
    batch.add({{shard.state}, shard.average, pass.average_rate}, rows);
  }
  batch.finish();
}

/// This is where policies compose: each kernel is compiled with its precision, storages and rule inlined.
template <class Gpu, class View, class Rule>
class BoundStateKernels final : public StateKernels {
 public:
  explicit BoundStateKernels(const BoundRule<Rule>& rule, Gpu* gpu = nullptr) : rule_(rule), gpu_(gpu) {}

  void run(Launch launch, const UpdatePass& pass) override {
    if (pass.phase == Phase::apply) return run_on_state<Update>(launch, pass);
    if (pass.phase == Phase::average)
      return move_averages<StateView<Weight, typename View::MasterType, Fp32Moments>>(gpu_, launch, pass);
    if constexpr (MatrixRule<Rule>) {
      run_on_state<DirectionKernel<View, typename KernelsOf<Rule>::Type>>(launch, pass);
    } else if constexpr (LayerwiseRule<Rule>) {
      measure_terms(launch, pass, std::make_index_sequence<Rule::norm_count>());
    }
  }

  std::unique_ptr<LateUpdate> run_later([[maybe_unused]] Launch launch,
                                        [[maybe_unused]] const UpdatePass& pass) override {
    if constexpr (HasStreamControl<Gpu> && !MatrixRule<Rule> && !LayerwiseRule<Rule>) {
      return gpu_->late_update(rule_, batch_of<Update, false>(launch, pass).tasks());
    } else {
      return nullptr;
    }
  }

  void cast([[maybe_unused]] Launch launch, [[maybe_unused]] std::byte* weights,
            [[maybe_unused]] const StateArrays& state, [[maybe_unused]] std::span<const Row> rows) override {
    if constexpr (!keeps_weights<typename View::MasterType>) {
      run_kernel<false>(gpu_, launch, CastKernel<View, Weight>{{state}, reinterpret_cast<Weight*>(weights)}, rows);
    }
  }

 private:
  using Weight = typename View::WeightType;
  using Update = UpdateKernel<View, typename KernelsOf<Rule>::Type>;

  template <std::size_t... Terms>
  void measure_terms(Launch launch, const UpdatePass& pass, std::index_sequence<Terms...>) {
    (run_on_state<TermKernel<View, Rule, Terms>, true>(launch, pass, Terms), ...);
  }

  /// `Kernel` is the UpdateKernel, or wraps it.
  template <class Kernel, bool Measured = false>
  void run_on_state(Launch launch, const UpdatePass& pass, std::size_t term = 0) {
    batch_of<Kernel, Measured>(launch, pass, term).finish();
  }

  template <class Kernel, bool Measured>
  KernelBatch<Gpu, Kernel, Measured> batch_of(Launch launch, const UpdatePass& pass, std::size_t term = 0) {
    KernelBatch<Gpu, Kernel, Measured> batch(gpu_, launch);
    for (const ShardUpdate& shard : pass.shards) {
      Update update{{shard.state},
                    shard.sum,
                    Multiplier::of(pass.factor * shard.mean_factor),
                    shard.narrow,
                    pass.non_finite_flag,
                    shard.average,
                    pass.average_rate};
      if constexpr (MatrixRule<Rule>) update.matrix = shard.matrix;
      fill_table(shard.rows);
      batch.add(Kernel{update}, table_, Measured ? shard.stats + term * table_.size() : nullptr);
    }
    return batch;
  }

  void fill_table(std::span<const UpdateRow> rows) {
    table_.clear();
    for (std::size_t i = 0; i < rows.size(); ++i) {
      const UpdateRow& row = rows[i];
      const bool as_before = i > 0 && rows[i - 1].group == row.group && rows[i - 1].step == row.step;
      table_.push_back({row.offset, row.size,
                        as_before ? table_.back().coefficients : rule_.prepare(to_size(row.group), row.step),
                        row.counter});
    }
    if constexpr (LayerwiseRule<Rule>) {
      for (std::size_t i = 0; i < rows.size(); ++i) {
        if (!rows[i].norms.l2.empty()) rule_.rule().adjust(table_[i].coefficients, rows[i].norms);
      }
    }
  }

  const BoundRule<Rule>& rule_;
  Gpu* gpu_;
  std::vector<typename Update::Row> table_;
};

/// With a GPU, the host still works on the chunks that it holds.
class OnEitherProcessor final : public StateKernels {
 public:
  OnEitherProcessor(StateKernels* host, StateKernels* gpu) : host_(host), gpu_(gpu) {}

  void run(Launch launch, const UpdatePass& pass) override { on(launch).run(launch, pass); }
  std::unique_ptr<LateUpdate> run_later(Launch launch, const UpdatePass& pass) override {
    return gpu_->run_later(launch, pass);
  }
  void cast(Launch launch, std::byte* weights, const StateArrays& state, std::span<const Row> rows) override {
    on(launch).cast(launch, weights, state, rows);
  }

 private:
  StateKernels& on(Launch launch) { return launch.stream == StreamRole::host ? *host_ : *gpu_; }

  StateKernels* host_;
  StateKernels* gpu_;
};

inline void add_gpu_kernels(Composition& owner, ChunkCode& code, GradientKernels* gradients, StateKernels* state) {
  code.host_gradients = std::exchange(code.gradients, gradients);
  code.state = owner.make<OnEitherProcessor>(code.state, state);
}

}  // namespace zerocore::detail
