#pragma once

#include <zerocore/mpi.hpp>

#include "comm/mpi_world.hpp"
#include "comm/scenarios.hpp"
#include "support/runtime_rig.hpp"

namespace harness {

// A communicator moves only bytes, so one composition is enough.
inline const Composition& mpi_composition() {
  static const Composition composition{{.ties_away = true}, "the defaults, on MPI"};
  return composition;
}

inline MakeRig maker(MPI_Comm comm) {
  return [ranks = zc::MpiComm(comm)](const Description& model, const Setup& setup) {
    return std::make_unique<RuntimeRig>(mpi_composition(), zc::Config{}, model, setup, ranks);
  };
}

}  // namespace harness
