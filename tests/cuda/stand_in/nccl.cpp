// NCCL's calls, on the current World.
#include <utility>

#include "network.hpp"

namespace stand_in {
namespace {

using State = Communicator::State;

thread_local int group_depth = 0;
thread_local std::shared_ptr<Group> open_group;

ncclResult_t misuse(World& world, std::string what) {
  world.violate(std::move(what));
  return ncclInvalidUsage;
}

template <class Body>
ncclResult_t network_call(Body body) {
  const Call call;
  if (current_world == nullptr || current_world->devices.empty()) return ncclUnhandledCudaError;
  if (!current_world->network) current_world->network = std::make_shared<Network>();
  return body(*current_world);
}

template <class Body>
ncclResult_t comm_call(ncclComm_t handle, Body body) {
  return network_call([&](World& world) {
    for (Communicator& comm : world.network->communicators) {
      if (&comm == reinterpret_cast<Communicator*>(handle) && comm.state != State::gone) return body(world, comm);
    }
    return misuse(world, "a communicator that does not exist, or no longer");
  });
}

template <class Body>
ncclResult_t idle_comm_call(ncclComm_t handle, Body body) {
  return comm_call(handle, [&](World& world, Communicator& comm) {
    return comm.state == State::idle ? body(world, comm) : misuse(world, "a call while NCCL was in progress");
  });
}

bool quiescent(World& world, const Communicator& comm) {
  const Point& last = comm.last_launch;
  while (last.stream != nullptr && last.stream->ended < last.position) {
    if (!world.pull(*last.stream)) return false;
  }
  return true;
}

void queue_on(World& world, Stream& stream, const Group& asked) {
  const auto group = std::make_shared<Group>(asked);
  group->stream = &stream;
  for (Transfer& transfer : group->transfers) {
    transfer.group = group.get();
    asked.comm->line(transfer.verb, transfer.peer).push_back(&transfer);
  }
  world.enqueue(stream, [&world, group](auto& blockers) { return attempt(world, *group, blockers); });
  group->position = stream.issued();
  asked.comm->last_launch = world.end_of(stream);
}

void queue_group(World& world, Communicator& comm) {
  const std::shared_ptr<Group> group = std::exchange(comm.launching, nullptr);
  Stream& stream = *group->stream;
  stream.awaits_nccl = false;
  if (!stream.capture) return queue_on(world, stream, *group);
  stream.capture->add(stream, [&world, group](Stream& lane, auto&) { queue_on(world, lane, *group); });
}

/// Says whether all ranks have come to this rank's last split. If so, it joins its group.
bool end_split(World& world, Communicator& comm) {
  const std::size_t turn = comm.splits.size() - 1;
  const Communicator::Split& own = comm.splits[turn];
  std::map<std::pair<int, int>, Communicator::Split*> alike;
  for (Communicator* member : *comm.clique) {
    if (member->splits.size() <= turn) return false;
    if (member->splits[turn].color == own.color)
      alike[{member->splits[turn].key, member->rank}] = &member->splits[turn];
  }
  if (own.color == NCCL_SPLIT_NOCOLOR) return true;
  Clique*& clique = alike.begin()->second->clique;
  if (clique == nullptr) clique = &world.network->cliques.emplace_back(alike.size());
  const auto rank = static_cast<int>(std::distance(alike.begin(), alike.find({own.key, comm.rank})));
  world.network->communicators.push_back({clique, rank, comm.device, comm.blocking});
  Communicator& group = world.network->communicators.back();
  (*clique)[static_cast<std::size_t>(rank)] = &group;
  *own.result = reinterpret_cast<ncclComm_t>(&group);
  ++world.communicators;
  return true;
}

/// Gives the call in progress a chance to end, and returns the communicator's state.
ncclResult_t progress(World& world, Communicator& comm) {
  if (const ncclResult_t error = world.device(comm.device).network_error; error != ncclSuccess) return error;
  if (comm.state == State::idle || comm.state == State::finalized) return ncclSuccess;
  if (world.one_in(2)) return ncclInProgress;
  if (comm.state == State::joining && std::ranges::count(*comm.clique, nullptr) != 0) return ncclInProgress;
  if (comm.state == State::splitting && !end_split(world, comm)) return ncclInProgress;
  if (comm.state == State::launching) queue_group(world, comm);
  if (comm.state == State::finalizing && !quiescent(world, comm)) return ncclInProgress;  // It awaits no other rank.
  comm.state = comm.state == State::finalizing ? State::finalized : State::idle;
  return ncclSuccess;
}

ncclResult_t begin(World& world, Communicator& comm, State state) {
  comm.state = state;
  ncclResult_t result = progress(world, comm);
  for (; comm.blocking && result == ncclInProgress; result = progress(world, comm)) world.let_others_run();
  return result;
}

ncclResult_t end_group(World& world) {
  if (!open_group) return ncclSuccess;
  Communicator& comm = *open_group->comm;
  if (comm.state != State::idle) {
    open_group = nullptr;
    return misuse(world, "a communicator was used by two threads at once");
  }
  comm.launching = std::exchange(open_group, nullptr);
  comm.launching->stream->awaits_nccl = true;
  return begin(world, comm, State::launching);
}

ncclResult_t add(Verb verb, const void* from, void* to, std::size_t count, ncclDataType_t type, int peer,
                 ncclComm_t handle, cudaStream_t stream_handle) {
  return idle_comm_call(handle, [&](World& world, Communicator& comm) {
    Stream* stream = world.usable_stream(stream_handle);
    if (stream == nullptr || stream->device != comm.device) return misuse(world, "NCCL was given a bad stream");
    const std::size_t bytes = count * (type == ncclFloat32 ? sizeof(float) : 1);
    Transfer transfer{verb, static_cast<const std::byte*>(from), static_cast<std::byte*>(to), bytes, type, peer};
    const bool collective = verb == Verb::all_gather || verb == Verb::reduce_scatter;
    if (!collective && (peer < 0 || peer >= comm.size())) return misuse(world, "NCCL was given a bad peer");
    if (bytes == 0) return ncclSuccess;
    for (const void* buffer : {from, static_cast<const void*>(to)}) {
      if (buffer != nullptr && world.find(buffer, bytes) == nullptr)
        return misuse(world, "NCCL was given a bad buffer");
    }
    if (collective) {
      const std::byte* whole = verb == Verb::all_gather ? transfer.to : transfer.from;
      const std::byte* part = verb == Verb::all_gather ? transfer.from : transfer.to;
      const bool overlap = part + bytes > whole && part < whole + bytes * comm.clique->size();
      if (overlap && part != whole + bytes * static_cast<std::size_t>(comm.rank)) {
        return misuse(world, "a collective's buffers overlap, but not in place");
      }
    }
    Counters& counters = world.device(comm.device).counters;
    const bool large = bytes > 4096;
    if (!comm.connections.contains({verb, peer, large})) {
      if (world.config.connection_bytes > world.config.device_bytes - counters.device_bytes) {
        return ncclUnhandledCudaError;
      }
      comm.connections.emplace(verb, peer, large);
      counters.device_bytes += world.config.connection_bytes;
      ++counters.connections;
    }
    if (!open_group) open_group = std::make_shared<Group>(Group{&comm, stream, {}});
    if (open_group->comm != &comm || open_group->stream != stream) return misuse(world, "a group of mixed streams");
    open_group->transfers.push_back(transfer);
    ++(collective ? counters.collectives : counters.transfers);
    counters.bytes_sent[comm.size()] += verb == Verb::send ? bytes : 0;
    return group_depth == 0 ? end_group(world) : ncclSuccess;
  });
}

ncclResult_t answer(ncclComm_t handle, int* out, int (*question)(const Communicator&)) {
  return idle_comm_call(handle, [&](World&, const Communicator& comm) {
    *out = question(comm);
    return ncclSuccess;
  });
}

void retire(World& world, Communicator& comm) {
  if (comm.launching) comm.launching->stream->awaits_nccl = false;
  comm.state = State::gone;
  comm.lines.clear();
  world.device(comm.device).counters.device_bytes -= comm.connections.size() * world.config.connection_bytes;
  --world.communicators;
}

}  // namespace
}  // namespace stand_in

using namespace stand_in;

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError ? "a remote process exited" : "an error of the stand-in";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  return network_call([&](World& world) {
    const std::size_t number = world.network->cliques.size() + 1;
    world.network->cliques.emplace_back();
    *id = {};
    std::memcpy(id->internal, &number, sizeof number);
    return ncclSuccess;
  });
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* handle, int ranks, ncclUniqueId id, int rank, ncclConfig_t* config) {
  return network_call([&](World& world) {
    std::size_t number = 0;
    std::memcpy(&number, id.internal, sizeof number);
    if (number == 0 || number > world.network->cliques.size()) return misuse(world, "an unknown NCCL id");
    Clique& clique = world.network->cliques[number - 1];
    if (clique.empty()) clique.resize(static_cast<std::size_t>(ranks));
    if (std::ssize(clique) != ranks || rank < 0 || rank >= ranks) return misuse(world, "a bad rank or size");
    for (const Communicator* member : clique) {
      if (member != nullptr && (member->device == current_device || member->rank == rank)) return ncclInvalidUsage;
    }
    world.network->communicators.push_back({&clique, rank, current_device, config->blocking != 0});
    Communicator& comm = world.network->communicators.back();
    clique[static_cast<std::size_t>(rank)] = &comm;
    *handle = reinterpret_cast<ncclComm_t>(&comm);
    ++world.communicators;
    return begin(world, comm, State::joining);
  });
}

ncclResult_t ncclCommSplit(ncclComm_t handle, int color, int key, ncclComm_t* group, ncclConfig_t*) {
  return idle_comm_call(handle, [&](World& world, Communicator& comm) {
    *group = nullptr;
    comm.splits.push_back({color, key, group});
    const ncclResult_t result = begin(world, comm, State::splitting);
    return result == ncclInProgress && world.one_in(2) ? ncclSuccess : result;  // NCCL too may say so early
  });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t* state) {
  return comm_call(handle, [&](World& world, Communicator& comm) {
    *state = progress(world, comm);
    return ncclSuccess;
  });
}

ncclResult_t ncclCommCount(ncclComm_t handle, int* ranks) {
  return answer(handle, ranks, [](const Communicator& comm) { return comm.size(); });
}

ncclResult_t ncclCommUserRank(ncclComm_t handle, int* rank) {
  return answer(handle, rank, [](const Communicator& comm) { return comm.rank; });
}

ncclResult_t ncclCommCuDevice(ncclComm_t handle, int* device) {
  return answer(handle, device, [](const Communicator& comm) { return comm.device; });
}

ncclResult_t ncclCommFinalize(ncclComm_t handle) {
  return idle_comm_call(handle, [](World& world, Communicator& comm) { return begin(world, comm, State::finalizing); });
}

ncclResult_t ncclCommDestroy(ncclComm_t handle) {
  return comm_call(handle, [](World& world, Communicator& comm) {
    if (comm.state != State::finalized) world.violate("a communicator was destroyed before it was finalized");
    world.await_all_kernels(comm.device);
    retire(world, comm);
    return ncclSuccess;
  });
}

ncclResult_t ncclCommAbort(ncclComm_t handle) {
  std::function<void()> clean_up;
  const ncclResult_t result = comm_call(handle, [&](World& world, Communicator& comm) {
    ++world.device(comm.device).counters.aborts;
    retire(world, comm);
    world.await_all_kernels(comm.device);
    clean_up = world.while_aborting;
    return ncclSuccess;
  });
  if (clean_up) clean_up();
  return result;
}

ncclResult_t ncclGroupStart() {
  ++group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  return network_call([](World& world) {
    if (group_depth == 0) return misuse(world, "a group ended that had not started");
    return --group_depth == 0 ? end_group(world) : ncclSuccess;
  });
}

ncclResult_t ncclSend(const void* from, std::size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add(Verb::send, from, nullptr, count, type, peer, comm, stream);
}

ncclResult_t ncclRecv(void* to, std::size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add(Verb::receive, nullptr, to, count, type, peer, comm, stream);
}

ncclResult_t ncclAllGather(const void* from, void* to, std::size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  return add(Verb::all_gather, from, to, count, type, -1, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* from, void* to, std::size_t count, ncclDataType_t type, ncclRedOp_t,
                               ncclComm_t comm, cudaStream_t stream) {
  if (type == ncclFloat32) return add(Verb::reduce_scatter, from, to, count, type, -1, comm, stream);
  return network_call([](World& world) { return misuse(world, "a sum that is not in fp32"); });
}
