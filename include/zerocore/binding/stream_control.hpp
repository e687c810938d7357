// What steps that are decided in the stream need of a device. Only CudaDevice has it. See engine/queue/.
#pragma once

#include <concepts>
#include <functional>
#include <memory>

#include <zerocore/deadline.hpp>

namespace zerocore::detail {

struct Engine;
class StepQueue;

/// Captured work.
class Graph {
 public:
  virtual ~Graph() = default;
  /// On the compute stream. The graph must live until that work has ended.
  virtual void launch() = 0;
};

class StreamControl {
 public:
  virtual ~StreamControl() = default;
  /// It is made here so that programs for other devices compile none of it.
  virtual std::shared_ptr<StepQueue> make_queue(Engine& engine) = 0;

  /// Has another thread call a function when the compute stream gets here. The stream waits for it. The function must
  /// not call the device, or wait for a thread that does.
  virtual void call_in_stream(void (*function)(void*), void* argument) = 0;
  /// Any thread may ask the result whether the compute stream has got here. It throws if the device has failed.
  virtual std::function<bool()> mark() = 0;
  /// Lets LateUpdate::reserve use the room of the last step's tables again.
  virtual void reuse_tables() = 0;

  /// Throws a UsageError if the compute stream cannot be captured.
  virtual void require_capturable() const = 0;
  /// All streams must be idle. Another stream joins the capture by waiting for the compute stream.
  virtual void begin_capture() = 0;
  /// It ends the capture even if it throws. The events that were recorded meanwhile then count as complete.
  virtual std::unique_ptr<Graph> end_capture() = 0;

  /// From now on memory is freed only with the device, whose destructor waits no longer than this.
  virtual void close(Seconds timeout) = 0;
};

template <class D>
concept HasStreamControl = requires(D* device) {
  { device->stream_control() } -> std::convertible_to<StreamControl&>;
};

}  // namespace zerocore::detail
