// The optimizer's calls that take no tensor. Parameters go by name.

#include <pybind11/functional.h>
#include <pybind11/stl/filesystem.h>

#include <filesystem>
#include <map>
#include <string>
#include <vector>
#include <zerocore/checkpoint.hpp>
#include <zerocore/checkpoint/settings.hpp>
#include <zerocore/engine/ranks/peers.hpp>
#include <zerocore/engine/state/progress.hpp>
#include <zerocore/layout/layout.hpp>

#include "binding.hpp"

namespace binding {
namespace {

namespace ck = zc::detail::checkpoint;
using Optimizer = zc::AnyOptimizer;
using Path = std::filesystem::path;
using Renaming = std::map<std::string, std::string>;
using zc::detail::core_of;

/// A name that is not listed is left out.
zc::Rename rename_by(const Renaming& names) {
  return [&names](const std::string& name) { return names.contains(name) ? names.at(name) : ""; };
}

py::bytes as_bytes(const std::vector<std::byte>& data) {
  return {reinterpret_cast<const char*>(data.data()), data.size()};
}

/// What a state dict needs besides the tensors and the groups.
struct Progress {
  ck::PolicyValues policies;
  std::uint64_t seed;
  std::int64_t applied_steps;
  std::int64_t futile_skips;
};

Progress progress_of(const Optimizer& optimizer) {
  const zc::detail::Progress& own = core_of(optimizer).progress();
  for (const std::vector<zc::detail::LateRows>& rows : own.late) {
    if (!rows.empty()) throw zc::UsageError("a state dict cannot hold the step counts of added rows: use save()");
  }
  return {ck::values_of(core_of(optimizer).policies(), true), own.seed, own.applied_steps, own.futile_skips};
}

void restore_progress(Optimizer& optimizer, const Progress& saved, const std::map<std::string, std::int64_t>& steps) {
  zc::detail::Core& core = core_of(optimizer);
  core.collectively("load_state_dict()", zc::detail::Purpose::overwrite, [&] {
    zc::detail::Progress& own = core.progress();
    for (const auto& [name, count] : steps) {
      own.steps[find(optimizer, name).index()] = count;
      own.late[find(optimizer, name).index()].clear();
    }
    own.seed = saved.seed;
    own.applied_steps = saved.applied_steps;
    own.futile_skips = saved.futile_skips;
    for (const zc::detail::PolicyState& policy : core.policies().states()) {
      const auto values = saved.policies.find(std::string(policy.slot));
      if (values != saved.policies.end() && !ck::find_misfit(values->second, policy.fields))
        ck::restore(values->second, policy.fields);
    }
    core.restart_step();
  });
}

std::map<std::string, std::int64_t> memory_of(const Optimizer& optimizer) {
  using enum zc::MemoryKind;
  const zc::MemoryUsage usage = optimizer.memory();
  std::map<std::string, std::int64_t> bytes{{"weights", usage.bytes(weights)},
                                            {"gradients", usage.bytes(gradients)},
                                            {"masters", usage.bytes(masters)},
                                            {"moments", usage.bytes(moments)},
                                            {"buffers", usage.bytes(buffers)}};
  for (const zc::Memory memory : {zc::Memory::host, zc::Memory::device, zc::Memory::disk})
    bytes[to_string(memory)] = usage.bytes(memory);
  return bytes;
}

void bind_results(py::module_& module) {
  py::class_<Progress>(module, "Progress")
      .def(py::init<ck::PolicyValues, std::uint64_t, std::int64_t, std::int64_t>(), py::arg("policies"),
           py::arg("seed"), py::arg("applied_steps"), py::arg("futile_skips"))
      .def_readonly("policies", &Progress::policies)
      .def_readonly("seed", &Progress::seed)
      .def_readonly("applied_steps", &Progress::applied_steps)
      .def_readonly("futile_skips", &Progress::futile_skips);
  py::class_<zc::LoadOptions>(module, "LoadOptions")
      .def(py::init())
      .def_readwrite("allow_missing", &zc::LoadOptions::allow_missing)
      .def_readwrite("allow_extra", &zc::LoadOptions::allow_extra)
      .def_readwrite("keep_group_settings", &zc::LoadOptions::keep_group_settings)
      .def_readwrite("allow_grown", &zc::LoadOptions::allow_grown)
      .def_readwrite("allow_other_rule", &zc::LoadOptions::allow_other_rule)
      .def_readwrite("allow_lost_average", &zc::LoadOptions::allow_lost_average)
      .def_readwrite("buffers", &zc::LoadOptions::buffers);
  py::class_<zc::LoadResult>(module, "LoadResult")
      .def_property_readonly("missing", [](const zc::LoadResult& result) { return result.missing(); })
      .def_property_readonly("extra", [](const zc::LoadResult& result) { return result.extra(); })
      .def_property_readonly("grown", [](const zc::LoadResult& result) { return result.grown(); })
      .def_property_readonly("unrestored_policies",
                             [](const zc::LoadResult& result) { return result.unrestored_policies(); })
      .def_property_readonly("saved_ranks", &zc::LoadResult::saved_ranks)
      .def_property_readonly("user_data", [](const zc::LoadResult& result) { return as_bytes(result.user_data()); });
  py::class_<zc::BackgroundSave>(module, "BackgroundSave", "A save that goes on while training does.")
      .def("wait", &zc::BackgroundSave::wait, Waits(), "Collective. Returns once the checkpoint is durable.");
  module.def("read_user_data", [](const Path& folder, int rank) { return as_bytes(zc::read_user_data(folder, rank)); });
  module.def("list_weights", [](const Path& path) {
    std::map<std::string, std::vector<std::int64_t>> shapes;
    for (zc::ParamSpec& tensor : zc::list_weights(path)) shapes[tensor.name] = std::move(tensor.shape);
    return shapes;
  });
}

void bind_checkpoints(py::class_<Optimizer>& bound) {
  bound.def(
      "save",
      [](Optimizer& self, const Path& folder, const std::string& user_data, bool allow_non_finite, int base_weights,
         bool in_background) {
        const zc::SaveOptions options{std::as_bytes(std::span(user_data)), allow_non_finite,
                                      zc::BaseWeights{base_weights}};
        if (in_background) return zc::save_in_background(self, folder, options);
        zc::save(self, folder, options);
        return zc::BackgroundSave();
      },
      Waits());
  bound.def(
      "load",
      [](Optimizer& self, const Path& folder, const zc::LoadOptions& options) {
        return zc::load(self, folder, options);
      },
      Waits());
  bound.def(
      "load_newest",
      [](Optimizer& self, const Path& root, const zc::LoadOptions& options) {
        std::optional<std::tuple<Path, zc::LoadResult, std::map<Path, std::string>>> found;
        if (const auto newest = zc::load_newest(self, root, options)) {
          found.emplace(newest->folder, newest->result, std::map<Path, std::string>());
          for (const zc::CheckpointInfo& skipped : newest->skipped)
            std::get<2>(*found)[skipped.folder] = skipped.problem;
        }
        return found;
      },
      Waits());
  bound.def(
      "keep_last_checkpoints",
      [](Optimizer& self, const Path& root, std::int64_t count) { zc::keep_last_checkpoints(self, root, count); },
      Waits());
  bound.def(
      "export_weights",
      [](Optimizer& self, const Path& path, int type, std::optional<std::int64_t> max_file_bytes,
         const Renaming& names) {
        zc::export_weights(self, path, {zc::ExportType{type}, max_file_bytes, rename_by(names)});
      },
      Waits());
  bound.def(
      "import_weights",
      [](Optimizer& self, const Path& path, const Renaming& names) {
        zc::import_weights(self, path, {.allow_extra = true, .rename = rename_by(names)});
      },
      Waits());
  bound.def("progress", &progress_of).def("restore_progress", &restore_progress, Waits());
}

}  // namespace

void bind_optimizer(py::module_& module) {
  bind_results(module);
  py::class_<Optimizer> bound(module, "AnyOptimizer");
  bind_checkpoints(bound);
  bound.def_property_readonly("rank", &Optimizer::rank)
      .def_property_readonly("ranks", &Optimizer::ranks)
      .def_property_readonly("loss_scale", &Optimizer::loss_scale)
      .def_property_readonly("applied_steps", &Optimizer::applied_steps)
      .def_property_readonly("group_count", &Optimizer::group_count)
      .def("memory", &memory_of)
      .def("set_setting", &Optimizer::set_setting)
      .def("follow_schedule", &Optimizer::set_learning_rates)
      .def("use_average", &Optimizer::use_average, Waits())
      .def("wake", &Optimizer::wake, Waits());
  bound.def(
      "sleep", [](Optimizer& self, bool keep_weights) { self.sleep({keep_weights}); }, Waits());
  bound.def(
      "barrier",
      [](Optimizer& self, std::optional<double> seconds) {
        self.barrier(seconds ? std::optional(zc::Seconds(*seconds)) : std::nullopt);
      },
      Waits());
  bound.def("settings", [](const Optimizer& self, std::size_t group) {
    return ck::values_of(core_of(self).policies().update->group_fields(group));
  });
  bound.def("rule",
            [](const Optimizer& self, std::size_t group) { return ck::rule_name(core_of(self).policies(), group); });
  bound.def("group_of", [](const Optimizer& self, const std::string& name) {
    return self.manifest().spec(find(self, name)).group;
  });
  bound.def("step_count",
            [](const Optimizer& self, const std::string& name) { return self.step_count(find(self, name)); });
  bound.def("set_frozen", [](Optimizer& self, const std::string& name, bool frozen) {
    frozen ? self.freeze(find(self, name)) : self.unfreeze(find(self, name));
  });
  bound.def("moments", [](const Optimizer& self, const std::string& name) {
    return ck::names_of(core_of(self).moments(core_of(self).layout().chunk_of(find(self, name))));
  });
  bound.def_property_readonly("has_average", [](const Optimizer& self) { return core_of(self).formats().averages; });
  bound.def_property_readonly("weight_bits",
                              [](const Optimizer& self) { return core_of(self).settings().weight_bits; });
  bound.def(
      "first_text",
      [](Optimizer& self, const std::string& call, const std::string& own) {
        std::string first;
        core_of(self).collectively(call, zc::detail::Purpose::other,
                                   [&] { first = core_of(self).peers().first_text(own, {call}); });
        return first;
      },
      Waits());
  bound.def(
      "serve_during",
      [](Optimizer& self, const std::string& call) {
        const bool served = core_of(self).serve_during(call);
        check_signals();  // Listening throws nothing.
        return served;
      },
      Waits());
  bound.def(
      "enter_outside_collective",
      [](Optimizer& self, const std::string& call) { core_of(self).enter_outside_collective(call); }, Waits());
  bound.def("leave_outside_collective", [](Optimizer& self) { core_of(self).leave_outside_collective(); });
}

}  // namespace binding
