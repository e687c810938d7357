// A device and a communicator that run the real engine against a clock, as rank 0 of a cluster of H100s.
//
// Work in a stream runs in order, and takes the time that its bytes need. Nothing is computed. The other ranks are
// taken to do the same at the same moment. Streams do not slow each other, and a link has its full rate at any size of
// message.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <map>
#include <optional>
#include <span>
#include <utility>
#include <vector>
#include <zerocore/binding/matrix_phase.hpp>
#include <zerocore/zerocore.hpp>

namespace cluster {

namespace zc = zerocore;

inline constexpr int gpus_per_node = 8;

/// For each GPU and second. A link has this rate in each direction.
struct Rates {
  static constexpr double flops = 550e12, memory = 3e12, nvlink = 360e9, nic = 45e9, bus = 50e9;
};

/// In seconds.
struct Latencies {
  static constexpr double launch = 5e-6, host_exchange = 30e-6, inside_node = 20e-6, between_nodes = 50e-6;
};

class Clock {
 public:
  struct Counts {
    double nic_bytes = 0;
    int transfer_groups = 0, host_exchanges = 0, allocations = 0;
  };

  void enqueue(zc::StreamRole stream, double seconds) {
    spend(Latencies::launch);
    busy_until_[stream] = free_at(stream) + seconds;
    asked_ = 0;
  }

  void spend(double seconds) { host_ += seconds; }

  zc::EventId record(zc::StreamRole stream) {
    events_.push_back(free_at(stream));
    return events_.size();
  }

  void hold(zc::StreamRole stream, zc::EventId until) {
    busy_until_[stream] = std::max(busy_until_[stream], events_[until - 1]);
  }

  /// A host that asks twice in a row is polling, and so waits.
  bool has_passed(zc::EventId event) {
    if (event == 0 || events_[event - 1] <= host_) return true;
    if (std::exchange(asked_, event) != event) return false;
    host_ = events_[event - 1];
    return true;
  }

  /// When all that is queued will have ended.
  [[nodiscard]] double end() const {
    double last = host_;
    for (const auto& [stream, time] : busy_until_) last = std::max(last, time);
    return last;
  }

  Counts counts;
  double unsummed_bytes = 0;  ///< What the last all-to-all brought, which the next kernel has to read.

 private:
  double free_at(zc::StreamRole stream) { return std::max(host_, busy_until_[stream]); }

  double host_ = 0;
  std::map<zc::StreamRole, double> busy_until_;
  std::vector<double> events_;
  zc::EventId asked_ = 0;
};

struct Gpu {
  Clock* clock;

  /// The device's memory is addresses alone. The host's stays zero where kernels would write, so all is finite.
  [[nodiscard]] void* allocate(zc::Memory memory, std::int64_t bytes) const {
    ++clock->counts.allocations;
    void* const start = ::mmap(nullptr, static_cast<std::size_t>(bytes),
                               memory == zc::Memory::host ? PROT_READ | PROT_WRITE : PROT_NONE,
                               MAP_ANONYMOUS | MAP_NORESERVE | MAP_PRIVATE, -1, 0);
    return start != MAP_FAILED ? start : nullptr;
  }
  static void deallocate(zc::Memory, void* start, std::int64_t bytes) {
    ::munmap(start, static_cast<std::size_t>(bytes));
  }
  [[nodiscard]] static std::int64_t free_bytes() { return std::int64_t{1} << 40; }
  static zc::DeviceQueue open() { return {}; }

  void zero(zc::StreamRole stream, void*, std::int64_t bytes) const {
    clock->enqueue(stream, static_cast<double>(bytes) / Rates::memory);
  }

  void copy(zc::StreamRole stream, void*, const void*, std::int64_t bytes) const {
    const bool on_bus = stream == zc::StreamRole::download || stream == zc::StreamRole::upload;
    clock->enqueue(stream, static_cast<double>(bytes) / (on_bus ? Rates::bus : Rates::memory / 2));
  }

  /// AdamW moves 28 bytes for each element, and Muon 10 for its direction and 22 for its update. Any other kernel moves
  /// 6, and reads what has arrived.
  template <class Kernels>
  void launch(zc::StreamRole stream, const Kernels& kernels) const {
    [[maybe_unused]] const auto& first = kernels.tasks().front();
    constexpr bool is_update = requires { first.row.coefficients; };
    constexpr int each = requires { first.kernel.update; }
    ? 10 : requires { first.row.coefficients.nesterov; }
    ? 22 : is_update ? 28 : 6;
    double bytes = is_update ? 0 : std::exchange(clock->unsummed_bytes, 0);
    for (const auto& task : kernels.tasks()) bytes += static_cast<double>(task.row.size) * each;
    clock->enqueue(stream, bytes / Rates::memory);
  }

  [[nodiscard]] zc::EventId record(zc::StreamRole stream) const { return clock->record(stream); }
  void wait(zc::StreamRole stream, zc::StreamRole, zc::EventId event) const { clock->hold(stream, event); }
  [[nodiscard]] bool is_complete(zc::StreamRole, zc::EventId event) const { return clock->has_passed(event); }
};

class Network {
 public:
  static constexpr bool moves_device_memory = true;

  struct Queued {
    static std::optional<int> awaited() { return {}; }
    static bool cancel() { return true; }
  };

  Network(Clock& clock, int ranks) : clock_(&clock), ranks_(ranks), local_members_{std::min(ranks, gpus_per_node)} {}

  [[nodiscard]] static int rank() { return 0; }
  [[nodiscard]] int size() const { return ranks_; }

  void split(std::span<const int> group) {
    local_members_.push_back(static_cast<int>(std::ranges::count_if(group, is_local)));
  }

  Queued start(const zc::Exchange& exchange) {
    exchange.memory == zc::Memory::host ? echo(exchange) : transfer(exchange);
    return {};
  }

 private:
  static bool is_local(int rank) { return rank < gpus_per_node; }

  /// Each peer answers with this rank's own message of that size.
  void echo(const zc::Exchange& exchange) {
    for (const zc::Message& answer : exchange.receives) {
      const auto bytes = static_cast<std::size_t>(answer.bytes);
      const auto own = std::ranges::find(exchange.sends, answer.bytes, &zc::Message::bytes);
      own != exchange.sends.end() ? std::memmove(answer.data, own->data, bytes) : std::memset(answer.data, 0, bytes);
    }
    clock_->spend(Latencies::host_exchange);
    ++clock_->counts.host_exchanges;
  }

  void transfer(const zc::Exchange& exchange) {
    double local = 0, remote = 0;
    clock_->unsummed_bytes = 0;
    if (const auto& ring = exchange.collective) {
      // NCCL lays a ring through the NIC of each member in the node.
      const int here = local_members_.at(static_cast<std::size_t>(ring->group));
      const auto bytes = static_cast<double>(ring->share_bytes * (ring->ranks - 1));
      remote = here == ring->ranks ? 0 : bytes / here;
      local = bytes - remote;
    } else {
      for (const zc::Message& sent : exchange.sends)
        (is_local(sent.peer) ? local : remote) += static_cast<double>(sent.bytes);
      for (const zc::Message& received : exchange.receives)
        clock_->unsummed_bytes += static_cast<double>(received.bytes);
    }
    clock_->enqueue(zc::StreamRole::network, (remote == 0 ? Latencies::inside_node : Latencies::between_nodes) +
                                                 std::max(local / Rates::nvlink, remote / Rates::nic));
    clock_->counts.nic_bytes += remote;
    ++clock_->counts.transfer_groups;
  }

  Clock* clock_;
  int ranks_;
  std::vector<int> local_members_;  ///< Of each group.
};

}  // namespace cluster

/// A rule's products run at the model's rate.
template <>
class zerocore::detail::Products<cluster::Gpu> {
 public:
  static constexpr std::int64_t least_block = 2048;  // as under cuBLAS

  explicit Products(cluster::Gpu* gpu) : clock_(gpu->clock) {}

  static bool has_bf16() { return true; }

  void multiply(const Gemm& gemm, int) {
    const auto multiplications = static_cast<double>(gemm.count * gemm.rows * gemm.columns * gemm.depth);
    clock_->enqueue(StreamRole::compute, 2 * multiplications / cluster::Rates::flops);
  }

 private:
  cluster::Clock* clock_;
};
