#pragma once

namespace thrust {

template <class T>
struct counting_iterator {  // NOLINT(readability-identifier-naming)
  explicit counting_iterator(T start) : first(start) {}

  T first;
};

}  // namespace thrust
