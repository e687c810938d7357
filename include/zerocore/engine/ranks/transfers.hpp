#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <string_view>
#include <utility>

#include <zerocore/engine/memory/streams.hpp>
#include <zerocore/engine/ranks/peers.hpp>
#include <zerocore/engine/reporter.hpp>

namespace zerocore::detail {

/// The weights and gradients in flight between ranks. Transfers end in the order of their starting, and only when
/// something needs them to, so neither results nor memory depend on timing.
///
/// Waiting here needs no serving: every transfer has been agreed, and all ranks start them in the same order.
class Transfers {
 public:
  using Ticket = std::uint64_t;

  struct Job {
    Activity activity;
    std::string_view unit;
    Exchange exchange;
    Buffer source;
    Buffer target;
    std::function<void()> then{};  ///< Runs once it can submit work that sees what has arrived.
  };

  Transfers(Peers& peers, Streams& streams, Reporter& reporter, bool overlap)
      : peers_(peers), streams_(streams), reporter_(reporter), overlap_(overlap) {}

  Ticket start(Job job) {
    job.exchange.memory = streams_.device_memory();
    std::int64_t sent = 0;
    for (const Message& message : job.exchange.sends) sent += message.bytes;
    if (job.exchange.collective) sent = job.exchange.collective->share_bytes * (job.exchange.collective->ranks - 1);
    Flight flight{std::move(job), nullptr, {}};
    Job& started = flight.job;
    flight.scope = reporter_.begin(started.activity, started.unit, sent);
    streams_.submit(StreamRole::network, {started.source.get(), started.target.get()}, [&](Launch launch) {
      flight.transfer = peers_.start(started.exchange, {started.source, started.target});
      // On an accelerator, a complete transfer is one that is in the stream.
      if (launch.stream != StreamRole::host) peers_.wait(flight.transfer.get(), awaiting(started));
    });
    if (streams_.accelerated() && started.then) std::exchange(started.then, nullptr)();

    const Ticket ticket = finished_ + flights_.size() + 1;
    for (const Buffer& buffer : {started.source, started.target}) {
      if (!buffer) continue;
      buffer->last_transfer = ticket;
      if (!overlap_) streams_.order(StreamRole::compute, *buffer);
    }
    flights_.push_back(std::move(flight));
    finish(overlap_ ? ticket - std::min(ticket, most_in_flight) : ticket);
    return ticket;
  }

  /// Ends this transfer and all before it.
  void finish(Ticket ticket) {
    while (finished_ < ticket && !flights_.empty()) {
      const Flight flight = std::move(flights_.front());
      flights_.pop_front();
      ++finished_;
      peers_.wait(flight.transfer.get(), awaiting(flight.job));
      if (flight.job.then) flight.job.then();
    }
  }

  void finish(const Allocation& allocation) { finish(allocation.last_transfer); }
  void finish_all() { finish(finished_ + flights_.size()); }

  /// Says whether there was one.
  bool finish_oldest() {
    if (flights_.empty()) return false;
    finish(finished_ + 1);
    return true;
  }

  /// Gives up whatever is in flight.
  void abandon() { flights_.clear(); }

 private:
  /// Only a rank that does nothing but serve comes near this.
  static constexpr Ticket most_in_flight = 256;

  struct Flight {
    Job job;
    std::unique_ptr<Transfer> transfer;
    Reporter::Scope scope;
  };

  static Awaiting awaiting(const Job& job) {
    if (job.activity == Activity::exchange) return {"exchange the update rule's matrices"};
    return {job.activity == Activity::gather ? "exchange the weights of unit" : "exchange the gradients of unit",
            job.unit};
  }

  Peers& peers_;
  Streams& streams_;
  Reporter& reporter_;
  bool overlap_;
  std::list<Flight> flights_;
  Ticket finished_ = 0;
};

}  // namespace zerocore::detail
