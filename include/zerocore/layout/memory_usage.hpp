#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <numeric>

namespace zerocore {

/// Where bytes lie. With HostDevice, none of them are the device's.
enum class Memory { host, device, disk };

/// One of an accelerator's queues, in its runtime's own terms.
struct DeviceQueue {
  int device = 0;
  void* stream = nullptr;
};

/// What bytes are for.
enum class MemoryKind {
  weights,    ///< In the model's precision: whole below stage 3, a shard at stage 3.
  gradients,  ///< The step's sums.
  masters,    ///< What a storage keeps beside the weights to make them exact.
  moments,    ///< The update rule's state, and the moving average of the weights.
  buffers,    ///< Transient: gathered weights, open gradients, and staging for transfers.
};

constexpr const char* to_string(Memory memory) {
  constexpr const char* names[] = {"host", "device", "disk"};
  return names[static_cast<int>(memory)];
}

constexpr const char* to_string(MemoryKind kind) {
  constexpr const char* names[] = {"weights", "gradient sums", "masters", "moments", "buffers"};
  return names[static_cast<int>(kind)];
}

namespace detail {
class MemoryCounter;
}

/// The bytes that one rank holds.
class MemoryUsage {
 public:
  [[nodiscard]] std::int64_t bytes(MemoryKind kind, Memory memory) const { return bytes_[at(memory)][at(kind)]; }
  [[nodiscard]] std::int64_t bytes(MemoryKind kind) const {
    return bytes(kind, Memory::host) + bytes(kind, Memory::device) + bytes(kind, Memory::disk);
  }
  [[nodiscard]] std::int64_t bytes(Memory memory) const {
    return std::accumulate(bytes_[at(memory)].begin(), bytes_[at(memory)].end(), std::int64_t{0});
  }
  [[nodiscard]] std::int64_t total_bytes() const {
    return bytes(Memory::host) + bytes(Memory::device) + bytes(Memory::disk);
  }

  /// Weights, gradient sums and optimizer state: everything but the transient buffers.
  [[nodiscard]] std::int64_t state_bytes() const { return total_bytes() - bytes(MemoryKind::buffers); }

 private:
  friend detail::MemoryCounter;

  template <class Enum>
  static std::size_t at(Enum value) {
    return static_cast<std::size_t>(value);
  }

  std::array<std::array<std::int64_t, 5>, 3> bytes_{};
};

namespace detail {

/// The writable side of a MemoryUsage.
class MemoryCounter {
 public:
  void add(MemoryKind kind, Memory memory, std::int64_t bytes) {
    usage_.bytes_[MemoryUsage::at(memory)][MemoryUsage::at(kind)] += bytes;
  }

  [[nodiscard]] const MemoryUsage& usage() const { return usage_; }

 private:
  MemoryUsage usage_;
};

}  // namespace detail
}  // namespace zerocore
