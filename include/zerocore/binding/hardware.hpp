#pragma once

#include <cstdint>
#include <type_traits>

#include <zerocore/binding/stream_control.hpp>
#include <zerocore/device/compute_device.hpp>
#include <zerocore/numeric/affinity.hpp>

namespace zerocore::detail {

/// An AcceleratorDevice's streams, as the engine sees them.
class DeviceStreams {
 public:
  virtual ~DeviceStreams() = default;
  virtual void copy(StreamRole stream, void* to, void* from, std::int64_t bytes) = 0;
  virtual void zero(StreamRole stream, void* to, std::int64_t bytes) = 0;
  virtual EventId record(StreamRole stream) = 0;
  virtual void wait(StreamRole waiting, StreamRole awaited, EventId event) = 0;
  virtual void follow_caller() = 0;
  virtual bool is_complete(StreamRole stream, EventId event) = 0;
  virtual std::int64_t free_bytes() = 0;
  virtual bool can_read(const void* pointer) = 0;
  [[nodiscard]] virtual DeviceQueue network() const = 0;
  /// Null for most devices.
  virtual StreamControl* control() = 0;
};

/// A ComputeDevice, as the engine sees it.
class Hardware {
 public:
  virtual ~Hardware() = default;
  virtual void* allocate(Memory memory, std::int64_t bytes) = 0;
  virtual void deallocate(Memory memory, void* pointer, std::int64_t bytes) = 0;
  /// Null where the model computes in the host's memory.
  virtual DeviceStreams* accelerator() = 0;
  /// Those of its NUMA node. The set is empty if that is not known.
  [[nodiscard]] virtual CoreSet nearest_cores() const = 0;
};

template <class D>
class BoundStreams final : public DeviceStreams {
 public:
  explicit BoundStreams(D& device) : device_(device), network_(device.open()) {}

  void copy(StreamRole stream, void* to, void* from, std::int64_t bytes) override {
    device_.copy(stream, to, from, bytes);
  }
  void zero(StreamRole stream, void* to, std::int64_t bytes) override { device_.zero(stream, to, bytes); }
  EventId record(StreamRole stream) override { return device_.record(stream); }
  void wait(StreamRole waiting, StreamRole awaited, EventId event) override { device_.wait(waiting, awaited, event); }
  void follow_caller() override {
    if constexpr (requires { device_.follow_caller(); }) device_.follow_caller();
  }
  bool is_complete(StreamRole stream, EventId event) override { return device_.is_complete(stream, event); }
  std::int64_t free_bytes() override { return device_.free_bytes(); }
  bool can_read([[maybe_unused]] const void* pointer) override {
    if constexpr (requires { device_.can_read(pointer); }) return device_.can_read(pointer);
    return true;
  }
  [[nodiscard]] DeviceQueue network() const override { return network_; }
  StreamControl* control() override {
    if constexpr (HasStreamControl<D>) return &device_.stream_control();
    return nullptr;
  }

 private:
  D& device_;
  DeviceQueue network_;
};

template <class D>
class BoundHardware final : public Hardware {
 public:
  explicit BoundHardware(D& device) : device_(device), streams_(device) {}

  void* allocate(Memory memory, std::int64_t bytes) override { return device_.allocate(memory, bytes); }
  void deallocate(Memory memory, void* pointer, std::int64_t bytes) override {
    device_.deallocate(memory, pointer, bytes);
  }
  DeviceStreams* accelerator() override {
    if constexpr (AcceleratorDevice<D>) return &streams_;
    return nullptr;
  }
  [[nodiscard]] CoreSet nearest_cores() const override {
    if constexpr (requires { CoreSet(device_.nearest_cores()); }) return device_.nearest_cores();
    return {};
  }
  D& device() { return device_; }

 private:
  D& device_;
  std::conditional_t<AcceleratorDevice<D>, BoundStreams<D>, D&> streams_;
};

}  // namespace zerocore::detail
