#pragma once

#include <optional>

#include <zerocore/comm/communicator.hpp>

namespace zerocore {

/// One rank, alone.
struct SingleRank {
  struct Transfer {
    [[nodiscard]] static std::optional<int> awaited() { return std::nullopt; }
    static bool cancel() { return true; }
  };

  [[nodiscard]] static int rank() { return 0; }
  [[nodiscard]] static int size() { return 1; }
  [[nodiscard]] static Transfer start(const Exchange&) { return {}; }
};

static_assert(Communicator<SingleRank>);

}  // namespace zerocore
