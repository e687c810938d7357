#include "comm/mpi_rig.hpp"
#include "comm/processes.hpp"

std::vector<harness::Composition> harness::compositions_on_processes() {
  Composition composition = mpi_composition();
  composition.make = [](const Composition&, const Description& model, const Setup& setup, const zc::ThreadComm&) {
    return maker(MPI_COMM_WORLD)(model, setup);
  };
  return {composition};
}
