// The threads that give NCCL its deadline, among the other things that a process may be doing.
#include <atomic>
#include <latch>
#include <thread>

#include <zerocore/nccl.hpp>

#include "cuda/model_stream.hpp"
#include "cuda/workloads.hpp"

namespace gpus {
namespace {

/// Rank 0 queues a receive that rank 1 never answers, and then does `meanwhile`.
void with_a_hung_transfer(zc::Seconds timeout,
                          const std::function<void(zc::NcclComm::Transfer&, cudaStream_t)>& meanwhile) {
  std::latch connected(2), done(2);
  launch(2, [&](zc::ThreadComm host) {
    ModelStream stream;
    zc::NcclComm comm(host);
    connected.arrive_and_wait();
    comm.connect({timeout, zc::DeviceQueue{host.rank(), stream.get()}});
    if (host.rank() == 0) {
      auto* const data = static_cast<std::byte*>(const_cast<void*>(stream.place(std::array<std::byte, 1>{})));
      zc::NcclComm::Transfer transfer = comm.start({zc::Memory::device, {}, {{1, data, 1}}});
      meanwhile(transfer, stream.get());
      transfer.cancel();
    }
    done.arrive_and_wait();
  });
}

constexpr zc::Seconds short_timeout{0.5}, long_timeout{60};

TEST_CASE("the deadline is kept while every CUDA call blocks behind the hung transfer") {
  stand_in::Machine machine;
  with_a_hung_transfer(short_timeout, [&](zc::NcclComm::Transfer& transfer, cudaStream_t stream) {
    machine.load_a_kernel(0);
    CHECK(cudaStreamSynchronize(stream) == cudaSuccess);
    harness::check_throws<zc::CommError>([&] { static_cast<void>(transfer.awaited()); }, {"timed out"});
  });
}

TEST_CASE("a rank hears of a timeout while the abort is still going on") {
  stand_in::Machine machine;
  std::atomic<bool> heard = false, heard_in_time = false;
  machine.while_aborting([&] {
    if (zc::detail::poll_until(zc::Seconds(10), [&] { return heard.load(); })) heard_in_time = true;
  });
  with_a_hung_transfer(short_timeout, [&](zc::NcclComm::Transfer& transfer, cudaStream_t stream) {
    CHECK(cudaStreamSynchronize(stream) == cudaSuccess);
    harness::check_throws<zc::CommError>([&] { static_cast<void>(transfer.awaited()); }, {"timed out"});
    CHECK(!heard_in_time.exchange(false));
    heard = true;
    CHECK(zc::detail::poll_until(zc::Seconds(10), [&] { return heard_in_time.load(); }));
  });
}

TEST_CASE("watching a transfer does not break the user's graph capture") {
  stand_in::Machine machine;
  with_a_hung_transfer(long_timeout, [&](zc::NcclComm::Transfer& transfer, cudaStream_t) {
    CHECK(machine.capture_survives([] { std::this_thread::sleep_for(std::chrono::milliseconds(200)); }));
    CHECK(!transfer.awaited());
  });
}

TEST_CASE("the stand-in's capture is broken by another thread's query") {
  stand_in::Machine machine;
  const zc::detail::CudaEvent event = zc::detail::make_event();
  CHECK(!machine.capture_survives([&] { std::thread([&] { cudaEventQuery(event.get()); }).join(); }));
}

TEST_CASE("an optimizer that was only listened to is shut down in order, and not aborted") {
  const stand_in::Machine machine({.devices = 2});
  const harness::Composition gpu = composition({});
  gpu.launch(2, [&](const zc::ThreadComm& comm) {
    const auto idle = gpu.make(gpu, tower(1, 300), {2, {.stage = 3}}, comm);
    const auto busy = gpu.make(gpu, tower(1, 300), {2, {.stage = 3}}, comm);
    if (comm.rank() == 1) std::this_thread::sleep_for(std::chrono::milliseconds(50));
    busy->barrier();
  });
  CHECK(machine.counters(0).aborts == 0);
}

}  // namespace
}  // namespace gpus
