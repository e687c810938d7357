#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <span>

#include <zerocore/binding/hardware.hpp>
#include <zerocore/binding/kernel_batch.hpp>
#include <zerocore/deadline.hpp>
#include <zerocore/engine/memory/buffer.hpp>
#include <zerocore/errors.hpp>

namespace zerocore::detail {

/// Orders all work on memory. Work names the allocations that it touches, and runs after all earlier work on them, on
/// whichever stream. Without an accelerator everything runs at once, on the host.
class Streams {
 public:
  Streams(DeviceStreams* accelerator, HostLoops loops, Seconds timeout)
      : accelerator_(accelerator), loops_(std::move(loops)), timeout_(timeout) {}

  [[nodiscard]] bool accelerated() const { return accelerator_ != nullptr; }

  /// The memory that the model computes in.
  [[nodiscard]] Memory device_memory() const { return accelerated() ? Memory::device : Memory::host; }

  [[nodiscard]] std::int64_t free_bytes() const { return accelerator_->free_bytes(); }
  [[nodiscard]] bool can_read(const void* pointer) const { return !accelerated() || accelerator_->can_read(pointer); }

  [[nodiscard]] const CoreSet& nearest_cores() const { return loops_.cores(); }

  /// See AcceleratorDevice.
  void follow_caller() {
    if (accelerated()) accelerator_->follow_caller();
  }

  [[nodiscard]] Launch launch_on(StreamRole stream) { return {accelerated() ? stream : StreamRole::host, loops_}; }

  /// Calls `work(Launch)`, which is to enqueue on the launch's stream. Null allocations are passed over.
  template <class Work>
  void submit(StreamRole stream, std::initializer_list<Allocation*> allocations, const Work& work) {
    submit(stream, std::span(allocations), work);
  }

  template <class Work>
  void submit(StreamRole stream, std::span<Allocation* const> allocations, const Work& work) {
    if (accelerated()) order_all(stream, allocations);
    work(launch_on(stream));
    if (accelerated() && stream != StreamRole::host) record_all(stream, allocations);
  }

  /// Makes a stream's later work wait for all earlier work on an allocation.
  void order(StreamRole stream, const Allocation& allocation) {
    if (!accelerated()) return;
    if (stream == StreamRole::host) return await(allocation.events);
    LastEvents& waited = waited_[static_cast<std::size_t>(stream)];
    for (const StreamRole other : LastEvents::streams) {
      if (other == stream || allocation.events[other] <= std::max(waited[other], reached_[other])) continue;
      accelerator_->wait(stream, other, allocation.events[other]);
      waited[other] = allocation.events[other];
    }
  }

  /// Records that the work last submitted to a stream used an allocation, though it did not have to wait for it.
  void note_last_work(StreamRole stream, Allocation& allocation) const { allocation.events[stream] = latest_[stream]; }

  /// Records that the model may have used an allocation in all that it has enqueued so far.
  void note_model_work(Allocation& allocation) {
    if (accelerated()) allocation.events[StreamRole::compute] = accelerator_->record(StreamRole::compute);
  }

  /// Makes the compute stream wait for all that the others have been given.
  void join() {
    for (const StreamRole stream : LastEvents::streams) {
      if (stream != StreamRole::compute) accelerator_->wait(StreamRole::compute, stream, accelerator_->record(stream));
    }
  }

  /// Takes the compute stream's work so far to have used every allocation, as a graph may.
  void fork() {
    used_all_ = accelerator_->record(StreamRole::compute);
    for (const StreamRole stream : LastEvents::streams) {
      if (stream != StreamRole::compute) accelerator_->wait(stream, StreamRole::compute, used_all_);
    }
  }

  /// Waits until all streams are idle.
  void drain() {
    LastEvents ends;
    for (const StreamRole stream : LastEvents::streams) ends[stream] = accelerator_->record(stream);
    await(ends);
  }

  /// Null for most devices.
  [[nodiscard]] StreamControl* control() const { return accelerated() ? accelerator_->control() : nullptr; }

  /// Within one memory the copy runs on `local`. Between two, it runs on the stream for its direction.
  void copy(const Place& to, const Place& from, std::int64_t bytes, StreamRole local = StreamRole::network) {
    if (bytes == 0) return;
    const bool to_host = to.buffer->memory == Memory::host;
    const StreamRole stream = to.buffer->memory != from.buffer->memory
                                  ? (to_host ? StreamRole::download : StreamRole::upload)
                              : to_host ? StreamRole::host
                                        : local;
    submit(stream, {to.buffer.get(), from.buffer.get()}, [&](Launch launch) {
      launch.stream == StreamRole::host ? loops_.fill(to.data(), from.data(), bytes)
                                        : accelerator_->copy(stream, to.data(), from.data(), bytes);
    });
  }

  void zero(const Place& to, std::int64_t bytes, StreamRole stream) {
    if (bytes == 0) return;
    submit(to.buffer->memory == Memory::host ? StreamRole::host : stream, {to.buffer.get()}, [&](Launch launch) {
      launch.stream == StreamRole::host ? loops_.fill(to.data(), nullptr, bytes)
                                        : accelerator_->zero(stream, to.data(), bytes);
    });
  }

 private:
  __attribute__((noinline)) void order_all(StreamRole stream, std::span<Allocation* const> allocations) {
    for (Allocation* allocation : allocations) {
      if (allocation != nullptr) order(stream, *allocation);
    }
  }

  __attribute__((noinline)) void record_all(StreamRole stream, std::span<Allocation* const> allocations) {
    latest_[stream] = accelerator_->record(stream);
    for (Allocation* allocation : allocations) {
      if (allocation != nullptr) note_last_work(stream, *allocation);
    }
  }

  __attribute__((noinline)) void await(LastEvents events) {
    events[StreamRole::compute] = std::max(events[StreamRole::compute], used_all_);
    const auto all_reached = [&] {
      return std::ranges::all_of(LastEvents::streams, [&](StreamRole stream) {
        if (events[stream] > reached_[stream] && accelerator_->is_complete(stream, events[stream]))
          reached_[stream] = events[stream];
        return events[stream] <= reached_[stream];
      });
    };
    // After one timeout no time is spent on another, as each buffer would cost when it is freed.
    if (poll_until(stuck_ ? Seconds{} : timeout_ + time_to_abort, all_reached)) return;
    stuck_ = true;
    fail<CommError>("timed out after ", timeout_.count(), " s, waiting for the device to finish its work: ",
                    "another rank may have failed during a transfer");
  }

  /// Lets a communicator's own deadline come first: it frees the streams, and then their memory can be given back.
  static constexpr Seconds time_to_abort{1};

  DeviceStreams* accelerator_;
  HostLoops loops_;
  Seconds timeout_;
  LastEvents latest_;
  LastEvents reached_;
  EventId used_all_ = 0;  ///< See `fork`.
  std::array<LastEvents, LastEvents::streams.size()> waited_{};
  bool stuck_ = false;
};

}  // namespace zerocore::detail
