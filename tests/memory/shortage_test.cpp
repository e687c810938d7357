#include <algorithm>
#include <atomic>
#include <set>

#include "engine/fixtures.hpp"

namespace harness {
namespace {

using zc::detail::text;

/// The memory of all ranks. On the last, it runs out at one allocation, and stays out until the error has been seen.
class Scarcity {
 public:
  Scarcity(Setup& setup, int allowed)
      : poor_rank_(setup.ranks - 1), allowed_(allowed), held_(std::size_t(setup.ranks)) {
    setup.may_allocate = [this](int rank, std::int64_t bytes) {
      if (rank == poor_rank_ && !relieved_ && allowed_-- <= 0) {
        refused_bytes_ = bytes;
        return false;
      }
      held(rank) += bytes;
      return true;
    };
    setup.on_free = [this](int rank, std::int64_t bytes) { held(rank) -= bytes; };
  }

  [[nodiscard]] bool ran_out() const { return refused_bytes_ > 0; }
  std::int64_t& held(int rank) { return held_[static_cast<std::size_t>(rank)]; }

  /// Checks what the error says, and ends the shortage.
  void relieve(int rank, const zc::OutOfMemory& error) {
    const std::string message = error.what();
    const std::string opening =
        text("rank ", poor_rank_, " could not allocate ", refused_bytes_.load(), " bytes of host memory for ");
    const std::size_t start = message.find(opening);
    REQUIRE_MESSAGE(start != std::string::npos, message);
    if (rank != poor_rank_) return;
    CHECK_FALSE(std::exchange(relieved_, true));
    purpose = message.substr(start + opening.size(), message.find_first_of(",;", start) - start - opening.size());
  }

  std::string purpose;

 private:
  int poor_rank_;
  int allowed_;
  bool relieved_ = false;
  std::atomic<std::int64_t> refused_bytes_ = 0;
  std::vector<std::int64_t> held_;
};

template <class Call>
auto retrying(Rig& rig, Scarcity& memory, const Call& call) {
  try {
    return call();
  } catch (const zc::OutOfMemory& error) {
    memory.relieve(rig.rank(), error);
    CHECK(rig.memory().total_bytes() == memory.held(rig.rank()));
    return call();
  }
}

/// Holds every unit's weights and two openings of its gradients at once, so that the pool grows at many places.
void greedy_pass(Twin& twin, Scarcity& memory) {
  Rig& rig = twin.rig;
  const Rig::Pass pass = rig.begin_pass();
  std::vector<Rig::Weights> weights;
  std::vector<Rig::Gradients> openings;
  for (std::size_t turn = 0; turn < 2 * rig.model().units(); ++turn) {
    const std::size_t unit = turn % rig.model().units();
    weights.push_back(retrying(rig, memory, [&] { return rig.gather(unit); }));
    openings.push_back(pass.open(unit));
    for (std::size_t p = 0; p < rig.model().tensors.size(); ++p) {
      const Tensor& tensor = rig.model().tensors[p];
      if (tensor.unit != unit || !tensor.trainable) continue;
      const Values gradient = exact_gradient(tensor.size(), 100 * turn + p, rig.ranks());
      for (int rank = 0; rank < rig.ranks(); ++rank) twin.reference.give(p, gradient);
      retrying(rig, memory, [&] { openings.back().give(p, gradient, (turn + p) % 2 == 0 ? By::add : By::view); });
    }
  }
  for (const Rig::Gradients& opening : openings) opening.commit();
  pass.finish();
}

/// Runs out of memory at the first allocation, then at the second, and so on until none is left to fail. Construction
/// is tried again here, and `train` deals with the rest. Returns what the failed allocations were for.
std::set<std::string> fail_each_allocation(const Composition& composition, Setup setup,
                                           const std::function<void(Twin&, Scarcity&)>& train) {
  std::set<std::string> purposes;
  for (int allowed = 0;; ++allowed) {
    Scarcity memory(setup, allowed);
    zc::run_on_threads(setup.ranks, [&](zc::ThreadComm comm) {
      INFO("rank ", comm.rank(), " of ", composition.name, " on ", setup, ", after ", allowed, " allocations");
      std::unique_ptr<Rig> rig;
      try {
        rig = composition.make(composition, mixed_model(), setup, comm);
      } catch (const zc::OutOfMemory& error) {
        memory.relieve(comm.rank(), error);
        CHECK(memory.held(comm.rank()) == 0);
        rig = composition.make(composition, mixed_model(), setup, comm);
      }
      Twin twin(*rig, composition, setup);
      train(twin, memory);
      rig.reset();
      CHECK(memory.held(comm.rank()) == 0);
    });
    if (!memory.ran_out()) return purposes;
    purposes.insert(memory.purpose);
  }
}

/// The engine allocates alike for all compositions but for their sums' type and storage, which these cover.
void for_some_compositions(const std::function<void(const Composition&, const Setup&)>& body) {
  for (const std::size_t index : std::set<std::size_t>{0, 1, compositions().size() - 1}) {
    for (const int ranks : {1, 2}) {
      for (int stage = 0; stage <= 3; ++stage) body(compositions()[index], busy_setup(ranks, {.stage = stage}));
    }
  }
}

TEST_CASE(
    "whichever allocation fails, the error explains it, nothing leaks, and a retry trains as the reference does") {
  std::set<std::string> purposes;
  for_some_compositions([&](const Composition& composition, const Setup& setup) {
    purposes.merge(fail_each_allocation(composition, setup, [](Twin& twin, Scarcity& memory) {
      greedy_pass(twin, memory);
      CHECK(twin.step().applied());
      twin.check_state();
    }));
  });
  for (const char* purpose :
       {"the weights of unit 'unit0'", "the gradient sums of unit 'unit1'", "the masters of unit 'unit3'",
        "the moments of unit 'unit0'", "receiving gradients", "gradient statistics",
        "the gathered weights of unit 'unit1'", "the open gradients of unit 'unit1'"}) {
    CHECK_MESSAGE(purposes.contains(purpose), std::string(purpose));
  }
}

TEST_CASE("a rank that runs out of memory in a pass can discard it, and no rank applies any of that step") {
  for (int stage = 0; stage <= 3; ++stage) {
    int discards = 0;
    fail_each_allocation(compositions().front(), busy_setup(3, {.stage = stage}), [&](Twin& twin, Scarcity& memory) {
      for (int step = 0; step < 2; ++step) {
        bool failed = false;
        try {
          twin.pass();
        } catch (const zc::OutOfMemory& error) {
          memory.relieve(twin.rig.rank(), error);
          failed = true;
          ++discards;
        }
        const zc::StepResult result = failed ? twin.rig.discard_gradients() : twin.rig.step();
        const bool expected = twin.rig.rank() == 2 ? !failed : result.applied();  // check_state compares the ranks
        const auto ending = expected ? Reference::Ending::apply : Reference::Ending::discard;
        CHECK(step_difference(result, twin.reference.step(ending)) == "");
      }
      twin.check_state();
    });
    CHECK(discards > 0);
  }
}

TEST_CASE("a step needs no memory, so it cannot be left half applied") {
  for_each_stage({1, 3}, [](const Composition& composition, Setup& setup) {
    std::vector<char> stepping(static_cast<std::size_t>(setup.ranks));
    setup.may_allocate = [&](int rank, std::int64_t) { return stepping[static_cast<std::size_t>(rank)] == 0; };
    run_twins(composition, mixed_model(), setup, [&](Twin& twin) {
      twin.pass();
      stepping[static_cast<std::size_t>(twin.rig.rank())] = 1;
      CHECK(twin.step({.diagnostics = true}).applied());
      stepping[static_cast<std::size_t>(twin.rig.rank())] = 0;
    });
  });
}

}  // namespace
}  // namespace harness
