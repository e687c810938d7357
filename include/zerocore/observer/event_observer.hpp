#pragma once

#include <cstdint>
#include <string_view>

namespace zerocore {

/// What the optimizer is doing. More may be added.
enum class Activity {
  gather,     ///< A chunk's weights go to the ranks that need them.
  reduce,     ///< A chunk's gradients are summed over the ranks.
  move,       ///< A chunk, or a part of one, is copied between the host's memory and the device's.
  update,     ///< A chunk is updated.
  step,       ///< From a rank's arrival at the step until its end.
  exchange,   ///< Matrices go to the ranks that transform them, or back.
  transform,  ///< A batch of matrices is transformed, as Muon orthogonalises them.
  add,        ///< The host adds a gradient to a sum that is offloaded, or measures that sum.
};

constexpr const char* to_string(Activity activity) {
  constexpr const char* names[] = {"gather", "reduce", "move", "update", "step", "exchange", "transform", "add"};
  return names[static_cast<int>(activity)];
}

/// One stretch of activity on one rank, as the host sees it.
struct Event {
  Activity activity = Activity::step;
  std::uint64_t id = 0;  ///< Pairs an end with its beginning, since transfers overlap.
  int rank = 0;
  std::string_view unit{};      ///< The unit's name, valid during the call. Empty for a step; of several, the first.
  std::int64_t bytes = 0;       ///< Sent to other ranks, or moved between memories.
  std::int64_t host_bytes = 0;  ///< Read and written by the host's cores, in an update or an add.
};

/// Hears of each activity as it begins and ends. It must not throw, nor call the optimizer.
template <class O>
concept EventObserver = requires(O& observer, const Event& event) {
  observer.begin(event);
  observer.end(event);
};

/// The default. With it, no event is even made.
struct NoObserver {
  static void begin(const Event&) {}
  static void end(const Event&) {}
};

static_assert(EventObserver<NoObserver>);

}  // namespace zerocore
