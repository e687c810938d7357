// A hostile stand-in for a machine with GPUs, behind the real interfaces of the CUDA runtime and NCCL.
//
// Work on a stream is deferred, then run in a seeded order that respects only the waits really issued. Device memory
// is finite, starts as NaN, and faults when the host touches it. Whatever CUDA or NCCL leave undefined is a violation:
// two streams that race for the same bytes (in whichever order they happened to run), an access outside an
// allocation, mismatched transfers, a call made while NCCL is in progress, a leak.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "cuda_runtime.h"
#include "nccl.h"

namespace stand_in {

enum class Schedule {
  hostile,   ///< Each stream switches at random between running ahead and running only when something needs it.
  stubborn,  ///< Nothing runs until the host blocks on it or spins on it, so that every host wait can be counted.
};

/// For the simulated clock, in bytes per second. Each stream runs its work in turn, beside the others and the host.
struct Speeds {
  double bus;            ///< In each direction.
  double device_memory;  ///< Each thread of a kernel is taken to move 128 bytes.
};

struct Config {
  int devices = 4;  ///< With none, the machine has no driver either.
  std::size_t device_bytes = std::size_t{1} << 30;
  std::size_t pinned_bytes = SIZE_MAX;
  std::size_t phantom_bytes = 0;  ///< Reported as free on each device, but never to be had.
  std::uint64_t seed = 0;
  Schedule schedule = Schedule::hostile;
  /// What NCCL takes at its first use of each peer, and of each collective, and again at the first with over 4 KiB.
  std::size_t connection_bytes = 0;
  /// Kernels, copies and memsets are counted but not run, and pinned memory starts as zeros. So gradients measure as
  /// zeros, and a model of full size takes no time.
  bool hollow = false;
  int numa_node = -1;
  std::optional<Speeds> speeds{};  ///< With them, the machine keeps time for one device.
};

/// What one device has done so far.
struct Counters {
  std::size_t allocations = 0;  ///< Of device memory and pinned memory.
  std::size_t failed_allocations = 0;
  std::size_t device_bytes = 0, peak_device_bytes = 0, pinned_bytes = 0;
  std::size_t uploaded_bytes = 0, downloaded_bytes = 0, pageable_copies = 0;
  std::size_t launches = 0;
  std::size_t kernel_bytes = 0;  ///< Read or written by kernels that have run. A kernel's repeated reads count once.
  std::size_t local_bytes = 0;   ///< Read or written by memsets, and by copies within the device.
  std::size_t host_waits = 0;    ///< Waits with no work queued between them count as one.
  std::size_t transfers = 0, collectives = 0, aborts = 0, connections = 0;
  std::map<int, std::size_t> bytes_sent{};  ///< By ncclSend, for each size of communicator.
};

/// A call of cudaStreamWaitEvent. A device numbers its live streams in order of creation; the default stream is 0.
struct Wait {
  int waiting_stream, awaited_stream;
};

class World;

/// The machine that CUDA and NCCL calls reach while this object lives. With none, they find no driver.
class Machine {
 public:
  explicit Machine(const Config& config = {});
  /// Ends the process if there is a violation that no test has taken.
  ~Machine();

  [[nodiscard]] static bool exists();
  [[nodiscard]] Counters counters(int device = 0) const;
  [[nodiscard]] std::vector<std::string> take_violations();

  /// On the simulated clock. It advances only when the host works, or waits for the device.
  [[nodiscard]] double seconds() const;
  void work_on_host(double seconds);
  void work_on_device(cudaStream_t stream, double seconds);

  /// Lets `successes` more allocations of device or pinned memory succeed, and fails the next.
  void fail_allocation(int successes);
  /// Kills the device's context: its work is dropped and every later call on it returns the error.
  void break_device(int device, cudaError_t error);
  /// Gives the device's communicators an asynchronous error, and stops their transfers.
  void break_network(int device, ncclResult_t error);
  /// The device's transfers never start from now on, and nobody is told.
  void cut_off(int device);
  /// As when a kernel is loaded lazily: every CUDA call on the device blocks until all its queued work has ended.
  void load_a_kernel(int device);
  /// As when another library's kernel waits for a dead rank: freeing memory blocks, and so does ending a communicator.
  void hang_a_kernel(int device, bool hanging = true);
  /// Whether all memory, streams, events and communicators have been given back.
  [[nodiscard]] bool is_empty() const;
  /// Runs inside each ncclCommAbort, once the transfers have been freed, as NCCL's own slow clean-up does.
  void while_aborting(std::function<void()> work);
  /// Runs `work` as if this thread were capturing a graph in the global mode. Returns false if a query or a wait on
  /// any thread whose mode is not relaxed has broken the capture.
  [[nodiscard]] bool capture_survives(const std::function<void()>& work);
  /// Ignores the waits for which `lost` is true.
  void lose_waits(std::function<bool(Wait)> lost);

 private:
  std::unique_ptr<World> world_;
};

/// What cudaLaunchKernel takes the address of. It copies a launch's arguments, and returns the work to queue.
using KernelCode = std::function<std::function<void()>(int blocks, int threads, void** arguments)>;

/// Queues a kernel on a stream of the current device, as `<<<>>>` does: it returns the thread's last error.
cudaError_t launch(cudaStream_t stream, std::function<void()> kernel);

enum class Access { read, write };

/// How a running kernel tells of the device memory that it uses.
void touch(const void* address, std::size_t bytes, std::size_t alignment, Access access);

}  // namespace stand_in
