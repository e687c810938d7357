#pragma once

#include <cstdint>
#include <exception>
#include <string>

#include <zerocore/observer/event_observer.hpp>
#include <zerocore/testing/non_conforming.hpp>

namespace zerocore::testing {

/// The observer must take, without throwing, events of every kind that overlap without nesting, under any name.
template <EventObserver O>
void check_observer(O&& observer) {
  const std::string names[] = {"", "h.0", "\"quoted\"\\\n", "слой", "not UTF-8: \xff"};
  const auto event = [&](std::uint64_t id) {
    return Event{static_cast<Activity>(id % 5), id, 0, names[id / 5 % 5], static_cast<std::int64_t>(id << 32)};
  };
  constexpr std::uint64_t count = 50;
  constexpr std::uint64_t overlap = 7;
  try {
    for (std::uint64_t id = 1; id <= count + overlap; ++id) {
      if (id <= count) observer.begin(event(id));
      if (id > overlap) observer.end(event(id - overlap));
    }
  } catch (const std::exception& error) {
    throw NonConforming(std::string("the observer threw: ") + error.what());
  }
}

}  // namespace zerocore::testing
