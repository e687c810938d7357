#pragma once

#include <cstdint>
#include <memory>

#include <zerocore/device/compute_device.hpp>
#include <zerocore/numeric/affinity.hpp>

namespace zerocore::detail {

/// An Accelerator's queues, as the engine sees them.
class AcceleratorQueues {
 public:
  virtual ~AcceleratorQueues() = default;
  virtual void copy(Queue queue, void* to, void* from, std::int64_t bytes) = 0;
  virtual void zero(Queue queue, void* to, std::int64_t bytes) = 0;
  virtual Mark mark(Queue queue) = 0;
  virtual void wait(Queue waiting, Queue awaited, Mark mark) = 0;
  virtual void follow_caller() = 0;
  virtual bool reached(Queue queue, Mark mark) = 0;
  virtual std::int64_t free_bytes() = 0;
  virtual bool can_read(const void* pointer) = 0;
  [[nodiscard]] virtual DeviceQueue network() const = 0;
};

/// A ComputeDevice, as the engine sees it.
class Hardware {
 public:
  virtual ~Hardware() = default;
  virtual void* allocate(Memory memory, std::int64_t bytes) = 0;
  virtual void deallocate(Memory memory, void* pointer, std::int64_t bytes) = 0;
  /// Null where the model computes in the host's memory.
  virtual AcceleratorQueues* accelerator() = 0;
  /// Those of its NUMA node. The set is empty if that is not known.
  [[nodiscard]] virtual CoreSet nearest_cores() const = 0;
};

template <class D>
class BoundQueues final : public AcceleratorQueues {
 public:
  explicit BoundQueues(D& device) : device_(device), network_(device.open()) {}

  void copy(Queue queue, void* to, void* from, std::int64_t bytes) override { device_.copy(queue, to, from, bytes); }
  void zero(Queue queue, void* to, std::int64_t bytes) override { device_.zero(queue, to, bytes); }
  Mark mark(Queue queue) override { return device_.mark(queue); }
  void wait(Queue waiting, Queue awaited, Mark mark) override { device_.wait(waiting, awaited, mark); }
  void follow_caller() override { device_.follow_caller(); }
  bool reached(Queue queue, Mark mark) override { return device_.reached(queue, mark); }
  std::int64_t free_bytes() override { return device_.free_bytes(); }
  bool can_read(const void* pointer) override { return device_.can_read(pointer); }
  [[nodiscard]] DeviceQueue network() const override { return network_; }

 private:
  D& device_;
  DeviceQueue network_;
};

template <class D>
class BoundHardware final : public Hardware {
 public:
  explicit BoundHardware(D& device) : device_(device) {
    if constexpr (Accelerator<D>) queues_ = std::make_unique<BoundQueues<D>>(device);
  }

  void* allocate(Memory memory, std::int64_t bytes) override { return device_.allocate(memory, bytes); }
  void deallocate(Memory memory, void* pointer, std::int64_t bytes) override {
    device_.deallocate(memory, pointer, bytes);
  }
  AcceleratorQueues* accelerator() override { return queues_.get(); }
  [[nodiscard]] CoreSet nearest_cores() const override {
    if constexpr (requires { CoreSet(device_.nearest_cores()); }) return device_.nearest_cores();
    return {};
  }
  D& device() { return device_; }

 private:
  D& device_;
  std::unique_ptr<AcceleratorQueues> queues_;
};

}  // namespace zerocore::detail
