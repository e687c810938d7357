// NCCL refuses two ranks of one host on one GPU. So each process poses as a host of its own, and they meet over
// loopback.
#include <cstdlib>
#include <string>

#include <zerocore/mpi.hpp>

#include "comm/processes.hpp"
#include "cuda/gpus.hpp"

namespace harness {

std::vector<Composition> compositions_on_processes() {
  setenv("NCCL_HOSTID", ("rank-" + std::to_string(zc::MpiComm().rank())).c_str(), 1);
  setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  setenv("NCCL_NET", "Socket", 1);
  using gpus::Placement;
  std::vector<Composition> all;
  for (gpus::Choice choice : {gpus::Choice{Placement::cuda}, gpus::Choice{Placement::cpu},
                              gpus::Choice{.placement = Placement::restless, .reduce_scatter = true}}) {
    choice.connect = [](const zc::NcclComm::Options& options) { return zc::NcclComm(zc::MpiComm(), options); };
    all.push_back(gpus::composition(choice));
  }
  return all;
}

}  // namespace harness
