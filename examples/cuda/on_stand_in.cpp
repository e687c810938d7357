// cuda_on_stand_in RANKS [FLAG...]: the same training with no GPU, on the tests' stand-in for CUDA and NCCL. That lives
// in one process, so the ranks are threads, and it checks every access, so the model is tiny.
#include <barrier>
#include <iostream>
#include <numeric>
#include <string>
#include <vector>

#include "cuda/train.cuh"
#include "machine.hpp"

int main(int argc, char** argv) {
  try {
    const int ranks = std::stoi(argc > 1 ? argv[1] : "");
    const example::Flags flags = example::parse_flags(argc - 1, argv + 1);
    const mlp::Run small{{.context = 3, .width = 24, .hidden = 48, .blocks = 2, .batch = 96}, 400, 1e-2};
    const stand_in::Machine machine({.devices = ranks});
    std::vector<double> values(static_cast<std::size_t>(ranks));
    double mean = 0;
    std::barrier all_given(ranks, [&]() noexcept { mean = std::reduce(values.begin(), values.end()) / ranks; });
    zerocore::run_on_threads(ranks, [&](const zerocore::ThreadComm& comm) {
      try {
        mlp::train({comm.rank(), ranks}, flags, small, zerocore::NcclComm(comm), [&](double value) {
          values[static_cast<std::size_t>(comm.rank())] = value;
          all_given.arrive_and_wait();
          return mean;
        });
      } catch (...) {
        all_given.arrive_and_drop();
        throw;
      }
    });
  } catch (const std::exception& error) {
    std::cerr << "error: " << example::printable(error.what()) << '\n';
    return 1;
  }
}
