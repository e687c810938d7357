#include <map>
#include <sstream>
#include <string>

#include "../../plan/planner.hpp"
#include "binding.hpp"

PYBIND11_MODULE(_core, module) {
  binding::bind_errors();
  binding::bind_config(module);
  binding::bind_optimizer(module);
  binding::bind_training(module);
  module.attr("plan_flags") = planner::defaults();
  module.def("plan", [](const planner::Flags& flags) {
    std::ostringstream out;
    planner::answer(flags, out);
    return out.str();
  });
}
