#pragma once

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include <zerocore/engine/ranks/peers.hpp>
#include <zerocore/testing/non_conforming.hpp>

namespace zerocore::testing {

/// All ranks call it together. Messages in host memory, from a byte to a megabyte, must arrive whole and in order, with
/// several for one peer in an exchange, and several exchanges in flight that are polled out of order.
template <Communicator C>
void check_communicator(C comm, Seconds timeout = std::chrono::seconds(30)) {
  detail::BoundTransport<C> transport(comm);
  detail::Peers peers(transport, timeout);
  const int rank = peers.rank();
  detail::promise(rank >= 0 && rank < peers.size(), "rank() is ", rank, ", but size() is ", peers.size());

  constexpr std::array<std::size_t, 6> sizes{1, 1, 4099, 1 << 20, 4099, 3};
  const auto content = [&](int from, int to, std::size_t message) {
    std::vector<std::byte> bytes(sizes[message]);
    const auto seed = detail::to_size(7 * from + 3 * to) + 31 * message;
    for (std::size_t i = 0; i < bytes.size(); ++i) bytes[i] = static_cast<std::byte>((seed + i) % 255 + 1);
    return bytes;
  };
  const auto index = [&](int peer, std::size_t message) {
    return 2 * (detail::to_size(peer) * sizes.size() + message);
  };
  const auto buffers = std::make_shared<std::vector<std::vector<std::byte>>>(index(peers.size(), 0));

  std::vector<std::unique_ptr<detail::Transfer>> transfers;
  for (std::size_t first = 0; first < sizes.size(); first += 2) {
    Exchange exchange;
    for (int peer = 0; peer < peers.size(); ++peer) {
      for (std::size_t message = first; message < first + 2 && peer != rank; ++message) {
        auto& out = (*buffers)[index(peer, message)] = content(rank, peer, message);
        auto& in = (*buffers)[index(peer, message) + 1] = std::vector<std::byte>(sizes[message]);
        exchange.sends.push_back({peer, out.data(), std::ssize(out)});
        exchange.receives.push_back({peer, in.data(), std::ssize(in)});
      }
    }
    transfers.push_back(peers.start(exchange, {buffers}));
  }
  for (; !transfers.empty(); transfers.pop_back()) peers.wait(transfers.back().get(), {"take part in the check"});

  for (int peer = 0; peer < peers.size(); ++peer) {
    for (std::size_t message = 0; message < sizes.size() && peer != rank; ++message) {
      detail::promise((*buffers)[index(peer, message) + 1] == content(peer, rank, message), "message ", message,
                      " from rank ", peer, " to rank ", rank, " is incomplete, or out of order");
    }
  }
}

}  // namespace zerocore::testing
