// The state behind a Machine, and the scheduler that runs its streams. One lock guards all of it, and whichever
// thread holds the lock does the devices' work, so a rank's streams advance while its own thread is busy elsewhere.
#pragma once

#include <deque>
#include <mutex>
#include <random>
#include <string_view>
#include <utility>

#include "memory.hpp"

namespace stand_in {

struct Capture;
struct Stream;

/// A point in a stream's work: what an event captures.
struct Point {
  Stream* stream = nullptr;
  std::uint64_t position = 0;
  Clock clock{};
  int polls = 0;
  double seconds = 0;  ///< When it is reached, on the simulated clock.
};

struct Operation {
  /// Does what it can. Returns whether it has ended; if not, it lists the streams that hold it up.
  std::function<bool(std::vector<Stream*>& blockers)> attempt;
  Clock before;
};

struct Stream {
  std::size_t id;
  int device, ordinal;
  std::deque<Operation> queue{};
  std::uint64_t ended = 0;
  Clock clock{};
  int polls = 0;
  double busy_until = 0;
  bool eager = false, destroyed = false, built_in = false;
  bool awaits_nccl = false;  ///< NCCL has accepted work for this stream and has not yet queued it.
  std::shared_ptr<Capture> capture{};

  [[nodiscard]] std::uint64_t issued() const { return ended + queue.size(); }
};

struct Device {
  explicit Device(std::size_t capacity) : arena(capacity) {}

  Arena arena;
  std::vector<Stream*> streams;
  Clock host_clock;  ///< What the host has seen to have ended.
  Counters counters;
  cudaError_t error = cudaSuccess;
  ncclResult_t network_error = ncclSuccess;
  bool cut_off = false, loading = false;
  bool has_hung_kernel = false;  ///< One of another library's.
  bool host_waiting = false;     ///< The host has waited, and has queued nothing since.

  void count_host_wait() { counters.host_waits += std::exchange(host_waiting, true) ? 0U : 1U; }
};

struct Event {
  int device;
  Point point{};  ///< In a capture, only its clock and its position among the capture's events count.
  std::shared_ptr<Capture> capture{};
};

/// Work that is recorded instead of queued. Each launch queues it on streams of the graph's own, so that only the
/// captured waits order it.
struct Capture {
  /// `points` are those of the capture's events, in this launch.
  using Work = std::function<void(Stream& stream, std::vector<Point>& points)>;

  struct Member {
    std::uint64_t nodes = 0;
    Clock clock{};
    Stream* lane = nullptr;
  };

  Stream* origin;
  std::map<Stream*, Member> members{};
  std::vector<std::pair<Stream*, Work>> nodes{};
  std::size_t events = 0;
  bool invalidated = false;

  void add(Stream& stream, Work work) {
    Member& member = members[&stream];
    member.clock.include({stream.id, ++member.nodes});
    nodes.emplace_back(&stream, std::move(work));
  }
};

/// One access by a kernel.
struct Touch {
  const std::byte* address;
  std::size_t bytes;
  Access access;
};

struct Network;

class World {
 public:
  explicit World(const Config& settings);

  Config config;
  std::deque<Device> devices;
  std::deque<Stream> streams;
  std::map<cudaEvent_t, std::unique_ptr<Event>> events;
  std::map<const void*, std::unique_ptr<std::shared_ptr<Capture>>> graphs;  ///< Instantiated or not.
  std::map<const std::byte*, Allocation> allocations;
  std::shared_ptr<Network> network;
  int communicators = 0;
  std::vector<Touch> touches;
  const void* kernel_frame = nullptr;
  std::vector<std::string> violations;
  std::function<bool(Wait)> lost_wait;
  std::function<void()> while_aborting;
  int allocations_until_failure = -1;
  double seconds = 0;  ///< The host's time, on the simulated clock.
  int idle_polls = 0;  ///< Since the host last recorded an event.
  bool capturing = false, capture_broken = false;

  Device& device(int index) { return devices[static_cast<std::size_t>(index)]; }
  /// True once in `n` times.
  bool one_in(unsigned n) { return random_() % n == 0; }
  /// Records a violation. The result is what the offending call returns.
  cudaError_t violate(std::string what);

  Stream& add_stream(int index);
  /// The stream behind a handle, or null, with a violation, if the host may not queue work on it now.
  Stream* usable_stream(cudaStream_t handle);
  /// The allocation that holds all of these bytes, if there is one.
  Allocation* find(const void* address, std::size_t bytes);
  /// Checks an access by the operation at the head of `stream`. It must not be made if this returns false.
  bool access(Stream& stream, const void* address, std::size_t bytes, Access kind, std::string_view by);

  void enqueue(Stream& stream, std::function<bool(std::vector<Stream*>&)> attempt);
  /// Charges the work that was last queued to the simulated clock.
  void charge(Stream& stream, std::size_t bytes, double Speeds::*speed);
  Point end_of(Stream& stream);
  void make_wait(Stream& stream, const Point& point);
  /// One query by the host, of a point that it has asked about `polls` times before.
  cudaError_t poll(const Point& point, int& polls);
  cudaError_t synchronize(const Point& point);
  /// Blocks while the current device is loading a kernel.
  void await_loading();
  /// Blocks while a device has a hung kernel.
  void await_all_kernels(int index);
  /// Runs one operation that `stream` needs in order to advance, if any can run.
  bool pull(Stream& stream);
  /// Lets the other threads in, for a host that is blocked on them.
  void let_others_run();
  /// Ends a call from the host: eager streams may run ahead, and device memory closes again.
  void leave();

 private:
  bool step(Stream& stream, std::vector<Stream*>& blockers);
  void run_eager_streams();
  void close_memory();
  cudaError_t observe(const Point& point);

  std::mt19937_64 random_;
  std::map<std::pair<std::uint64_t, int>, Stream*> per_thread_;  ///< By thread and device.
};

inline std::mutex world_mutex;
inline World* current_world = nullptr;
inline thread_local int current_device = 0;

/// Holds the lock for one call from the host.
class Call {
 public:
  Call() = default;
  ~Call() {
    if (current_world != nullptr) current_world->leave();
  }

 private:
  std::lock_guard<std::mutex> lock_{world_mutex};
};

}  // namespace stand_in
