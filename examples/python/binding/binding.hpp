// What the files of the extension module zerocore._core share.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <string>
#include <zerocore/runtime.hpp>

namespace binding {

namespace py = pybind11;
namespace zc = zerocore;

void bind_errors();
void bind_config(py::module_& module);
void bind_optimizer(py::module_& module);
void bind_training(py::module_& module);

/// With the GIL. Makes the zerocore::Error that is being handled Python's error.
void set_python_error();

/// Without the GIL, in a wait. Runs Python's signal handlers. If one raises, as Ctrl-C's does, this throws a CommError,
/// for which `set_python_error` then gives the handler's exception.
void check_signals();

/// For a call that may wait: it lets other Python threads run.
class WithoutGil {
 public:
  WithoutGil();

 private:
  py::gil_scoped_release released_;
};

using Waits = py::call_guard<WithoutGil>;

inline zc::ParamId find(const zc::OptimizerBase& optimizer, const std::string& name) {
  if (const auto param = optimizer.manifest().find(name)) return *param;
  zc::detail::fail<zc::UsageError>("the model has no floating-point parameter ", zc::detail::in_quotes(name));
}

}  // namespace binding
