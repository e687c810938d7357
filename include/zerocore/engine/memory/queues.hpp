#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <span>

#include <zerocore/deadline.hpp>
#include <zerocore/engine/binding/hardware.hpp>
#include <zerocore/engine/memory/block.hpp>
#include <zerocore/errors.hpp>
#include <zerocore/numeric/host_loops.hpp>

namespace zerocore::detail {

/// Where a kernel is to run.
struct Launch {
  Queue queue;
  HostLoops& loops;
};

/// Orders all work on memory. Work names the blocks that it touches, and runs after all earlier work on them, on
/// whichever queue. Without an accelerator everything runs at once, on the host.
class Queues {
 public:
  Queues(AcceleratorQueues* accelerator, HostLoops loops, Seconds timeout)
      : accelerator_(accelerator), loops_(std::move(loops)), timeout_(timeout) {}

  [[nodiscard]] bool accelerated() const { return accelerator_ != nullptr; }

  /// The memory that the model computes in.
  [[nodiscard]] Memory device_memory() const { return accelerated() ? Memory::device : Memory::host; }

  [[nodiscard]] std::int64_t free_bytes() const { return accelerator_->free_bytes(); }
  [[nodiscard]] bool can_read(const void* pointer) const { return !accelerated() || accelerator_->can_read(pointer); }

  [[nodiscard]] const CoreSet& nearest_cores() const { return loops_.cores(); }

  /// See Accelerator.
  void follow_caller() {
    if (accelerated()) accelerator_->follow_caller();
  }

  /// Calls `work(Launch)`, which is to enqueue on the launch's queue. Null blocks are passed over.
  template <class Work>
  void submit(Queue queue, std::initializer_list<Block*> blocks, const Work& work) {
    submit(queue, std::span(blocks), work);
  }

  template <class Work>
  void submit(Queue queue, std::span<Block* const> blocks, const Work& work) {
    if (accelerated()) order_all(queue, blocks);
    work(Launch{accelerated() ? queue : Queue::host, loops_});
    if (accelerated() && queue != Queue::host) mark_all(queue, blocks);
  }

  /// Makes a queue's later work wait for all earlier work on a block.
  void order(Queue queue, const Block& block) {
    if (!accelerated()) return;
    if (queue == Queue::host) return await(block.marks);
    Marks& waited = waited_[static_cast<std::size_t>(queue)];
    for (const Queue other : Marks::queues) {
      if (other == queue || block.marks[other] <= std::max(waited[other], reached_[other])) continue;
      accelerator_->wait(queue, other, block.marks[other]);
      waited[other] = block.marks[other];
    }
  }

  /// Records that the work last submitted to a queue used a block, though it did not have to wait for it.
  void note_last_work(Queue queue, Block& block) const { block.marks[queue] = latest_[queue]; }

  /// Records that the model may have used a block in all that it has enqueued so far.
  void note_model_work(Block& block) {
    if (accelerated()) block.marks[Queue::compute] = accelerator_->mark(Queue::compute);
  }

  /// Within one memory the copy runs on `local`. Between two, it runs on the queue for its direction.
  void copy(const Place& to, const Place& from, std::int64_t bytes, Queue local = Queue::network) {
    if (bytes == 0) return;
    const bool to_host = to.buffer->memory == Memory::host;
    const Queue queue = to.buffer->memory != from.buffer->memory ? (to_host ? Queue::download : Queue::upload)
                        : to_host                                ? Queue::host
                                                                 : local;
    submit(queue, {to.buffer.get(), from.buffer.get()}, [&](Launch launch) {
      launch.queue == Queue::host ? loops_.fill(to.data(), from.data(), bytes)
                                  : accelerator_->copy(queue, to.data(), from.data(), bytes);
    });
  }

  void zero(const Place& to, std::int64_t bytes, Queue queue) {
    if (bytes == 0) return;
    submit(to.buffer->memory == Memory::host ? Queue::host : queue, {to.buffer.get()}, [&](Launch launch) {
      launch.queue == Queue::host ? loops_.fill(to.data(), nullptr, bytes)
                                  : accelerator_->zero(queue, to.data(), bytes);
    });
  }

 private:
  __attribute__((noinline)) void order_all(Queue queue, std::span<Block* const> blocks) {
    for (Block* block : blocks) {
      if (block != nullptr) order(queue, *block);
    }
  }

  __attribute__((noinline)) void mark_all(Queue queue, std::span<Block* const> blocks) {
    latest_[queue] = accelerator_->mark(queue);
    for (Block* block : blocks) {
      if (block != nullptr) note_last_work(queue, *block);
    }
  }

  __attribute__((noinline)) void await(const Marks& marks) {
    const auto all_reached = [&] {
      return std::ranges::all_of(Marks::queues, [&](Queue queue) {
        if (marks[queue] > reached_[queue] && accelerator_->reached(queue, marks[queue]))
          reached_[queue] = marks[queue];
        return marks[queue] <= reached_[queue];
      });
    };
    // After one timeout no time is spent on another, as each buffer would cost when it is freed.
    if (poll_until(stuck_ ? Seconds{} : timeout_ + time_to_abort, all_reached)) return;
    stuck_ = true;
    throw CommError(text("timed out after ", timeout_.count(), " s, waiting for the device to finish its work: ",
                         "another rank may have failed during a transfer"));
  }

  /// Lets a communicator's own deadline come first: it frees the queues, and then their memory can be given back.
  static constexpr Seconds time_to_abort{1};

  AcceleratorQueues* accelerator_;
  HostLoops loops_;
  Seconds timeout_;
  Marks latest_;
  Marks reached_;
  std::array<Marks, Marks::queues.size()> waited_{};
  bool stuck_ = false;
};

}  // namespace zerocore::detail
