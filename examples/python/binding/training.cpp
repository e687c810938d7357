// An optimizer together with its module: the calls that take or give tensors.

#include <array>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>
#include <zerocore/engine/state/progress.hpp>
#include <zerocore/kernels/state_kernels.hpp>
#include <zerocore/layout/bundle.hpp>
#include <zerocore/testing/check_communicator.hpp>

#include "pending_step.hpp"
#include "python_module.hpp"

namespace binding {
namespace {

using Group = c10::intrusive_ptr<c10d::ProcessGroup>;
using zc::detail::core_of;

/// Answers from one attribute of the parameters' descriptions, as `convert` turns it into a `T`.
template <class T, class Given = T, class Convert = std::identity>
auto answers(const py::list& parameters, const char* attribute, const Convert& convert = {}) {
  std::map<std::string, T> all;
  for (const py::handle given : parameters)
    all[given.attr("name").cast<std::string>()] = convert(given.attr(attribute).cast<Given>());
  return [all](const std::string& name, const at::Tensor&) { return all.at(name); };
}

zc::TorchOptions options_for(const py::list& parameters, const py::object& declared, bool start_from_rank_0) {
  using Triples = std::vector<std::array<std::int64_t, 3>>;
  const auto as_shapes = [](const Triples& given) {
    std::vector<zc::MatrixShape> shapes;
    for (const auto& [rows, columns, count] : given) shapes.push_back({rows, columns, count});
    return shapes;
  };
  zc::TorchOptions options{
      .group = answers<int>(parameters, "group"),
      .matrices = answers<std::vector<zc::MatrixShape>, Triples>(parameters, "matrices", as_shapes),
      .start_from_rank_0 = start_from_rank_0,
      .along_columns = answers<bool>(parameters, "along_columns"),
      .sum_over_parts = answers<bool>(parameters, "sum_over_parts"),
      .pipeline_stages = declared.attr("pipeline_stages").cast<std::optional<int>>()};
  using Owners = std::map<std::string, std::vector<int>>;
  if (const auto all = declared.attr("owners").cast<Owners>(); !all.empty()) {
    options.owners = [all](std::string name, const at::Tensor&) {
      while (!name.empty() && !all.contains(name))
        name.resize(name.find('.') == std::string::npos ? 0 : name.rfind('.'));
      return name.empty() ? std::vector<int>() : all.at(name);
    };
  }
  if (py::len(declared.attr("parts")) == 0) return options;
  options.part = answers<zc::TensorPart, std::array<int, 5>>(parameters, "part", [](const std::array<int, 5>& given) {
    return zc::TensorPart{given[0], given[1], given[2], given[3], given[4]};
  });
  return options;
}

/// A base class, since it must outlive the optimizer.
struct Model {
  std::unique_ptr<PythonModule> module;
  zc::TorchModel model;

  Model(std::unique_ptr<PythonModule> given, zc::TorchOptions options)
      : module(std::move(given)), model(*module, std::move(options)) {}

  zc::AnyOptimizer construct(zc::Config config, const std::optional<Group>& ranks) {
    const WithoutGil released;
    config.stream = model.stream();
    return ranks ? zc::AnyOptimizer(model, config, zc::TorchComm(*ranks, {check_signals}))
                 : zc::AnyOptimizer(model, config);
  }
};

struct Training : Model, zc::AnyOptimizer {
  PendingStep pending{*this};

  Training(const py::list& parameters, const py::object& declared, py::function buffers, py::function show_gradient,
           const zc::Config& config, const std::optional<Group>& ranks, bool start_from_rank_0)
      : Model(std::make_unique<PythonModule>(parameters, std::move(buffers), std::move(show_gradient)),
              options_for(parameters, declared, start_from_rank_0)),
        AnyOptimizer(construct(config, ranks)) {
    module->has_gradient = [this](zc::ParamId param) { return pending.has_gradient(param); };
  }
  Training(const Training&) = delete;
  Training& operator=(const Training&) = delete;
  ~Training() override { module->has_gradient = nullptr; }

  static at::Tensor shaped(const std::vector<std::int64_t>& shape, std::vector<float> values) {
    const libtorch::OrdinaryMode ordinary;
    const auto owner = std::make_shared<std::vector<float>>(std::move(values));
    return at::from_blob(
        owner->data(), shape, [owner](void*) {}, at::kFloat);
  }
};

/// Reading it may wait for the GPU, so that is left until Python's StepResult is read.
struct StepReport {
  zc::StepResult result;
  double norm_factor = 1;

  [[nodiscard]] auto read() const {
    const auto names = [&](const std::vector<zc::ParamId>& params) {
      std::vector<std::string> all;
      all.reserve(params.size());
      for (const zc::ParamId param : params) all.push_back(report_of(result)->record.manifest->name(param));
      return all;
    };
    return std::tuple(std::string(to_string(result.outcome())), result.grad_norm() * norm_factor, result.loss_scale(),
                      names(result.non_finite()), names(result.without_gradient()));
  }
};

}  // namespace

void bind_training(py::module_& module) {
  py::class_<Layer, std::shared_ptr<Layer>>(module, "Layer")
      .def(py::init())
      .def_property_readonly("comes_and_goes", [](const Layer& layer) { return gathers_at_each_call(layer); })
      .def("enter", &Layer::enter, Waits())
      .def("leave", &Layer::leave);

  py::class_<StepReport>(module, "StepReport").def("read", &StepReport::read, Waits());

  py::class_<Training, zc::AnyOptimizer> bound(module, "Training", py::multiple_inheritance());
  bound.def(py::init<py::list, py::object, py::function, py::function, zc::Config, std::optional<Group>, bool>());
  bound.def("scale", [](Training& self, const at::Tensor& loss) { return self.model.scale(loss); });
  bound.def(
      "restore_module", [](Training& self) { self.model.restore_module(); }, Waits());
  bound.def(
      "step",
      [](Training& self, double gradient_factor) {
        const auto [result, norm_factor] = self.pending.apply(gradient_factor);
        return StepReport{result, norm_factor};
      },
      Waits());
  bound.def(
      "discard_gradients", [](Training& self) { return StepReport{self.pending.discard()}; }, Waits());
  bound.def(
      "zero_grad", [](Training& self) { self.pending.zero_grad(); }, Waits());
  bound.def(
      "gradient_norm", [](Training& self, const std::string& name) { return self.pending.norm(find(self, name)); },
      Waits());
  bound.def(
      "multiply_gradient",
      [](Training& self, const std::string& name, double factor) { self.pending.multiply(find(self, name), factor); },
      Waits());
  bound.def(
      "read_gradient",
      [](Training& self, const std::string& name) {
        const zc::ParamId param = find(self, name);
        const zc::ParamSpec& spec = self.manifest().spec(param);
        std::vector<std::int64_t> shape = spec.shape;
        if (spec.part.parts > 1) shape[zc::detail::to_size(spec.part.axis)] /= spec.part.parts;
        return Training::shaped(shape, libtorch::own_part(self.manifest(), param, self.pending.read(param)));
      },
      Waits());
  bound.def(
      "read",
      [](Training& self, const std::string& name, int field) {
        return Training::shaped(self.manifest().spec(find(self, name)).shape,
                                core_of(self).read_field(find(self, name), {field}));
      },
      Waits());
  bound.def(
      "write",
      [](Training& self, const std::string& name, int field, const at::Tensor& values, bool imported) {
        const at::Tensor dense = values.detach().to(at::kCPU, at::kFloat).contiguous();
        const zc::ParamId param = find(self, name);
        core_of(self).write_field(param, {field}, {dense.const_data_ptr<float>(), zc::detail::to_size(dense.numel())});
        if (imported) core_of(self).progress().own_weights.erase(param.index());
      },
      Waits());
  bound.def("row_moment", [](const Training& self, const std::string& name) {
    const zc::ParamId param = find(self, name);
    const std::string moment(core_of(self).row_moment(param));
    return moment.empty()
               ? std::nullopt
               : std::optional(std::pair(moment, zc::detail::count_matrix_rows(self.manifest().spec(param))));
  });
  bound.def(
      "read_row_moment",
      [](Training& self, const std::string& name) {
        const std::vector<float> rows = self.read_moment(find(self, name), core_of(self).row_moment(find(self, name)));
        return Training::shaped({std::ssize(rows)}, rows);
      },
      Waits());
  bound.def(
      "write_row_moment",
      [](Training& self, const std::string& name, const std::vector<float>& rows) {
        core_of(self).collectively("load_state_dict()", zc::detail::Purpose::overwrite,
                                   [&] { core_of(self).write_row_moment(find(self, name), rows); });
      },
      Waits());
  module.attr("MASTER") = zc::detail::StateField{}.moment;
  module.attr("AVERAGE") = zc::detail::StateField::average().moment;

  module.def(
      "check_communicator", [](const Group& ranks) { zc::testing::check_communicator(zc::TorchComm(ranks)); }, Waits());
}

}  // namespace binding
