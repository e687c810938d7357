// Stream capture and graphs, on the current World.
#include <utility>

#include "calls.hpp"

namespace stand_in {
namespace {

template <class Handle>
cudaError_t give_out(World& world, std::shared_ptr<Capture> capture, Handle* handle) {
  auto owner = std::make_unique<std::shared_ptr<Capture>>(std::move(capture));
  *handle = reinterpret_cast<Handle>(owner.get());
  world.graphs.emplace(*handle, std::move(owner));
  return cudaSuccess;
}

cudaError_t destroy_graph(const void* handle) {
  return driver_call([&](World& world) {
    return world.graphs.erase(handle) == 1 ? cudaSuccess : world.violate("a graph that does not exist was destroyed");
  });
}

}  // namespace

Point capture_record(World& world, Stream& stream) {
  Capture& capture = *stream.capture;
  const std::size_t number = capture.events++;
  const Clock clock = capture.members[&stream].clock;
  capture.nodes.emplace_back(&stream,
                             [&world, number](Stream& lane, auto& points) { points[number] = world.end_of(lane); });
  return {&stream, number, clock};
}

cudaError_t capture_wait(World& world, Stream& stream, const Event& event) {
  if (!event.capture) return invalidate(world, *stream.capture, "a wait for an event from outside");
  if (event.capture->origin->capture != event.capture) return world.violate("a wait for an event of an ended capture");
  stream.capture = event.capture;
  stream.capture->members[&stream].clock.include(event.point.clock);
  stream.capture->nodes.emplace_back(&stream, [&world, number = event.point.position](Stream& lane, auto& points) {
    world.make_wait(lane, points[number]);
  });
  return cudaSuccess;
}

}  // namespace stand_in

using namespace stand_in;

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return driver_call([&](World&) {
    std::swap(*mode, capture_mode);
    return cudaSuccess;
  });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode) {
  return stream_call(handle, [&](World& world, Stream& stream) {
    if (stream.capture || stream.ordinal == 0) return world.violate("a stream that cannot be captured");
    own_capture = stream.capture = std::make_shared<Capture>(Capture{&stream, {{&stream, {}}}});
    return cudaSuccess;
  });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus* status) {
  return stream_call(handle, [&](World&, const Stream& stream) {
    *status = stream.capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    return cudaSuccess;
  });
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
  const std::shared_ptr<Capture> capture = std::exchange(own_capture, nullptr);
  return stream_call(handle, [&](World& world, Stream& origin) {
    if (!capture || capture->origin != &origin) return world.violate("a capture ended on another thread or stream");
    for (const auto& [stream, member] : capture->members) {
      stream->capture = nullptr;
      if (!capture->members[&origin].clock.covers({stream->id, member.nodes}))
        invalidate(world, *capture, "a stream was forked and never joined");
    }
    return capture->invalidated ? cudaErrorStreamCaptureInvalidated : give_out(world, capture, graph);
  });
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
  return device_call([&](World& world, Device&) { return give_out(world, *world.graphs.at(graph), executable); });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t handle) {
  return stream_call(handle, [&](World& world, Stream& stream) {
    Capture& capture = **world.graphs.at(executable);
    for (auto& [captured, member] : capture.members) {
      if (member.lane == nullptr) (member.lane = &world.add_stream(stream.device))->built_in = true;
      world.make_wait(*member.lane, world.end_of(stream));
    }
    std::vector<Point> points(capture.events);
    for (const auto& [captured, work] : capture.nodes) work(*capture.members[captured].lane, points);
    for (const auto& [captured, member] : capture.members) world.make_wait(stream, world.end_of(*member.lane));
    return cudaSuccess;
  });
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) { return destroy_graph(executable); }
cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return destroy_graph(graph); }
