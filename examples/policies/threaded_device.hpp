#pragma once

#include <array>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <cstring>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include <zerocore/zerocore.hpp>

/// An accelerator made of threads. It has a fixed amount of memory that only its streams touch, and each stream is a
/// thread that works through a queue. Copies share the streams, so the model can queue its own work with `enqueue`.
class ThreadedDevice {
  using StreamRole = zerocore::StreamRole;
  using EventId = zerocore::EventId;

 public:
  explicit ThreadedDevice(std::int64_t capacity) { shared_->free_bytes = capacity; }

  void* allocate(zerocore::Memory memory, std::int64_t bytes) {
    if (memory == zerocore::Memory::device && bytes > free_bytes()) return nullptr;
    void* const pointer = zerocore::HostDevice::allocate(memory, bytes);
    if (memory == zerocore::Memory::device && pointer != nullptr) shared_->free_bytes -= bytes;
    return pointer;
  }

  void deallocate(zerocore::Memory memory, void* pointer, std::int64_t bytes) {
    zerocore::HostDevice::deallocate(memory, pointer, bytes);
    if (memory == zerocore::Memory::device) shared_->free_bytes += bytes;
  }

  [[nodiscard]] std::int64_t free_bytes() const { return shared_->free_bytes; }

  zerocore::DeviceQueue open() { return {0, &stream(StreamRole::network)}; }

  void enqueue(StreamRole role, std::function<void()> work) { stream(role).push(std::move(work)); }

  void copy(StreamRole role, void* to, const void* from, std::int64_t bytes) {
    enqueue(role, [=] { std::memcpy(to, from, static_cast<std::size_t>(bytes)); });
  }

  void zero(StreamRole role, void* to, std::int64_t bytes) {
    enqueue(role, [=] { std::memset(to, 0, static_cast<std::size_t>(bytes)); });
  }

  void launch(StreamRole role, auto kernels) {
    enqueue(role, [kernels = std::move(kernels)] {
      for (std::size_t task = 0; task < kernels.size(); ++task) kernels.run(task);
    });
  }

  EventId record(StreamRole role) {
    return stream(role).push([] {});
  }

  void wait(StreamRole waiting, StreamRole role, EventId event) {
    enqueue(waiting, [&awaited = stream(role), event] { awaited.wait_for(event); });
  }

  bool is_complete(StreamRole role, EventId event) { return stream(role).is_complete(event); }

 private:
  /// An event is the number of a piece of work in its queue.
  class Stream {
   public:
    EventId push(std::function<void()> work) {
      const std::scoped_lock lock(mutex_);
      queue_.push_back(std::move(work));
      changed_.notify_all();
      return done_ + queue_.size();
    }

    bool is_complete(EventId event) {
      const std::scoped_lock lock(mutex_);
      return done_ >= event;
    }

    void wait_for(EventId event) {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [&] { return done_ >= event; });
    }

    /// Once its queue is empty.
    void stop() {
      wait_for(push([this] { running_ = false; }));
      thread_.join();
    }

   private:
    void run() {
      std::unique_lock lock(mutex_);
      while (running_) {
        changed_.wait(lock, [&] { return !queue_.empty(); });
        const std::function<void()> work = std::move(queue_.front());
        lock.unlock();
        work();
        lock.lock();
        queue_.pop_front();
        ++done_;
        changed_.notify_all();
      }
    }

    std::mutex mutex_;
    std::condition_variable changed_;
    std::deque<std::function<void()>> queue_;
    EventId done_ = 0;
    bool running_ = true;
    std::thread thread_{[this] { run(); }};
  };

  struct Shared {
    std::array<Stream, 4> streams;
    std::atomic<std::int64_t> free_bytes;

    /// All stop before any is destroyed, since one may be waiting for another.
    ~Shared() {
      for (Stream& stream : streams) stream.stop();
    }
  };

  Stream& stream(StreamRole role) { return shared_->streams.at(static_cast<std::size_t>(role)); }

  std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
};

static_assert(zerocore::AcceleratorDevice<ThreadedDevice>);
