// How the stand-in's NCCL matches the ranks' calls and moves their data.
#pragma once

#include <cstring>
#include <set>
#include <tuple>

#include "world.hpp"

namespace stand_in {

enum class Verb { send, receive, all_gather, reduce_scatter };

struct Communicator;
struct Group;

/// One call of ncclSend, ncclRecv or a collective.
struct Transfer {
  Verb verb;
  const std::byte* from;
  std::byte* to;
  std::size_t bytes;  ///< For a collective, of one rank's part.
  ncclDataType_t type;
  int peer = -1;
  Group* group = nullptr;
  bool done = false;

  [[nodiscard]] bool collective() const { return peer < 0; }
};

/// The transfers that run as one operation of a stream.
struct Group {
  Communicator* comm = nullptr;
  Stream* stream = nullptr;
  std::deque<Transfer> transfers;
  std::uint64_t position = 0;  ///< In its stream, once it is queued.
};

/// The ranks that share one unique id.
using Clique = std::vector<Communicator*>;

struct Communicator {
  enum class State { joining, splitting, idle, launching, finalizing, finalized, gone };

  Clique* clique;
  int rank, device;
  bool blocking;
  State state = State::joining;
  std::shared_ptr<Group> launching{};
  Point last_launch{};
  /// Transfers that are not done, oldest first, by verb and peer. All collectives share one line.
  std::map<std::pair<Verb, int>, std::deque<Transfer*>> lines{};

  std::set<std::tuple<Verb, int, bool>> connections{};  ///< By peer, and whether it is for large transfers.

  struct Split {
    int color, key;
    ncclComm_t* result;
    Clique* clique = nullptr;  ///< Only the member with the lowest key has it.
  };
  std::deque<Split> splits{};

  std::deque<Transfer*>& line(Verb verb, int peer) { return lines[{peer < 0 ? Verb::all_gather : verb, peer}]; }
  [[nodiscard]] Communicator& member(int index) const { return *(*clique)[static_cast<std::size_t>(index)]; }
  [[nodiscard]] int size() const { return static_cast<int>(clique->size()); }
};

struct Network {
  std::deque<Clique> cliques;
  std::deque<Communicator> communicators;
};

/// The calls that make up the oldest transfer in a line: its send and its receive, or every rank's collective.
/// Empty unless all of them are at the heads of their streams.
inline std::vector<Transfer*> parties(World& world, const Transfer& transfer, std::vector<Stream*>& blockers) {
  Communicator& comm = *transfer.group->comm;
  std::vector<Transfer*> found;
  bool complete = true;
  const auto add = [&](Communicator& member, Verb verb, int peer) {
    const auto& line = member.line(verb, peer);
    const Group* group = line.empty() || world.device(member.device).cut_off ? nullptr : line.front()->group;
    if (group != nullptr && group->position == group->stream->ended + 1) return found.push_back(line.front());
    if (group != nullptr) blockers.push_back(group->stream);
    complete = false;
  };
  if (transfer.collective()) {
    for (Communicator* member : *comm.clique) add(*member, transfer.verb, -1);
  } else {
    const int sender = transfer.verb == Verb::send ? comm.rank : transfer.peer;
    const int receiver = transfer.verb == Verb::send ? transfer.peer : comm.rank;
    add(comm.member(sender), Verb::send, receiver);
    add(comm.member(receiver), Verb::receive, sender);
  }
  return complete ? found : std::vector<Transfer*>{};
}

inline void carry_out(World& world, const std::vector<Transfer*>& calls) {
  const Transfer& first = *calls.front();
  const std::size_t part = first.bytes, whole = part * calls.size();
  bool valid = true;
  for (Transfer* call : calls) {
    call->done = true;
    call->group->comm->line(call->verb, call->peer).pop_front();
    if (call->bytes != part || call->type != first.type || (first.collective() && call->verb != first.verb)) {
      world.violate("mismatched NCCL calls, of " + std::to_string(part) + " and " + std::to_string(call->bytes) +
                    " bytes");
      valid = false;
    }
    Stream& stream = *call->group->stream;
    const std::size_t read = call->verb == Verb::reduce_scatter ? whole : part;
    const std::size_t written = call->verb == Verb::all_gather ? whole : part;
    valid = valid && (call->from == nullptr || world.access(stream, call->from, read, Access::read, "NCCL"));
    valid = valid && (call->to == nullptr || world.access(stream, call->to, written, Access::write, "NCCL"));
  }
  if (!valid) return;
  if (!first.collective()) return void(std::memmove(calls[1]->to, first.from, part));

  for (std::size_t rank = 0; rank < calls.size(); ++rank) {
    if (first.verb == Verb::all_gather) {
      for (Transfer* call : calls) std::memmove(call->to + rank * part, calls[rank]->from, part);
      continue;
    }
    // As in a ring, the sum for a rank starts at its neighbour, and so is not in rank order.
    std::vector<float> sum(part / sizeof(float));
    for (std::size_t hop = 1; hop <= calls.size(); ++hop) {
      const auto* term = reinterpret_cast<const float*>(calls[(rank + hop) % calls.size()]->from + rank * part);
      for (std::size_t i = 0; i < sum.size(); ++i) sum[i] += term[i];
    }
    std::memcpy(calls[rank]->to, sum.data(), part);
  }
}

/// The stream operation of a group. An aborted one ends without a word, and without its data.
inline bool attempt(World& world, Group& group, std::vector<Stream*>& blockers) {
  if (group.comm->state == Communicator::State::gone) return true;
  bool ended = true;
  for (Transfer& transfer : group.transfers) {
    if (transfer.done) continue;
    if (const auto calls = parties(world, transfer, blockers); !calls.empty()) carry_out(world, calls);
    ended = ended && transfer.done;
  }
  return ended;
}

}  // namespace stand_in
