#pragma once

#include <cmath>
#include <concepts>

namespace zerocore {

ZEROCORE_DETAIL_CORE void Fields::append(const detail::Field& field) { list_.push_back(field); }

namespace detail {

ZEROCORE_DETAIL_CORE double Field::value() const {
  return std::visit([](const auto* pointer) { return static_cast<double>(*pointer); }, target);
}

ZEROCORE_DETAIL_RARE_CORE void Field::assign(double value) const {
  const auto set = [&]<class T>(T* pointer) {
    if constexpr (std::integral<T>) {
      using Range = std::numeric_limits<T>;
      if (!(value >= double{Range::min()} && value < static_cast<double>(Range::max()) + 1) ||
          std::trunc(value) != value)
        fail<UsageError>(name, " cannot be ", value, ": it is a whole number from ", Range::min(), " to ",
                         Range::max());
    }
    *pointer = static_cast<T>(value);
  };
  std::visit(set, target);
}

ZEROCORE_DETAIL_RARE_CORE Field find_field(const std::vector<Field>& fields, std::string_view name) {
  std::string names;
  for (const Field& field : fields) {
    if (field.name == name) return field;
    names += (names.empty() ? "" : ", ") + in_quotes(field.name);
  }
  fail<UsageError>("the update rule has no setting ", Quoted{name}, ": it has ", names.empty() ? "none" : names);
}

ZEROCORE_DETAIL_CORE void require_within_limits(const Field& field, std::string_view owner) {
  const double value = field.value();
  if (is_finite(value) && value >= field.limits.min && value < field.limits.below) return;
  fail<UsageError>(field.name, " of ", owner, " is ", value, ", but must be finite",
                   field.limits.min > Limits{}.min ? text(", at least ", field.limits.min) : "",
                   field.limits.below < Limits{}.below ? text(", and below ", field.limits.below) : "");
}

}  // namespace detail
}  // namespace zerocore
