#pragma once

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

/// The likeliest reason why every step overflows.
enum class StallCause {
  weight_out_of_range,  ///< A weight is not finite in the model's precision.
  bad_pass,             ///< The forward or backward pass yields NaN, or infinity with no scale to blame.
  scale_at_floor,       ///< Gradients overflow, and the scaler will go no lower.
};

/// Too many steps in a row were skipped. Weights and optimizer state are intact, and can be read and saved.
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

}  // namespace zerocore
