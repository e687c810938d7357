// A Config from keywords or from a DeepSpeed file.

#include <pybind11/stl/filesystem.h>

#include <optional>
#include <sstream>
#include <string>
#include <zerocore/runtime/any_update.hpp>

#include "binding.hpp"

namespace binding {
namespace {

using zc::Config;

/// Reads a dict into fields, and refuses what is left over.
class Keywords {
 public:
  Keywords(const py::handle& given, std::string owner) : owner_(std::move(owner)) {
    if (!py::isinstance<py::dict>(given)) zc::detail::fail<zc::UsageError>(owner_, " must be a dict");
    left_ = given.attr("copy")();
  }

  template <class T>
  Keywords& operator()(const char* name, T& field) {
    const py::object value = take(name);
    try {
      if (value) read(value, field);
    } catch (const py::cast_error&) {
      zc::detail::fail<zc::UsageError>(name, " in ", owner_, " cannot be ", std::string(py::repr(value)));
    }
    return *this;
  }

  /// Null if it is not there.
  py::object take(const char* name) {
    known_.append(name);
    return left_.contains(name) ? left_.attr("pop")(name) : py::object();
  }

  Keywords within(const char* name) {
    const py::object value = take(name);
    return {value ? value : py::dict(), name};
  }

  void finish() const {
    if (left_.empty()) return;
    const py::str name(left_.begin()->first);
    const py::list near = py::module_::import("difflib").attr("get_close_matches")(name, known_, 1);
    zc::detail::fail<zc::UsageError>(zc::detail::in_quotes(std::string(name)), " in ", owner_, " is not a setting",
                                     near.empty() ? "" : ": did you mean '" + near[0].cast<std::string>() + "'?");
  }

 private:
  template <class T>
  static void read(const py::object& value, std::optional<T>& field) {
    value.is_none() ? field.reset() : read(value, field.emplace());
  }

  static void read(const py::object& value, zc::Seconds& field) { field = zc::Seconds(value.cast<double>()); }

  template <class Enum>
  static Enum choose(const py::object& value, std::initializer_list<Enum> choices, const auto& name_of) {
    for (const Enum choice : choices) {
      if (value.cast<std::string>() == name_of(choice)) return choice;
    }
    throw py::cast_error();
  }

  static void read(const py::object& value, zc::MissingGradient& field) {
    using enum zc::MissingGradient;
    field = choose(value, {skip, error}, [](auto choice) { return choice == skip ? "skip" : "error"; });
  }

  static void read(const py::object& value, zc::InstructionSet& field) {
    using enum zc::InstructionSet;
    field = choose(value, {portable, neon, avx2, avx512}, [](auto choice) { return to_string(choice); });
  }

  template <class T>
  static void read(const py::object& value, T& field) {
    if constexpr (std::is_enum_v<T>) {
      field = Config::parse<T>(value.cast<std::string>());
    } else {
      field = value.cast<T>();
    }
  }

  std::string owner_;
  py::dict left_;
  py::list known_;
};

Config::Group read_group(const py::handle& given, std::size_t number) {
  Config::Group group;
  Keywords keywords(given, "group " + std::to_string(number));
  zc::detail::runtime::for_each_setting(group, group,
                                        [&](const char* name, auto& field, auto&) { keywords(name, field); });
  keywords("rule", group.rule).finish();
  return group;
}

void change(Config& c, const py::dict& given) {
  Keywords top(given, "the optimizer's keywords");
  top("precision", c.precision)("sums", c.sums)("master", c.master)("moments", c.moments)("rule", c.rule);
  top("stage", c.stage)("shards", c.shards)("scaler", c.scaler)("norm", c.norm)("device", c.device);
  top("placement", c.placement);

  auto& o = c.options;
  top("max_grad_norm", o.max_grad_norm)("chunk_bytes", o.chunk_bytes)("prefetch_depth", o.prefetch_depth);
  top("threads", o.threads)("timeout", o.timeout)("skip_limit", o.skip_limit)("missing_gradient", o.missing_gradient);
  top("overlap", o.overlap)("instruction_set", o.instruction_set)("seed", o.seed)("stochastic_sums", o.stochastic_sums);
  top("average_decay", o.average_decay)("fp32_matrices", o.fp32_matrices)("defer_update", o.defer_update);
  top("ranks_per_node", o.ranks_per_node)("gradient_bits", o.gradient_bits)("weight_bits", o.weight_bits);

  Keywords scale = top.within("scale");
  scale("initial", c.scale.initial)("growth", c.scale.growth)("backoff", c.scale.backoff)("interval", c.scale.interval);
  scale("hysteresis", c.scale.hysteresis)("min", c.scale.min)("max", c.scale.max).finish();
  top.within("cpu_placement")("gpu_share", c.cpu_placement.gpu_share).finish();
  auto& automatic = c.auto_placement;
  top.within("auto_placement")("budget", automatic.budget)("headroom", automatic.headroom)(
         "patience", automatic.patience)("model_bytes", automatic.model_bytes)
      .finish();
  auto& disk = c.disk_placement;
  top.within("disk_placement")("folder", disk.folder)("memory_bytes", disk.memory_bytes)(
         "resident_bytes", disk.resident_bytes)("gpu_share", disk.gpu_share)
      .finish();

  if (const py::object groups = top.take("groups")) {
    o.groups.clear();
    for (const py::handle group : groups) o.groups.push_back(read_group(group, o.groups.size()));
  }
  top.finish();
}

Config from_deepspeed(const std::string& text, const py::dict& given) {
  zc::DeepSpeedAuto a;
  Keywords autos(given, "the values for \"auto\"");
  autos("learning_rate", a.learning_rate)("adam_beta1", a.adam_beta1)("adam_beta2", a.adam_beta2);
  autos("adam_epsilon", a.adam_epsilon)("weight_decay", a.weight_decay)("max_grad_norm", a.max_grad_norm);
  autos("per_device_train_batch_size", a.per_device_train_batch_size);
  autos("gradient_accumulation_steps", a.gradient_accumulation_steps)("warmup_steps", a.warmup_steps);
  autos("max_steps", a.max_steps)("fp16", a.fp16)("bf16", a.bf16).finish();
  return Config::from_deepspeed(text, a);
}

std::vector<std::string> settings_of_rule(const std::string& rule) {
  zc::detail::runtime::UpdateOfAnyHyper update({.rule = Config::parse<Config::Rule>(rule)});
  std::vector<std::string> names;
  for (const zc::detail::Field& field : update.group_fields(0)) names.emplace_back(field.name);
  return names;
}

}  // namespace

void bind_config(py::module_& module) {
  using File = zc::DeepSpeedFile;
  py::class_<File::Batch>(module, "Batch", "A DeepSpeed file's batch sizes on some number of ranks.")
      .def_readonly("size", &File::Batch::size)
      .def_readonly("micro_size", &File::Batch::micro_size)
      .def_readonly("accumulation_steps", &File::Batch::accumulation_steps)
      .def_readonly("gradient_factor", &File::Batch::gradient_factor);
  py::class_<File>(module, "DeepSpeedFile", "What a DeepSpeed file leaves to the loop. It prints every key's fate.")
      .def("batch", &File::batch, py::arg("ranks"))
      .def_property_readonly("has_optimizer", &File::has_optimizer)
      .def_property_readonly("has_scheduler", &File::has_scheduler)
      .def(
          "value",
          [](const File& file, const std::string& path) {
            const File::Key* const key = file.find(path);
            return key == nullptr ? py::none() : py::module_::import("json").attr("loads")(key->value);
          },
          py::arg("path"), "The value of a key such as 'zero_optimization.stage', or None.")
      .def("__str__", [](const File& file) { return zc::detail::text(file); });

  py::class_<Config>(module, "Config")
      .def(py::init())
      .def_static("from_deepspeed", &from_deepspeed)
      .def("change", &change)
      .def_readonly("deepspeed", &Config::deepspeed)
      .def_readonly("stage", &Config::stage)
      .def_property_readonly("max_grad_norm", [](const Config& config) { return config.options.max_grad_norm; })
      .def_property_readonly("timeout", [](const Config& config) { return config.options.timeout.count(); })
      .def_property_readonly("precision", [](const Config& config) { return to_string(config.precision); })
      .def_property_readonly("rule", [](const Config& config) { return to_string(config.rule); });
  module.def("settings_of_rule", &settings_of_rule);
}

}  // namespace binding
