#include "world.hpp"

#include <chrono>
#include <cstdlib>
#include <iostream>
#include <thread>
#include <utility>

namespace stand_in {
namespace {

constexpr int polls_that_make_a_wait = 40;
constexpr std::chrono::seconds hang_limit{60};

std::string name_of(const Stream& stream) {
  return "stream " + std::to_string(stream.ordinal) + " of device " + std::to_string(stream.device);
}

bool passed(const Point& point) { return point.stream == nullptr || point.stream->ended >= point.position; }

}  // namespace

World::World(const Config& settings) : config(settings), random_(settings.seed) {
  for (int index = 0; index < config.devices; ++index) {
    devices.emplace_back(config.device_bytes);
    add_stream(index).built_in = true;
  }
}

cudaError_t World::violate(std::string what) {
  if (violations.size() < 10) violations.push_back(std::move(what));
  return cudaErrorInvalidValue;
}

Stream& World::add_stream(int index) {
  auto& siblings = device(index).streams;
  const auto ordinal = static_cast<int>(std::ranges::count(siblings, false, &Stream::destroyed));
  streams.push_back({.id = streams.size(), .device = index, .ordinal = ordinal});
  siblings.push_back(&streams.back());
  streams.back().eager = one_in(2);
  return streams.back();
}

Stream* World::usable_stream(cudaStream_t handle) {
  if (handle == cudaStreamPerThread) {
    static std::uint64_t threads = 0;
    thread_local const std::uint64_t thread = ++threads;  // unlike a thread's id, it is never used again
    Stream*& stream = per_thread_[{thread, current_device}];
    if (stream == nullptr) (stream = &add_stream(current_device))->built_in = true;
    return stream;
  }
  const auto& own = device(current_device).streams;
  const auto found = handle == nullptr || handle == cudaStreamLegacy
                         ? own.begin()
                         : std::ranges::find(own, reinterpret_cast<Stream*>(handle));
  if (found == own.end() || (*found)->destroyed) {
    violate("a stream that is not a live one of the current device, " + std::to_string(current_device));
  } else if ((*found)->awaits_nccl) {
    violate(name_of(**found) + " was used while NCCL was in progress");
  } else {
    return *found;
  }
  return nullptr;
}

Allocation* World::find(const void* address, std::size_t bytes) {
  const auto* first = static_cast<const std::byte*>(address);
  const auto after = allocations.upper_bound(first);
  if (after == allocations.begin()) return nullptr;
  Allocation& candidate = std::prev(after)->second;
  return first + bytes <= candidate.data + candidate.bytes ? &candidate : nullptr;
}

bool World::access(Stream& stream, const void* address, std::size_t bytes, Access kind, std::string_view by) {
  const auto what = [&] {
    return std::string(by) + " on " + name_of(stream) + (kind == Access::read ? " reads " : " writes ") +
           std::to_string(bytes) + " bytes";
  };
  Allocation* allocation = find(address, bytes);
  if (allocation == nullptr || (!allocation->pinned && allocation->device != stream.device)) {
    violate(what() + " outside the device's allocations");
    return false;
  }
  if (!allocation->pinned) device(stream.device).arena.set_accessible(true);
  const auto begin = static_cast<std::size_t>(static_cast<const std::byte*>(address) - allocation->data);
  const Moment now{stream.id, stream.ended + 1};
  if (const auto rival = allocation->history.record(begin, begin + bytes, kind, now, stream.queue.front().before)) {
    violate(what() + " in a race with " + name_of(streams[rival->stream]));
  }
  return true;
}

void World::enqueue(Stream& stream, std::function<bool(std::vector<Stream*>&)> attempt) {
  stream.clock.include(device(stream.device).host_clock);
  stream.clock.include({stream.id, stream.issued() + 1});
  stream.queue.push_back({std::move(attempt), stream.clock});
  stream.polls = 0;
  stream.busy_until = std::max(stream.busy_until, seconds);
  device(stream.device).host_waiting = false;
  if (one_in(16)) stream.eager = one_in(2);
}

Point World::end_of(Stream& stream) { return {&stream, stream.issued(), stream.clock, 0, stream.busy_until}; }

void World::make_wait(Stream& stream, const Point& point) {
  stream.clock.include(point.clock);
  stream.busy_until = std::max(stream.busy_until, point.seconds);
  enqueue(stream, [awaited = point.stream, position = point.position](auto& blockers) {
    if (awaited->ended < position) blockers.push_back(awaited);
    return awaited->ended >= position;
  });
}

void World::charge(Stream& stream, std::size_t bytes, double Speeds::*speed) {
  if (config.speeds) stream.busy_until += static_cast<double>(bytes) / (*config.speeds).*speed;
}

bool World::step(Stream& stream, std::vector<Stream*>& blockers) {
  if (stream.queue.empty()) return false;
  if (device(stream.device).error == cudaSuccess && !stream.queue.front().attempt(blockers)) return false;
  stream.queue.pop_front();
  ++stream.ended;
  return true;
}

bool World::pull(Stream& stream) {
  std::vector<Stream*> needed{&stream};
  for (std::size_t next = 0; next < needed.size(); ++next) {
    std::vector<Stream*> blockers;
    if (step(*needed[next], blockers)) return true;
    for (Stream* blocker : blockers) {
      if (std::ranges::find(needed, blocker) == needed.end()) needed.push_back(blocker);
    }
  }
  return false;
}

void World::run_eager_streams() {
  if (config.schedule != Schedule::hostile) return;
  std::vector<Stream*> ignored;
  for (Stream& stream : streams) {
    while (stream.eager && step(stream, ignored)) continue;
  }
}

cudaError_t World::observe(const Point& point) {
  if (point.stream == nullptr) return cudaSuccess;
  Device& owner = device(point.stream->device);
  if (owner.error != cudaSuccess) return owner.error;
  if (!passed(point)) return cudaErrorNotReady;
  owner.host_clock.include(point.clock);
  return cudaSuccess;
}

cudaError_t World::poll(const Point& point, int& polls) {
  if (config.speeds) return point.seconds > seconds && ++idle_polls < 3 ? cudaErrorNotReady : synchronize(point);
  if (passed(point)) return observe(point);
  const bool stubborn = config.schedule == Schedule::stubborn;
  if (++polls == polls_that_make_a_wait && stubborn) device(point.stream->device).count_host_wait();
  if (stubborn ? polls >= polls_that_make_a_wait : polls > 1 && one_in(2)) {
    run_eager_streams();
    while (!passed(point) && pull(*point.stream)) continue;
  }
  return observe(point);
}

cudaError_t World::synchronize(const Point& point) {
  seconds = std::max(seconds, point.seconds);
  if (passed(point)) return observe(point);
  device(point.stream->device).count_host_wait();
  const auto deadline = std::chrono::steady_clock::now() + hang_limit;
  run_eager_streams();
  while (!passed(point)) {
    if (pull(*point.stream)) continue;
    if (std::chrono::steady_clock::now() > deadline) return violate("the host hangs on " + name_of(*point.stream));
    let_others_run();
  }
  return observe(point);
}

void World::await_loading() {
  Device& own = device(current_device);
  const auto deadline = std::chrono::steady_clock::now() + hang_limit;
  while (own.loading) {
    const auto busy = std::ranges::find_if(own.streams, [](const Stream* stream) { return !stream->queue.empty(); });
    if (busy == own.streams.end()) {
      own.loading = false;
    } else if (std::chrono::steady_clock::now() > deadline) {
      violate("a CUDA call hangs behind a kernel that is being loaded");
      own.loading = false;
    } else if (!pull(**busy)) {
      let_others_run();
    }
  }
}

void World::await_all_kernels(int index) {
  const auto deadline = std::chrono::steady_clock::now() + hang_limit;
  while (device(index).has_hung_kernel) {
    if (std::chrono::steady_clock::now() > deadline) return void(violate("a call hangs behind another's kernel"));
    let_others_run();
  }
}

void World::let_others_run() {
  close_memory();
  world_mutex.unlock();
  std::this_thread::sleep_for(std::chrono::microseconds(50));
  world_mutex.lock();
}

void World::leave() {
  if (one_in(16)) run_eager_streams();
  close_memory();
}

void World::close_memory() {
  for (Device& each : devices) each.arena.set_accessible(false);
}

Machine::Machine(const Config& config) : world_(std::make_unique<World>(config)) {
  const Call call;
  if (current_world != nullptr) world_->violate("two machines at once");
  current_world = world_.get();
  current_device = 0;
}

Machine::~Machine() {
  const Call call;
  World& world = *std::exchange(current_world, nullptr);
  std::erase_if(world.allocations, [&](const auto& entry) {  // nothing can be asked of a dead context
    const Allocation& allocation = entry.second;
    if (world.device(allocation.device).error == cudaSuccess) return false;
    if (allocation.pinned) ::operator delete (allocation.data, std::align_val_t{Arena::alignment});
    return true;
  });
  if (!world.allocations.empty()) world.violate(std::to_string(world.allocations.size()) + " allocations leaked");
  if (!world.events.empty()) world.violate(std::to_string(world.events.size()) + " events leaked");
  if (!world.graphs.empty()) world.violate(std::to_string(world.graphs.size()) + " graphs leaked");
  if (world.communicators != 0) world.violate("a communicator was neither destroyed nor aborted");
  for (const Stream& stream : world.streams) {
    if (!stream.built_in && !stream.destroyed) world.violate(name_of(stream) + " leaked");
  }
  if (world.violations.empty()) return;
  for (const std::string& what : world.violations) {
    std::cerr << "CUDA stand-in, seed " << world.config.seed << ": " << what << '\n';
  }
  std::abort();
}

bool Machine::exists() {
  const Call call;
  return current_world != nullptr;
}

Counters Machine::counters(int device) const {
  const Call call;
  return world_->device(device).counters;
}

std::vector<std::string> Machine::take_violations() {
  const Call call;
  return std::exchange(world_->violations, {});
}

double Machine::seconds() const {
  const Call call;
  return world_->seconds;
}

void Machine::work_on_host(double seconds) {
  const Call call;
  world_->seconds += seconds;
}

void Machine::work_on_device(cudaStream_t stream, double seconds) {
  const Call call;
  Stream& queue = *world_->usable_stream(stream);
  world_->enqueue(queue, [](auto&) { return true; });
  queue.busy_until += seconds;
}

void Machine::fail_allocation(int successes) {
  const Call call;
  world_->allocations_until_failure = successes;
}

void Machine::break_device(int device, cudaError_t error) {
  const Call call;
  world_->device(device).error = error;
  world_->device(device).cut_off = true;
}

void Machine::break_network(int device, ncclResult_t error) {
  const Call call;
  world_->device(device).network_error = error;
  world_->device(device).cut_off = true;
}

void Machine::cut_off(int device) {
  const Call call;
  world_->device(device).cut_off = true;
}

void Machine::load_a_kernel(int device) {
  const Call call;
  world_->device(device).loading = true;
}

void Machine::hang_a_kernel(int device, bool hanging) {
  const Call call;
  world_->device(device).has_hung_kernel = hanging;
}

bool Machine::is_empty() const {
  const Call call;
  const auto is_gone = [](const Stream& stream) { return stream.built_in || stream.destroyed; };
  return world_->allocations.empty() && world_->events.empty() && world_->communicators == 0 &&
         std::ranges::all_of(world_->streams, is_gone);
}

void Machine::while_aborting(std::function<void()> work) {
  const Call call;
  world_->while_aborting = std::move(work);
}

bool Machine::capture_survives(const std::function<void()>& work) {
  const auto set_capturing = [&](bool capturing) {
    const Call call;
    world_->capturing = capturing;
    return !std::exchange(world_->capture_broken, false);
  };
  set_capturing(true);
  work();
  return set_capturing(false);
}

void Machine::lose_waits(std::function<bool(Wait)> lost) {
  const Call call;
  world_->lost_wait = std::move(lost);
}

}  // namespace stand_in
