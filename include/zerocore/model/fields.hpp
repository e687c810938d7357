#pragma once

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

  [[nodiscard]] double value() const;
  /// A field that is no real number takes only a value that it can hold exactly.
  void assign(double value) const;
};

ZEROCORE_DETAIL_CORE Field find_field(const std::vector<Field>& fields, std::string_view name);

/// Throws unless the field is within its limits. `owner` says whose it is.
ZEROCORE_DETAIL_CORE void require_within_limits(const Field& field, std::string_view owner);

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
    append({name, &value, limits});
  }

 private:
  template <class T>
  friend std::vector<detail::Field> detail::fields_of(T& owner);

  void append(const detail::Field& field);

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

/// Returns `value`, which must be positive and finite.
template <class T>
T positive(std::string_view name, T value) {
  if (!is_finite(static_cast<double>(value)) || value <= 0)
    fail<UsageError>(name, " is ", value, ", but must be positive and finite");
  return value;
}

}  // namespace detail
}  // namespace zerocore

#if defined(ZEROCORE_DETAIL_DEFINES_CORE)
#include <zerocore/model/fields.ipp>
#endif
