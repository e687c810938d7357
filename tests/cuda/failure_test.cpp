// GPUs and networks that fail, and the misuse of either.
#include <latch>
#include <thread>

#include <zerocore/nccl.hpp>

#include "cuda/model_stream.hpp"
#include "cuda/workloads.hpp"

namespace gpus {
namespace {

using harness::check_throws;
using harness::Rig;

harness::Setup impatient(int ranks) {
  harness::Setup setup{ranks, {.stage = 3}};
  setup.options.timeout = zc::Seconds(0.5);
  return setup;
}

/// Trains until something throws, and returns each rank's message. `sabotage` strikes after the first step.
std::vector<std::string> errors_after(const harness::Setup& setup, const std::function<void()>& sabotage) {
  std::vector<std::string> errors(static_cast<std::size_t>(setup.ranks));
  harness::run(composition({}), tower(2, 1000), setup, [&](Rig& rig) {
    try {
      for (int step = 0; step < 3; ++step) {
        static_cast<void>(rig.weights(0));  // the model's own wait, which only the watchdog can end
        quiet_pass(rig);
        rig.step();
        if (step == 0 && rig.rank() == 1) sabotage();
      }
    } catch (const zc::Error& error) {
      errors[static_cast<std::size_t>(rig.rank())] = error.what();
    }
  });
  return errors;
}

bool any_holds(const std::vector<std::string>& messages, const char* words) {
  return std::ranges::any_of(messages,
                             [&](const std::string& message) { return message.find(words) != std::string::npos; });
}

TEST_CASE("a GPU that never joins a transfer ends every rank with an error, even one that waits on its own stream") {
  stand_in::Machine machine;
  const auto errors = errors_after(impatient(3), [&] { machine.cut_off(1); });
  CHECK(std::ranges::count(errors, "") == 0);
  CHECK(any_holds(errors, "timed out"));
  for (int device = 0; device < 3; ++device) CHECK(machine.counters(device).aborts == 1);
}

TEST_CASE("an error of the network or of a GPU ends every rank, and is named") {
  stand_in::Machine machine;
  std::vector<std::string> errors;
  SUBCASE("the network") {
    errors = errors_after(impatient(3), [&] { machine.break_network(1, ncclRemoteError); });
    CHECK(any_holds({errors[1]}, "a remote process exited"));
  }
  SUBCASE("a GPU") {
    errors = errors_after(impatient(3), [&] { machine.break_device(1, cudaErrorECCUncorrectable); });
    CHECK(any_holds({errors[1]}, "ECC"));
  }
  CHECK(std::ranges::count(errors, "") == 0);
}

TEST_CASE("ranks that leave normally finalize NCCL, and abort nothing") {
  const stand_in::Machine machine;
  CHECK(errors_after({3, {.stage = 3}}, [] {}) == std::vector<std::string>(3));
  for (int device = 0; device < 3; ++device) CHECK(machine.counters(device).aborts == 0);
}

TEST_CASE("with no driver, or two ranks on one GPU, construction says so") {
  const harness::Composition gpu = composition({});
  const auto construct = [&](int ranks) {
    zc::run_on_threads(ranks, [&](zc::ThreadComm comm) {
      try {
        gpu.make(gpu, tower(1, 1), impatient(ranks), comm);
      } catch (const zc::CommError& error) {
        if (!any_holds({error.what()}, "timed out")) throw;  // the other rank's, which follows from it
      }
    });
  };
  check_throws<zc::Error>([&] { construct(1); }, {"no usable NVIDIA GPU"});
  const stand_in::Machine machine;
  check_throws<zc::CommError>([&] { construct(2); }, {"a GPU of its own"});
}

TEST_CASE("whichever allocation of device or pinned memory fails, nothing leaks and no step is half applied") {
  for (const Placement placement : {Placement::cuda, Placement::automatic}) {
    for (int successes = 0;; ++successes) {
      stand_in::Machine machine;
      machine.fail_allocation(2 + successes);  // the first two are the model's
      try {
        harness::run_twins(composition({placement}), tower(2, 200), {1, {.stage = 3}}, [](harness::Twin& twin) {
          for (int step = 0; step < 2; ++step) {
            twin.pass();
            twin.step();
          }
        });
      } catch (const zc::OutOfMemory& error) {
        CHECK(any_holds({error.what()}, "could not allocate"));
        continue;
      }
      if (machine.counters().allocations <= 2 + static_cast<std::size_t>(successes)) break;
    }
  }
}

TEST_CASE("a gradient in the host's memory is refused before it can kill the context") {
  harness::run(composition({}), tower(1, 8), {}, [](Rig& rig) {
    const auto pass = rig.begin_pass();
    const auto gradients = pass.open(0);
    check_throws([&] { gradients.handle->add(zc::ParamId(0), std::vector<zc::bf16>(8)); }, {"'p0'", "GPU"});
    gradients.give(0, harness::Values(8, 1));
    gradients.commit();
    pass.finish();
    CHECK(rig.step().applied());
  });
}

TEST_CASE("calls may come from a thread on another device, which stays its current one") {
  harness::run_twins(composition({Placement::restless}), tower(2, 300), {2, {.stage = 3}}, [](harness::Twin& twin) {
    std::thread([&] {
      cudaSetDevice(1 - twin.rig.rank());
      twin.pass();
      twin.step();
      CHECK(zc::detail::current_cuda_device() == 1 - twin.rig.rank());
    }).join();
  });
}

TEST_CASE("NcclComm takes over the user's communicator, if its ranks are the host's") {
  const stand_in::Machine machine;
  ncclUniqueId id;
  ncclGetUniqueId(&id);
  launch(2, [&](zc::ThreadComm host) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclComm_t own = nullptr;
    REQUIRE(ncclCommInitRankConfig(&own, 2, id, host.rank(), &config) == ncclSuccess);
    check_throws([&] { zc::NcclComm(own, zc::SingleRank()); }, {"of 2 in the NCCL communicator", "of 1 in the host's"});

    ModelStream stream;
    zc::NcclComm comm(own, host);
    comm.connect({zc::Seconds(60), zc::DeviceQueue{host.rank(), stream.get()}});
    std::array<std::byte, 2> bytes{std::byte(10 + host.rank())};
    auto* const data = static_cast<std::byte*>(const_cast<void*>(stream.place(bytes)));
    const int peer = 1 - host.rank();
    CHECK(!comm.start({zc::Memory::device, {{peer, data, 1}}, {{peer, data + 1, 1}}}).awaited());
    stream.download(bytes, data);
    CHECK(bytes[1] == std::byte(10 + peer));
  });
  CHECK(machine.counters().aborts == 0);
}

TEST_CASE("NcclComm takes over a communicator that is still initialising, and checks its ranks once it is ready") {
  for (const bool swapped : {false, true}) {
    const stand_in::Machine machine;
    ncclUniqueId id;
    ncclGetUniqueId(&id);
    std::latch adopted(1);
    launch(2, [&](zc::ThreadComm host) {
      if (host.rank() == 1) adopted.wait();
      ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
      config.blocking = 0;
      ncclComm_t own = nullptr;
      const ncclResult_t state = ncclCommInitRankConfig(&own, 2, id, swapped ? 1 - host.rank() : host.rank(), &config);
      if (host.rank() == 1 && swapped) {
        zc::ThreadComm(host).connect({zc::Seconds(60)});
        return void(ncclCommAbort(own));
      }
      zc::NcclComm comm(own, host);
      if (host.rank() == 0) {
        CHECK(state == ncclInProgress);
        adopted.count_down();
      }
      const ModelStream stream;
      const auto connect = [&] { comm.connect({zc::Seconds(60), zc::DeviceQueue{host.rank(), stream.get()}}); };
      swapped ? check_throws(connect, {"rank 1 of 2 in the NCCL communicator", "rank 0 of 2"}) : connect();
    });
    CHECK(machine.counters().aborts == (swapped ? 1 : 0));
  }
}

}  // namespace
}  // namespace gpus
