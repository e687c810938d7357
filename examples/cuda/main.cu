// Trains a small byte-level language model with cuBLAS, on a GPU for each MPI rank. examples/run cuda starts it.
#include <zerocore/mpi.hpp>

#include "cuda/train.cuh"

int main(int argc, char** argv) {
  return example::run_job([&](const example::Job& job) {
    mlp::train(job, example::parse_flags(argc, argv), {}, zerocore::NcclComm(zerocore::MpiComm(MPI_COMM_WORLD)),
               [&](double value) { return job.mean(value); });
  });
}
