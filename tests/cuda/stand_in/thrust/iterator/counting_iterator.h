#pragma once

namespace thrust {

template <class T>
struct counting_iterator {  // NOLINT(readability-identifier-naming)
  explicit counting_iterator(T start) : first(start) {}

  T operator[](T index) const { return first + index; }
  counting_iterator operator+(T count) const { return counting_iterator(first + count); }
  T operator-(counting_iterator other) const { return first - other.first; }

  T first;
};

}  // namespace thrust
