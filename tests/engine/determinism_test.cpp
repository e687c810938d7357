#include "engine/fixtures.hpp"

namespace harness {
namespace {

struct Trace {
  std::vector<std::vector<std::uint32_t>> state;
  std::vector<double> norms;

  bool operator==(const Trace&) const = default;
};

/// Of many magnitudes and with all their bits in use, so that any change in the order of a sum shows.
Values rough_gradient(std::size_t size, std::uint64_t seed) {
  Values gradient(size);
  for (std::size_t i = 0; i < size; ++i) {
    const std::uint64_t bits = scramble(seed, i);
    gradient[i] = (static_cast<float>(bits >> 40) * 0x1p-23F - 1) / static_cast<float>(1 << bits % 12);
  }
  return gradient;
}

void rough_pass(Rig& rig, std::uint64_t seed, std::size_t first_unit) {
  const Description& model = rig.model();
  const Rig::Pass pass = rig.begin_pass();
  for (std::size_t i = 0; i < model.units(); ++i) {
    const std::size_t unit = (first_unit + i) % model.units();
    const Rig::Weights weights = rig.gather(unit);
    const Rig::Gradients gradients = pass.open(unit);
    for (std::size_t p = 0; p < model.tensors.size(); ++p) {
      const Tensor& tensor = model.tensors[p];
      if (tensor.unit == unit && tensor.trainable) gradients.give(p, rough_gradient(tensor.size(), scramble(seed, p)));
    }
    gradients.commit();
  }
  pass.finish();
}

enum class Ranks { alike, uneven };

/// Three steps. Uneven ranks take units in different orders and numbers of passes.
Trace trace(const Composition& composition, const Description& model, const Setup& setup, Ranks ranks) {
  std::vector<Trace> by_rank(static_cast<std::size_t>(setup.ranks));
  run(composition, model, setup, [&](Rig& rig) {
    const auto rank = static_cast<std::size_t>(rig.rank());
    const std::size_t oddity = ranks == Ranks::uneven ? rank : 0;
    for (std::size_t step = 0; step < 3; ++step) {
      for (std::size_t pass = 0; pass <= oddity; ++pass) rough_pass(rig, 100 * step + 10 * pass + rank, oddity);
      const zc::StepResult result = rig.step();
      CHECK(result.applied());
      by_rank[rank].norms.push_back(result.grad_norm());
    }
    by_rank[rank].state = bits_of(rig);
  });
  for (const Trace& other : by_rank) CHECK(other == by_rank[0]);
  return by_rank[0];
}

TEST_CASE("overlap and prefetch change no bit, even where ranks make different calls") {
  for_each_stage({3}, [](const Composition& composition, Setup& setup) {
    setup.options.max_grad_norm = 1;
    const Trace usual = trace(composition, mixed_model(), setup, Ranks::uneven);
    for (const auto& [overlap, depth] : {std::pair(true, 1), {false, 1}, {true, 0}, {true, 3}}) {
      setup.options.overlap = overlap;
      setup.options.prefetch_depth = depth;
      CHECK(trace(composition, mixed_model(), setup, Ranks::uneven) == usual);
    }
  });
}

TEST_CASE("every instruction set that this processor has gives the same bits") {
  for_each_stage({1, 3}, [](const Composition& composition, Setup& setup) {
    setup.options.max_grad_norm = 1;
    const Trace usual = trace(composition, mixed_model(), setup, Ranks::uneven);
    for (const zc::InstructionSet set : zc::available_instruction_sets()) {
      INFO(std::string(to_string(set)));
      setup.options.instruction_set = set;
      CHECK(trace(composition, mixed_model(), setup, Ranks::uneven) == usual);
    }
  });
}

#if defined(_OPENMP)
constexpr bool kernels_are_threaded = true;
#else
constexpr bool kernels_are_threaded = false;
#endif

TEST_CASE("the number of threads changes no bit" * doctest::skip(!kernels_are_threaded)) {
  const Description model = sized_model({150'001, 777});  // large enough for each shard to be shared among threads
  for (const Composition& composition : compositions()) {
    Setup setup = busy_setup(2, {.stage = 2});
    setup.options.max_grad_norm = 1;
    const Trace alone = trace(composition, model, setup, Ranks::alike);
    for (const int threads : {2, 3}) {
      setup.options.threads = threads;
      CHECK(trace(composition, model, setup, Ranks::alike) == alone);
    }
  }
}

TEST_CASE("all stages and chunk sizes give the same bits, when ranks commit each unit once and nothing is clipped") {
  for_each_stage({1, 3, 4}, [](const Composition& composition, Setup& setup) {
    const Trace replicated = trace(composition, mixed_model(), busy_setup(setup.ranks, {.stage = 0}), Ranks::alike);
    for (const std::int64_t chunk_bytes : {1, 1 << 20}) {
      setup.options.chunk_bytes = chunk_bytes;
      CHECK(trace(composition, mixed_model(), setup, Ranks::alike).state == replicated.state);
    }
    if (setup.plan.stage < 3) return;
    setup.plan.parameters_per_cut = 1;
    CHECK(trace(composition, mixed_model(), setup, Ranks::alike).state == replicated.state);
  });
}

}  // namespace
}  // namespace harness
