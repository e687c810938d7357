#pragma once

#include <cmath>
#include <concepts>
#include <cstdint>
#include <limits>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include <zerocore/errors.hpp>
#include <zerocore/numeric/scalars.hpp>

namespace zerocore {

/// The values that a field may take: finite, at least `min`, and less than `below`.
struct Limits {
  double min = std::numeric_limits<double>::lowest();
  double below = std::numeric_limits<double>::max();
};

class Fields;

namespace detail {

struct Field {
  std::string_view name;
  std::variant<double*, float*, std::int64_t*, int*, bool*> target;
  Limits limits;

  [[nodiscard]] double value() const {
    return std::visit([](const auto* pointer) { return static_cast<double>(*pointer); }, target);
  }

  /// A field that is no real number takes only a value that it can hold exactly.
  void assign(double value) const {
    const auto set = [&]<class T>(T* pointer) {
      if constexpr (std::integral<T>) {
        using Range = std::numeric_limits<T>;
        if (!(value >= double{Range::min()} && value < static_cast<double>(Range::max()) + 1) ||
            std::trunc(value) != value) {
          throw UsageError(
              text(name, " cannot be ", value, ": it is a whole number from ", Range::min(), " to ", Range::max()));
        }
      }
      *pointer = static_cast<T>(value);
    };
    std::visit(set, target);
  }
};

ZEROCORE_DETAIL_RARE inline Field find_field(const std::vector<Field>& fields, std::string_view name) {
  std::string names;
  for (const Field& field : fields) {
    if (field.name == name) return field;
    names += (names.empty() ? "" : ", ") + in_quotes(field.name);
  }
  throw UsageError("the update rule has no setting " + in_quotes(name) + ": it has " +
                   (names.empty() ? "none" : names));
}

template <class T>
std::vector<Field> fields_of(T& owner);

}  // namespace detail

/// Collects the named numbers of a Hyper or of a policy's state, from its member `void fields(Fields&)`. That one hook
/// lets the library check them, compare them between ranks, save them and load them.
class Fields {
 public:
  /// `value` is a double, float, std::int64_t, int or bool. `name` must outlive its owner, as a literal does.
  template <class T>
  void add(std::string_view name, T& value, Limits limits = {}) {
    list_.push_back({name, &value, limits});
  }

 private:
  template <class T>
  friend std::vector<detail::Field> detail::fields_of(T& owner);

  std::vector<detail::Field> list_;
};

namespace detail {

template <class T>
concept HasFields = requires(T& owner, Fields& fields) {
  owner.fields(fields);
};

/// Empty for a type without the hook.
template <class T>
std::vector<Field> fields_of([[maybe_unused]] T& owner) {
  Fields fields;
  if constexpr (HasFields<T>) owner.fields(fields);
  return std::move(fields.list_);
}

/// The same, for a policy's optional hook `void settings(Fields&)`.
template <class T>
std::vector<Field> settings_of(T& policy) {
  struct Settings {
    T& owner;
    void fields([[maybe_unused]] Fields& list) {
      if constexpr (requires { owner.settings(list); }) owner.settings(list);
    }
  } settings{policy};
  return fields_of(settings);
}

/// Throws unless the field is within its limits. The rest of the arguments say whose it is.
template <class... Owner>
void require_within_limits(const Field& field, const Owner&... owner) {
  const double value = field.value();
  if (is_finite(value) && value >= field.limits.min && value < field.limits.below) return;
  throw UsageError(text(field.name, " of ", owner..., " is ", value, ", but must be finite",
                        field.limits.min > Limits{}.min ? text(", at least ", field.limits.min) : "",
                        field.limits.below < Limits{}.below ? text(", and below ", field.limits.below) : ""));
}

/// Returns `value`, which must be positive and finite.
template <class T>
T positive(std::string_view name, T value) {
  if (!is_finite(static_cast<double>(value)) || value <= 0) {
    throw UsageError(text(name, " is ", value, ", but must be positive and finite"));
  }
  return value;
}

}  // namespace detail
}  // namespace zerocore
