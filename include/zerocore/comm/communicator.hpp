#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include <zerocore/deadline.hpp>
#include <zerocore/layout/memory_usage.hpp>

namespace zerocore {

/// Bytes for another rank, or from one. It is never empty, and never for the rank itself.
struct Message {
  int peer = 0;
  std::byte* data = nullptr;
  std::int64_t bytes = 0;
};

/// An operation of a group of ranks on an array that is cut into equal shares, in the group's order.
struct Collective {
  enum class Kind {
    all_gather,      ///< It has the same effect as its exchange's messages, and may be used in their place.
    reduce_scatter,  ///< Of floats. It comes with no messages, and only to a communicator that `sums()`.
  };

  Kind kind = Kind::all_gather;
  std::byte* whole = nullptr;
  std::byte* share = nullptr;  ///< This rank's: in its place in `whole`, or outside it.
  std::int64_t share_bytes = 0;
  int group = 0;  ///< 0 for all ranks, and otherwise the group that the communicator's n-th `split` made, from 1.
  int ranks = 0;  ///< In that group.
};

/// One rank's side of a collective. Between two ranks, sends match receives in the order of their starting.
struct Exchange {
  Memory memory = Memory::host;
  std::vector<Message> sends{};
  std::vector<Message> receives{};
  std::optional<Collective> collective{};
  /// As in Collective: a group that has all the messages' peers, and that their side names too. It may be ignored.
  int group = 0;
};

/// What a communicator is told when an optimizer takes it over.
struct ConnectContext {
  Seconds timeout{};
  std::optional<DeviceQueue> network{};  ///< Where transfers in an accelerator's memory are to be queued.
};

/// Moves bytes between ranks. `start` returns a movable transfer, which has:
/// - `std::optional<int> awaited()`: without blocking, a rank that it still waits for, or nothing once it is complete.
///   It throws CommError when it cannot complete. It must complete when only this side polls.
/// - `bool cancel()`: gives up, locally, and says whether its buffers are safe to free.
///
/// Optional members: `void connect(const ConnectContext&)` is called first, on all ranks, on the optimizer's own copy.
/// It keeps that optimizer's messages apart from all others. `bool sums() const` asks for reduce-scatters.
/// `void split(std::span<const int> ranks)` is called on all ranks, each with its own group or an empty list. Without
/// it only all ranks together get collectives. `bool progresses_in_background() const` is false if a transfer stalls,
/// for both sides, while this one is not polling. Each transfer then ends within the call that starts it.
template <class C>
concept Communicator = requires(C& comm, const C& fixed, const Exchange& exchange) {
  { fixed.rank() } -> std::convertible_to<int>;
  { fixed.size() } -> std::convertible_to<int>;
  { comm.start(exchange).awaited() } -> std::same_as<std::optional<int>>;
  { comm.start(exchange).cancel() } -> std::same_as<bool>;
};

}  // namespace zerocore
