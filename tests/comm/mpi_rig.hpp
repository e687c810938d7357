#pragma once

#include <zerocore/mpi.hpp>

#include "comm/mpi_world.hpp"
#include "comm/scenarios.hpp"
#include "support/rig_of.hpp"

namespace harness {

struct AskingHost : zc::HostDevice {
  int rank;
  decltype(Setup::may_allocate) may_allocate;

  [[nodiscard]] void* allocate(zc::Memory memory, std::int64_t bytes) const {
    return !may_allocate || may_allocate(rank, bytes) ? HostDevice::allocate(memory, bytes) : nullptr;
  }
};

// A communicator moves only bytes, so one composition is enough.
using OnMpi = PoliciesWith<zc::Device<AskingHost>, zc::Comm<zc::MpiComm>>;

inline const Composition& mpi_composition() {
  static const Composition composition{{.ties_away = true}, "the defaults, on MPI"};
  return composition;
}

inline MakeRig maker(MPI_Comm comm) {
  return [ranks = zc::MpiComm(comm)](const Description& model, const Setup& setup) {
    return std::make_unique<RigOf<OnMpi>>(mpi_composition(), model, setup,
                                          AskingHost{{}, ranks.rank(), setup.may_allocate}, ranks);
  };
}

}  // namespace harness
