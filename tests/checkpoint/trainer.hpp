#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <functional>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <zerocore/checkpoint.hpp>
#include <zerocore/checkpoint/prune.hpp>
#include <zerocore/core/core.hpp>

#include "checkpoint/files.hpp"
#include "support/rig.hpp"

namespace checkpoint_test {

namespace ck = zerocore::detail::checkpoint;
using harness::Composition;
using harness::compositions;
using harness::Description;
using harness::Values;
using Names = std::vector<std::string>;

/// Every kind of parameter, and a name that JSON has to escape.
inline Description varied_model() {
  return {{{.name = "embed", .shape = {37, 21}, .aliases = {"head"}},
           {.name = "empty", .shape = {0, 4}},
           {.name = "scalar", .shape = {}, .group = 1},
           {.name = "base", .shape = {500}, .unit = 1, .trainable = false},
           {.name = "norm", .shape = {130}, .unit = 1, .group = 1, .keep_fp32 = true},
           {.name = "rare", .shape = {3}, .unit = 1},
           {.name = "層/\"в\"\\\n.😀", .shape = {2, 64}, .unit = 2}}};
}

/// The model with other initial values, so that none of them can pass for one that was loaded.
inline Description blank(Description model = varied_model()) {
  for (harness::Tensor& tensor : model.tensors) tensor.initial = 0.75F;
  return model;
}

struct Cluster {
  int ranks = 1;
  zc::ShardPlan plan{.stage = 2};
  const Composition* composition = &compositions().front();
  std::int64_t chunk_bytes = 1 << 20;
  int bits = 0;  ///< Of gradients and weights in transfers.
};

/// All that a user can see of an optimizer, as bits and by name.
using Snapshot = std::map<std::string, std::vector<std::uint64_t>>;

/// One rank of a training run. It saves through what `zc::save` and `zc::save_in_background` call, to give them a disk.
struct Trainer {
  harness::Rig& rig;
  zc::OptimizerBase& optimizer = rig.optimizer();

  void save(const fs::path& folder, const zc::SaveOptions& options = {}, ck::Disk& disk = unsynced_disk()) const {
    ck::save(zc::detail::core_of(optimizer), disk, folder, options);
  }
  zc::BackgroundSave save_in_background(const fs::path& folder, const zc::SaveOptions& options = {},
                                        ck::Disk& disk = unsynced_disk()) const {
    return zc::BackgroundSave(ck::save_in_background(zc::detail::core_of(optimizer), disk, folder, options));
  }

  [[nodiscard]] int rank() const { return rig.rank(); }
  [[nodiscard]] std::size_t id(std::string_view name) const { return optimizer.manifest().find(name).value().index(); }
  [[nodiscard]] Values read(std::string_view name) const { return rig.read(id(name)); }
  [[nodiscard]] double& rate(std::size_t group) const {
    return *std::get<double*>(zc::detail::core_of(optimizer).policies().update->group_fields(group).front().target);
  }

  /// One pass in which each element's gradient is `gradient(name, element, weight)` on all ranks.
  using Gradient = std::function<std::optional<float>(const std::string&, std::size_t, float)>;
  void backward(const Gradient& gradient) const {
    for (std::size_t param = 0; param < rig.model().tensors.size(); ++param) {
      const harness::Tensor& tensor = rig.model().tensors[param];
      if (!tensor.trainable || !gradient(tensor.name, 0, 0)) continue;
      Values values = rig.weights(param);
      for (std::size_t i = 0; i < values.size(); ++i)
        values[i] = *gradient(tensor.name, i, values[i]) * rig.loss_scale();
      rig.give(param, values);
    }
  }

  void step_with(float gradient) const {
    backward([&](const std::string&, std::size_t, float) { return gradient; });
    rig.step();
  }

  /// Steps `first` to `last` of a fixed run: step 3 overflows, step 5 changes a rate, steps 6 to 8 have "scalar"
  /// frozen, and "rare" has a gradient in even steps only. Gradients have few bits, so their mean is exact.
  void train(int first, int last) const {
    for (int step = first; step <= last; ++step) {
      if (step == 5) rate(0) = 0.0123456789;
      if (step == 6 || step == 9) rig.set_frozen(id("scalar"), step == 6);
      backward([&](const std::string& name, std::size_t i, float weight) -> std::optional<float> {
        if (name == "rare" && step % 2 == 1) return std::nullopt;
        if (step == 3) return std::numeric_limits<float>::infinity();
        return std::round(weight * 16 + static_cast<float>((i * 7 + static_cast<std::size_t>(step)) % 23) - 11) / 64;
      });
      rig.step();
    }
  }

  [[nodiscard]] Snapshot snapshot() const {
    Snapshot seen;
    for (std::size_t param = 0; param < rig.model().tensors.size(); ++param) {
      auto& bits = seen[rig.model().tensors[param].name];
      for (const Values& values : {rig.read(param), rig.weights(param)}) {
        for (const float value : values) bits.push_back(std::bit_cast<std::uint32_t>(value));
      }
      bits.insert(bits.end(),
                  {static_cast<std::uint64_t>(rig.step_count(param)), optimizer.frozen(zc::ParamId(param))});
    }
    for (const double setting : {rate(0), rate(1), double{rig.loss_scale()}}) {
      seen["(settings)"].push_back(std::bit_cast<std::uint64_t>(setting));
    }
    return seen;
  }

 private:
  /// Hundreds of real syncs would take most of the suite's time.
  static ck::Disk& unsynced_disk() {
    static struct : ck::Disk {
      int sync(int) override { return 0; }
    } disk;
    return disk;
  }
};

using Program = std::function<void(const Trainer&)>;

inline void run(const Cluster& cluster, const Description& model, const Program& program) {
  harness::Setup setup{cluster.ranks, cluster.plan};
  setup.options.groups = {{.lr = 0.01, .weight_decay = 0.1, .momentum = 0.9}, {.lr = 0.02}};
  setup.options.chunk_bytes = cluster.chunk_bytes;
  setup.options.gradient_bits = setup.options.weight_bits = cluster.bits;
  setup.scaling = {.initial = 4, .interval = 4, .max = 64};
  harness::run(*cluster.composition, model, setup, [&](harness::Rig& rig) { program({rig}); });
}

/// Rank 0's snapshot after the program.
inline Snapshot state_after(const Cluster& cluster, const Description& model, const Program& program) {
  Snapshot result;
  run(cluster, model, [&](const Trainer& trainer) {
    program(trainer);
    Snapshot own = trainer.snapshot();
    if (trainer.rank() == 0) result = std::move(own);
  });
  return result;
}

/// Saves `varied_model` after `steps` steps.
inline Snapshot saved_state(const Cluster& cluster, int steps, const fs::path& folder) {
  return state_after(cluster, varied_model(), [&](const Trainer& t) {
    t.train(1, steps);
    t.save(folder);
  });
}

inline Snapshot loaded_state(const fs::path& folder) {
  return state_after({}, blank(), [&](const Trainer& t) { zc::load(t.optimizer, folder); });
}

/// The names whose bits differ, for a message that can be read.
inline std::string differences(const Snapshot& a, Snapshot b) {
  std::string names = a.size() == b.size() ? "" : "(the names) ";
  for (const auto& [name, bits] : a) names += bits == b[name] ? "" : name + " ";
  return names;
}

inline double largest_gap(const Values& a, const Values& b) {
  double gap = a.size() == b.size() ? 0 : std::numeric_limits<double>::infinity();
  for (std::size_t i = 0; i < std::min(a.size(), b.size()); ++i) {
    const double here = std::abs(double{a[i]} - double{b[i]});
    gap = std::isnan(here) || here > gap ? here : gap;
  }
  return gap;
}

inline fs::path state_file(const fs::path& folder, int rank) {
  for (const std::string& name : names_in(folder)) {
    if (name.ends_with("-" + std::to_string(rank) + ".safetensors")) return folder / name;
  }
  return {};
}

/// Leaves a checkpoint as it was just before its save ended.
inline void unfinish(const fs::path& folder) {
  const std::string first = state_file(folder, 0).filename();
  fs::rename(folder / ck::index_name, folder / (first.substr(0, first.rfind('-')) + "-index.partial"));
}

/// Prunes by an optimizer's run, or else by the files alone.
inline void prune(zc::OptimizerBase* optimizer, ck::Disk& disk, const fs::path& root, std::int64_t count) {
  if (optimizer != nullptr) return ck::keep_last(zc::detail::core_of(*optimizer), disk, root, count);
  ck::keep_last(disk, root, count, nullptr, [&](const fs::path& folder) { return ck::is_whole(disk, folder); });
}

}  // namespace checkpoint_test
