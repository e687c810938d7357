// zerocore's errors as Python's, and Python's signals as errors.

#include <atomic>
#include <chrono>
#include <optional>
#include <thread>

#include "binding.hpp"

namespace binding {
namespace {

py::handle errors;  // The module, which is never unloaded.
std::thread::id main_thread;
thread_local bool in_signal_handler = false;
std::atomic<py::error_already_set*> interruption = nullptr;

template <class Kind>
bool is(const zc::Error& error) {
  return dynamic_cast<const Kind*>(&error) != nullptr;
}

const char* name_of(const zc::Error& error) {
  return is<zc::UsageError>(error)        ? "UsageError"
         : is<zc::OutOfMemory>(error)     ? "OutOfMemory"
         : is<zc::CommError>(error)       ? "CommError"
         : is<zc::DiskError>(error)       ? "DiskError"
         : is<zc::TrainingStalled>(error) ? "TrainingStalled"
         : is<zc::CheckpointError>(error) ? "CheckpointError"
                                          : "Error";
}

}  // namespace

void set_python_error() {
  try {
    throw;
  } catch (const zc::Error& error) {
    if (const std::unique_ptr<py::error_already_set> raised{interruption.exchange(nullptr)}) return raised->restore();
    const py::object type = errors.attr(name_of(error));
    const py::object value = type(py::bytes(error.what()).attr("decode")("utf-8", "backslashreplace"));
    if (const auto* stall = dynamic_cast<const zc::TrainingStalled*>(&error)) {
      constexpr const char* causes[] = {"weight_out_of_range", "bad_pass", "scale_at_floor"};
      value.attr("cause") = causes[static_cast<int>(stall->cause())];
    }
    PyErr_SetObject(type.ptr(), value.ptr());
  }
}

void check_signals() {
  using Clock = std::chrono::steady_clock;
  if (std::this_thread::get_id() != main_thread) return;  // Python runs handlers on no other.
  static Clock::time_point next;
  if (interruption == nullptr && Clock::now() >= next) {
    next = Clock::now() + std::chrono::milliseconds(50);
    const py::gil_scoped_acquire gil;
    in_signal_handler = true;
    if (PyErr_CheckSignals() != 0) interruption = new py::error_already_set;
    in_signal_handler = false;
  }
  if (interruption != nullptr) throw zc::CommError("a signal interrupted this rank");
}

WithoutGil::WithoutGil() {
  if (!in_signal_handler) return;
  throw zc::UsageError(
      "a signal handler called the optimizer in the middle of another call: "
      "let the handler set a flag, and act on that between steps");
}

void bind_errors() {
  errors = py::module_::import("zerocore.errors").release();
  main_thread = std::this_thread::get_id();
  py::register_local_exception_translator(
      [](std::exception_ptr thrown) {  // NOLINT(performance-unnecessary-value-param)
        try {
          std::rethrow_exception(std::move(thrown));
        } catch (const zc::Error&) {
          set_python_error();
        }
      });
}

}  // namespace binding
