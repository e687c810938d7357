#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <span>
#include <string>

namespace zerocore::detail {

/// From a name, or the bytes of some integers, to a number. One type serves all, since each std::map is slow to
/// compile.
using Numbering = std::map<std::string, std::size_t, std::less<>>;

/// Numbers lists of integers from 0, in the order in which they are first seen.
template <class Integer>
std::size_t number_of(Numbering& seen, std::span<const Integer> key) {
  return seen.try_emplace({reinterpret_cast<const char*>(key.data()), key.size_bytes()}, seen.size()).first->second;
}

template <class... Integers>
std::size_t number_of(Numbering& seen, Integers... key) {
  const std::size_t list[] = {static_cast<std::size_t>(key)...};
  return number_of(seen, std::span<const std::size_t>(list));
}

}  // namespace zerocore::detail
