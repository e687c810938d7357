// The CUDA tests mean something only if the stand-in catches wrong programs and lets right ones through.
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmath>
#include <csignal>
#include <set>

#include "raw_gpu.hpp"
#include "support/doctest.hpp"

namespace {

/// Zeroes device memory on one stream and reads it back on another.
float zero_then_read(RawGpu& rig, bool ordered) {
  cudaMemsetAsync(rig.device, 0, sizeof(float), rig.first);
  cudaEventRecord(rig.event, rig.first);
  if (ordered) cudaStreamWaitEvent(rig.second, rig.event, 0);
  return rig.download(rig.second);
}

TEST_CASE("the stand-in runs streams in a seeded order, and reports a race whichever order that is") {
  std::set<bool> saw_poison;
  for (std::uint64_t seed = 0; seed < 32; ++seed) {
    stand_in::Machine machine({.seed = seed});
    CHECK(zero_then_read(*std::make_unique<RawGpu>(), true) == 0);
    CHECK(machine.take_violations().empty());
    saw_poison.insert(std::isnan(zero_then_read(*std::make_unique<RawGpu>(), false)));
    CHECK(violated(machine, "race"));
  }
  CHECK(saw_poison.size() == 2);
}

TEST_CASE("a stand-in wait captures the event's latest record, and an unrecorded event orders nothing") {
  stand_in::Machine machine;
  {
    RawGpu rig;
    CHECK(cudaEventQuery(rig.event) == cudaSuccess);
    SUBCASE("recorded too early") { cudaEventRecord(rig.event, rig.first); }
    SUBCASE("never recorded") {}
    cudaMemsetAsync(rig.device, 0, sizeof(float), rig.first);
    cudaStreamWaitEvent(rig.second, rig.event, 0);
    cudaEventRecord(rig.event, rig.first);
    rig.download(rig.second);
  }
  CHECK(violated(machine, "race"));
}

TEST_CASE("work that the host has seen end is ordered before later work, and counts as one host wait") {
  stand_in::Machine machine({.schedule = stand_in::Schedule::stubborn});
  RawGpu rig;
  cudaMemsetAsync(rig.device, 0, sizeof(float), rig.first);
  cudaEventRecord(rig.event, rig.first);
  CHECK(cudaEventQuery(rig.event) == cudaErrorNotReady);
  CHECK(machine.counters().host_waits == 0);
  while (cudaEventQuery(rig.event) == cudaErrorNotReady) continue;
  CHECK(machine.counters().host_waits == 1);
  CHECK(rig.download(rig.second) == 0);
}

TEST_CASE("a stand-in copy reads its pinned source when it runs, not when it is queued") {
  stand_in::Machine machine({.schedule = stand_in::Schedule::stubborn});
  RawGpu rig;
  rig.pinned[1] = 1;
  cudaMemcpyAsync(rig.device, rig.pinned + 1, sizeof(float), cudaMemcpyHostToDevice, rig.first);
  rig.pinned[1] = 2;
  CHECK(rig.download(rig.first) == 2);
}

TEST_CASE("a stand-in graph runs nothing until it is launched, and only its captured waits order it") {
  for (const bool ordered : {true, false}) {
    stand_in::Machine machine;
    RawGpu rig;
    const auto order = [&](cudaStream_t earlier, cudaStream_t later) {
      cudaEventRecord(rig.event, earlier);
      cudaStreamWaitEvent(later, rig.event, 0);
    };
    rig.upload({5});
    cudaStreamBeginCapture(rig.first, cudaStreamCaptureModeThreadLocal);
    order(rig.first, rig.second);
    cudaMemsetAsync(rig.device, 0, sizeof(float), rig.first);
    if (ordered) order(rig.first, rig.second);
    cudaMemcpyAsync(rig.device + 1, rig.device, sizeof(float), cudaMemcpyDefault, rig.second);
    order(rig.second, rig.first);
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    REQUIRE(cudaStreamEndCapture(rig.first, &graph) == cudaSuccess);
    cudaGraphInstantiateWithFlags(&executable, graph, 0);
    CHECK(rig.download(rig.first) == 5);
    cudaGraphLaunch(executable, rig.first);
    const float copied = rig.download(rig.first, 1);
    CHECK((ordered ? copied == 0 : violated(machine, "race")));
    cudaGraphDestroy(graph);
    cudaGraphExecDestroy(executable);
  }
}

TEST_CASE("the stand-in refuses what CUDA forbids during a capture") {
  stand_in::Machine machine;
  RawGpu rig;
  cudaEventRecord(rig.event, rig.second);
  cudaStreamBeginCapture(rig.first, cudaStreamCaptureModeThreadLocal);
  void* memory = nullptr;
  SUBCASE("a wait") { cudaStreamSynchronize(rig.first); }
  SUBCASE("a query") { cudaEventQuery(rig.event); }
  SUBCASE("an allocation") { cudaMalloc(&memory, 8); }
  SUBCASE("an event from outside") { cudaStreamWaitEvent(rig.first, rig.event, 0); }
  SUBCASE("a stream that is never joined") {
    cudaEventRecord(rig.event, rig.first);
    cudaStreamWaitEvent(rig.second, rig.event, 0);
    cudaMemsetAsync(rig.device, 0, 4, rig.second);
  }
  cudaGraph_t graph = nullptr;
  CHECK(cudaStreamEndCapture(rig.first, &graph) == cudaErrorStreamCaptureInvalidated);
  CHECK(violated(machine, "during a capture"));
  cudaGetLastError();
}

TEST_CASE("the stand-in's device memory faults when the host touches it") {
  stand_in::Machine machine;
  RawGpu rig;
  zero_then_read(rig, true);
  const pid_t child = fork();
  if (child == 0) {
    const rlimit no_core{};
    setrlimit(RLIMIT_CORE, &no_core);
    std::signal(SIGSEGV, SIG_DFL);
    _exit(static_cast<int>(*static_cast<volatile float*>(rig.device)));
  }
  int status = 0;
  waitpid(child, &status, 0);
  CHECK(WIFSIGNALED(status));
}

TEST_CASE("the stand-in's memory is finite, overstated, and a failure lingers until it is cleared") {
  stand_in::Machine machine({.device_bytes = 1000, .phantom_bytes = 24});
  std::size_t free = 0, total = 0;
  cudaMemGetInfo(&free, &total);
  CHECK(free == 1024);
  void* memory = nullptr;
  CHECK(cudaMalloc(&memory, 1001) == cudaErrorMemoryAllocation);
  CHECK(stand_in::launch(nullptr, [] {}) == cudaErrorMemoryAllocation);
  CHECK(cudaMalloc(&memory, 1000) == cudaSuccess);
  cudaFree(memory);
}

TEST_CASE("the stand-in reports bad buffers") {
  stand_in::Machine machine;
  const char* expected = "outside";
  {
    RawGpu rig;
    float pageable = 0;
    const auto kernel_reads = [&](const void* address, std::size_t bytes) {
      stand_in::launch(rig.first, [=] { stand_in::touch(address, bytes, bytes, stand_in::Access::read); });
      cudaStreamSynchronize(rig.first);
    };
    SUBCASE("an overrun") { cudaMemsetAsync(rig.device, 0, RawGpu::bytes + 1, rig.first); }
    SUBCASE("pageable memory in a kernel") { kernel_reads(&pageable, 4); }
    SUBCASE("a misaligned pack") {
      kernel_reads(rig.device + 1, 16);
      expected = "misaligned";
    }
    SUBCASE("a copy in the wrong direction") {
      cudaMemcpyAsync(rig.device, rig.pinned, 4, cudaMemcpyDeviceToHost, rig.first);
      expected = "direction";
    }
    SUBCASE("another device's stream") {
      cudaSetDevice(1);
      stand_in::launch(rig.first, [] {});
      cudaSetDevice(0);
      cudaGetLastError();
      expected = "current device";
    }
    SUBCASE("a free that does not wait") {
      cudaMemsetAsync(rig.device, 0, 4, rig.first);
      cudaFree(std::exchange(rig.device, nullptr));
      expected = "";
    }
  }
  CHECK(violated(machine, expected));
  cudaGetLastError();
}

}  // namespace
