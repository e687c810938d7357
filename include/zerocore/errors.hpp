#pragma once

#include <cstdint>
#include <iomanip>
#include <locale>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>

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

namespace detail {

/// Streams its arguments into a string.
template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  (out << ... << parts);
  return out.str();
}

/// A user's name as it stands in a message.
inline std::string in_quotes(std::string_view name) { return text(std::quoted(name, '\'')); }

/// Marks a number of bytes, so that it prints in a unit that suits it.
struct ByteCount {
  std::int64_t bytes;

  friend std::ostream& operator<<(std::ostream& out, ByteCount count) {
    constexpr double mebibyte = 1 << 20;
    out << count.bytes << " bytes";
    if (const auto size = static_cast<double>(count.bytes); size >= mebibyte) {
      out << text(" (", std::fixed, std::setprecision(1), size / mebibyte, " MiB)");
    }
    return out;
  }
};

}  // namespace detail
}  // namespace zerocore
