#pragma once

#include <cstdio>
#include <stdexcept>
#include <string>

#include <zerocore/text.hpp>

namespace zerocore {

/// The base of everything that the library throws.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A bad argument, a call at the wrong time, or ranks that disagree. The optimizer stays usable.
class UsageError : public Error {
 public:
  using Error::Error;
};

/// An allocation failed. The call had no effect, and may be tried again.
class OutOfMemory : public Error {
 public:
  using Error::Error;
};

/// Another rank failed, left or did not arrive in time. The optimizer can only be destroyed.
class CommError : public Error {
 public:
  using Error::Error;
};

/// The file of a DiskPlacement could not be made, read or written, on this rank or another. The optimizer can only be
/// destroyed.
class DiskError : public Error {
 public:
  using Error::Error;
};

/// The likeliest reason why every step overflows.
enum class StallCause {
  weight_out_of_range,  ///< A weight is not finite in the model's precision.
  bad_pass,             ///< The forward or backward pass yields NaN, or infinity with no scale to blame.
  scale_at_floor,       ///< Gradients overflow, and the scaler will go no lower.
};

/// Training cannot go on as it is, but the optimizer stays usable. Either too many steps in a row were skipped, which
/// changed no weight, or a step was applied and made masters infinite or NaN.
class TrainingStalled : public Error {
 public:
  TrainingStalled(const std::string& message, StallCause cause) : Error(message), cause_(cause) {}

  [[nodiscard]] StallCause cause() const { return cause_; }

 private:
  StallCause cause_;
};

/// A checkpoint could not be written or read, or does not fit the model.
class CheckpointError : public Error {
 public:
  using Error::Error;
};

namespace detail {

template <class Kind>
[[noreturn]] ZEROCORE_DETAIL_RARE void throw_error(std::initializer_list<Printable> message) {
  throw Kind(join_text(message));
}

/// Throws an error of that kind, with its arguments streamed into the message.
template <class Kind, class... Items>
[[noreturn]] void fail(const Items&... message) {
  throw_error<Kind>({message...});
}

/// The message of the exception that is being handled.
ZEROCORE_DETAIL_RARE inline std::string current_error() {
  try {
    throw;
  } catch (const std::exception& error) {
    return *error.what() != 0 ? error.what() : "an exception";
  } catch (...) {
    return "an exception";
  }
}

/// For what the user must hear of, where there is no call to throw from or the call has done what it was asked.
ZEROCORE_DETAIL_RARE inline void warn(const std::string& message) {
  std::fputs(("zerocore: " + message + "\n").c_str(), stderr);
}

}  // namespace detail
}  // namespace zerocore
