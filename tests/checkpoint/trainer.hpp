#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <functional>
#include <limits>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include <zerocore/checkpoint.hpp>
#include <zerocore/comm/thread_comm.hpp>
#include <zerocore/update/sgd.hpp>

#include "checkpoint/files.hpp"

namespace checkpoint_test {

namespace zc = zerocore;

/// Each unit has up to three parameters.
struct Net {
  std::vector<zc::ParamSpec> specs;
  std::map<std::string, std::string> aliases{};  ///< From the alias to the name.
  float start = 0;                               ///< Added to every initial value.

  void describe(zc::Manifest& manifest) const {
    zc::UnitId unit;
    for (std::size_t i = 0; i < specs.size(); ++i) {
      if (i % 3 == 0) unit = manifest.add_unit("unit " + std::to_string(i / 3));
      manifest.add(unit, specs[i]);
    }
    for (const auto& [alias, name] : aliases) manifest.alias(alias, *manifest.find(name));
  }

  [[nodiscard]] float initial(zc::ParamId param, std::int64_t element) const {
    return start + static_cast<float>(std::ssize(specs[param.index()].name) + element % 1009) / 1013;
  }

  void initialize(zc::ParamId param, std::int64_t offset, std::span<float> out) const {
    for (float& value : out) value = initial(param, offset++);
  }

  [[nodiscard]] Net starting_at(float value) const { return {specs, aliases, value}; }
};

/// Every kind of parameter, and names that JSON has to escape.
inline Net varied_net() {
  return {{{.name = "embed", .shape = {37, 21}},
           {.name = "empty", .shape = {0, 4}},
           {.name = "scalar", .shape = {}, .group = 1},
           {.name = "base", .shape = {500}, .trainable = false},
           {.name = "norm", .shape = {130}, .group = 1, .keep_fp32 = true},
           {.name = "rare", .shape = {3}},
           {.name = "層/\"в\"\\\n.😀", .shape = {2, 64}}},
          {{"head", "embed"}}};
}

/// A composition of policies. Sharding is chosen at run time, so that few optimizers have to be compiled.
enum class Kind { bf16, f16, f32_sgd };

struct Cluster {
  Kind kind = Kind::bf16;
  int ranks = 1;
  zc::ShardPlan plan{.stage = 2};
  std::int64_t chunk_bytes = 1 << 20;

  friend std::ostream& operator<<(std::ostream& out, const Cluster& c) {
    return out << "kind " << static_cast<int>(c.kind) << ", " << c.ranks << " ranks, stage " << c.plan.stage << ", "
               << c.plan.shards << " shards, cuts of " << c.plan.parameters_per_cut << ", chunks of " << c.chunk_bytes;
  }
};

/// All that a user can see of an optimizer, as bits and by name.
using Snapshot = std::map<std::string, std::vector<std::uint64_t>>;

/// One rank's optimizer, whatever its type.
struct Trainer {
  zc::OptimizerBase& optimizer;
  Kind kind;
  std::function<double&(std::size_t)> rate;
  std::function<void(const fs::path&, const zc::SaveOptions&)> save_with;
  std::function<zc::BackgroundSave(const fs::path&)> save_in_background;

  void save(const fs::path& folder) const { save_with(folder, {}); }
  [[nodiscard]] int rank() const { return optimizer.rank(); }
  [[nodiscard]] zc::ParamId id(std::string_view name) const { return optimizer.manifest().find(name).value(); }
  [[nodiscard]] std::vector<float> read(std::string_view name) const { return optimizer.read(id(name)); }
  [[nodiscard]] zc::detail::Engine& engine() const { return *zc::detail::Access::engine(optimizer); }

  /// What the model sees.
  [[nodiscard]] std::vector<float> weights(zc::ParamId param) const {
    const zc::Weights gathered = optimizer.gather(optimizer.manifest().unit(param));
    std::vector<float> values;
    with_type(param, [&]<class T>(T) {
      for (const T weight : gathered.view<T>(param)) values.push_back(static_cast<float>(weight));
    });
    return values;
  }

  /// One pass in which `gradient(param, element, weight)` is the same on all ranks. NaN for none.
  void backward(const std::function<float(zc::ParamId, std::size_t, float)>& gradient) const {
    zc::Pass pass = optimizer.begin_pass();
    for (const zc::ParamId param : params()) {
      if (!optimizer.manifest().spec(param).trainable || std::isnan(gradient(param, 0, 0))) continue;
      const std::vector<float> seen = weights(param);
      zc::Gradients opening = pass.open(optimizer.manifest().unit(param));
      with_type(param, [&]<class T>(T) {
        const std::span<T> out = opening.view<T>(param);
        for (std::size_t i = 0; i < out.size(); ++i) out[i] = T(gradient(param, i, seen[i]) * optimizer.loss_scale());
      });
      opening.commit();
    }
    pass.finish();
  }

  /// Steps `first` to `last` of a fixed run: step 3 overflows, step 5 changes a rate, steps 6 to 8 have "scalar"
  /// frozen, and "rare" has a gradient in even steps only. Gradients have few bits, so their mean is exact.
  void train(int first, int last) const {
    for (int step = first; step <= last; ++step) {
      if (step == 5) rate(0) = 0.0123456789;
      if (const auto scalar = optimizer.manifest().find("scalar")) {
        if (step == 6) optimizer.freeze(*scalar);
        if (step == 9) optimizer.unfreeze(*scalar);
      }
      backward([&](zc::ParamId param, std::size_t i, float weight) {
        if (optimizer.manifest().name(param) == "rare" && step % 2 == 1) return std::nanf("");
        if (step == 3) return std::numeric_limits<float>::infinity();
        return std::round(weight * 32 + static_cast<float>((i * 7 + static_cast<std::size_t>(step)) % 23) - 20) / 64;
      });
      optimizer.step();
    }
  }

  [[nodiscard]] Snapshot snapshot() const {
    Snapshot seen;
    for (const zc::ParamId param : params()) {
      auto& bits = seen[optimizer.manifest().name(param)];
      for (const auto& values : {optimizer.read(param), weights(param)}) {
        for (const float value : values) bits.push_back(std::bit_cast<std::uint32_t>(value));
      }
      bits.insert(bits.end(), {static_cast<std::uint64_t>(optimizer.step_count(param)), optimizer.frozen(param)});
    }
    for (const double setting : {rate(0), rate(1), double{optimizer.loss_scale()}}) {
      seen["(settings)"].push_back(std::bit_cast<std::uint64_t>(setting));
    }
    return seen;
  }

 private:
  [[nodiscard]] std::vector<zc::ParamId> params() const {
    std::vector<zc::ParamId> all;
    while (all.size() < optimizer.manifest().parameter_count()) all.emplace_back(all.size());
    return all;
  }

  template <class Visit>
  void with_type(zc::ParamId param, const Visit& visit) const {
    if (kind == Kind::f32_sgd || optimizer.manifest().spec(param).keep_fp32) return visit(float{});
    kind == Kind::f16 ? visit(zc::f16{}) : visit(zc::bf16{});
  }
};

struct GivenPlan {
  zc::ShardPlan given;
  [[nodiscard]] zc::ShardPlan plan(const zc::ShardContext&) const { return given; }
};

using Program = std::function<void(const Trainer&)>;

template <class... Slots, class... Instances>
void run_rank(const Cluster& cluster, Net net, const Program& program, Instances... instances) {
  using Optimizer = zc::ShardedOptimizer<Net, zc::Policies<zc::Sharding<GivenPlan>, Slots...>>;
  typename Optimizer::Options options{.chunk_bytes = cluster.chunk_bytes, .threads = 1, .timeout = zc::Seconds(60)};
  options.groups = {{.lr = 0.01, .weight_decay = 0.1}, {.lr = 0.02, .weight_decay = 0}};
  Optimizer optimizer(net, options, GivenPlan{cluster.plan}, std::move(instances)...);
  program({optimizer, cluster.kind, [&](std::size_t group) -> double& { return optimizer.group(group).lr; },
           [&](const fs::path& folder, const zc::SaveOptions& how) { zc::save(optimizer, folder, how); },
           [&](const fs::path& folder) { return zc::save_in_background(optimizer, folder); }});
}

inline void run(const Cluster& cluster, const Net& net, const Program& program) {
  zc::run_on_threads(cluster.ranks, [&](zc::ThreadComm comm) {
    INFO(cluster);
    using Threads = zc::Comm<zc::ThreadComm>;
    switch (cluster.kind) {
      case Kind::bf16:
        return run_rank<Threads>(cluster, net, program, std::move(comm));
      case Kind::f16:
        return run_rank<Threads, zc::Precision<zc::f16>>(cluster, net, program, std::move(comm),
                                                         zc::DynamicScale({.initial = 64, .interval = 4}));
      case Kind::f32_sgd:
        return run_rank<Threads, zc::Precision<float>, zc::Update<zc::Sgd>>(cluster, net, program, std::move(comm));
    }
  });
}

/// Rank 0's snapshot after the program.
inline Snapshot state_after(const Cluster& cluster, const Net& net, const Program& program) {
  Snapshot result;
  run(cluster, net, [&](const Trainer& trainer) {
    program(trainer);
    Snapshot own = trainer.snapshot();
    if (trainer.rank() == 0) result = std::move(own);
  });
  return result;
}

/// The names whose bits differ, for a message that can be read.
inline std::string differences(Snapshot a, Snapshot b) {
  std::string names = a.size() == b.size() ? "" : "(the names) ";
  for (const auto& [name, bits] : a) names += bits == b[name] ? "" : name + " ";
  return names;
}

inline fs::path state_file(const fs::path& folder, int rank) {
  for (const std::string& name : names_in(folder)) {
    if (name.ends_with("-" + std::to_string(rank) + ".safetensors")) return folder / name;
  }
  return {};
}

}  // namespace checkpoint_test
