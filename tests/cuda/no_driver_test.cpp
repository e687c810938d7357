// Runs on the real CUDA runtime, with every GPU hidden. It also shows that g++ can compile NcclComm.
#include <zerocore/nccl.hpp>
#include <zerocore/nvtx.hpp>
#include <zerocore/testing/check_observer.hpp>

#include "cuda/gpus.hpp"
#include "engine/fixtures.hpp"

TEST_CASE("with no GPU, construction throws a plain message") {
  const harness::Composition composition = gpus::composition({});
  zc::run_on_threads(1, [&](zc::ThreadComm comm) {
    CHECK(zc::NcclComm(comm).size() == 1);
    harness::check_throws<zc::Error>([&] { composition.make(composition, harness::sized_model({1}), {}, comm); },
                                     {"no usable NVIDIA GPU", "HostDevice"});
  });
}

TEST_CASE("NVTX ranges need neither a GPU nor a profiler") {
  CHECK_NOTHROW(zc::testing::check_observer(zc::NvtxRanges()));
}
