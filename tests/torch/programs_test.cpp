// Random modules and training loops, held against plain LibTorch. ZEROCORE_TORCH_PROGRAMS sets how many.
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/adamw.h>

#include <cstdlib>
#include <list>
#include <random>
#include <vector>

#include "net.hpp"

namespace {

constexpr std::int64_t side = 20;  // so that a matrix is cut among three ranks

class Dice {
 public:
  explicit Dice(std::initializer_list<int> seeds) : seeds_(seeds), random_(seeds_) {}

  std::size_t below(std::size_t limit) { return random_() % limit; }
  bool one_in(std::size_t odds) { return below(odds) == 0; }
  Tensor values(at::IntArrayRef shape) {
    return (torch::arange(c10::multiply_integers(shape)).square() + static_cast<int>(below(1000))).sin().view(shape) /
           3;
  }

 private:
  std::seed_seq seeds_;
  std::mt19937 random_;
};

struct Cell : nn::Module {
  Cell(Dice& dice, const Tensor& tied, int depth)
      : weight(tied.defined() ? register_parameter("weight", tied, tied.requires_grad())
                              : register_parameter("weight", dice.values({side, side}), !dice.one_in(4))),
        gain(register_parameter("gain", dice.values({side}))),
        in_place(dice.one_in(2)) {
    if (depth < 2 && dice.one_in(3))
      inner = register_module("inner", std::make_shared<zc::TorchBlock<Cell>>(dice, Tensor(), depth + 1));
  }

  /// An inner block may be given its outer block's weights.
  Tensor forward(const Tensor& x, const Tensor& factor);

  Tensor weight, gain;
  bool in_place;
  std::shared_ptr<Cell> inner;
  Tensor kept;  ///< The result does not depend on it.
};

Tensor call(Cell& cell, const Tensor& x, const Tensor& factor = torch::ones({})) {
  return static_cast<zc::TorchBlock<Cell>&>(cell).forward(x, factor);
}

Tensor Cell::forward(const Tensor& x, const Tensor& factor) {
  kept = (x * gain).matmul(weight).tanh();
  const Tensor y = torch::linear(x * factor, weight);
  const Tensor mixed = in_place ? y.mul_(gain).add_(x).tanh_() : (y + gain).tanh();
  return inner ? call(*inner, mixed, gain) : mixed;
}

struct Cells : nn::Module {
  explicit Cells(Dice& dice) {
    for (std::size_t count = 1 + dice.below(3); all.size() < count;) {
      const Tensor tied = !all.empty() && dice.one_in(5) ? all.back()->weight : Tensor();
      all.push_back(register_module(std::to_string(all.size()), std::make_shared<zc::TorchBlock<Cell>>(dice, tied, 0)));
    }
  }

  std::vector<std::shared_ptr<zc::TorchBlock<Cell>>> all;
};

using Modules = std::vector<std::shared_ptr<Cells>>;

struct Program {
  int seed;
  int ranks = 1 + seed % 3;
  int stage = seed % 7 == 0 ? seed / 7 % 3 : 3;
  static constexpr int steps = 3;

  [[nodiscard]] Modules modules() const {
    Dice dice({seed});
    Modules made;
    for (std::size_t count = 1 + dice.below(2); made.size() < count;) made.push_back(std::make_shared<Cells>(dice));
    return made;
  }

  /// In every other program the ranks do different things.
  [[nodiscard]] Dice dice_for(int step, int rank) const { return Dice({seed, step, seed % 2 == 0 ? rank : 0}); }

  /// A loss from a random graph. Autograd cannot take a second derivative through a recomputation, so a graph has one
  /// or the other.
  static Tensor loss(Dice& dice, const Modules& modules, int rank) {
    const Tensor input = (dice.values({2, side}) + rank / 4.0).requires_grad_();
    std::vector<Tensor> pool{input};
    const bool recomputes = dice.one_in(2);
    for (std::size_t count = 2 + dice.below(6); count > 0; --count) {
      const auto& cells = modules[dice.below(modules.size())]->all;
      zc::TorchBlock<Cell>& cell = *cells[dice.below(cells.size())];
      const Tensor x = pool[dice.one_in(3) ? dice.below(pool.size()) : pool.size() - 1];
      pool.push_back(operation(dice.below(8), recomputes, cell, x, input));
    }
    Tensor total = pool.back().square().mean();
    for (const Tensor& value : pool) {
      if (dice.one_in(3)) total = total + value.sin().mean();
    }
    return total + input.mean();
  }

  static Tensor operation(std::size_t kind, bool recomputes, zc::TorchBlock<Cell>& cell, const Tensor& x,
                          const Tensor& input) {
    if (kind == 0) return x + cell.with_weights([&] { return cell.weight.t()[1]; });  // a view of a weight
    if (kind == 1) return cell.with_weights([&] { return x.matmul(cell.weight); }).view({-1}).mul_(0.5).view({2, -1});
    if (kind >= 6 && recomputes) {
      return Recompute::apply(x + 0 * input, Recompute::Callable([&cell](const Tensor& y) { return call(cell, y); }));
    }
    Tensor y = call(cell, x);
    if (kind == 2) return cell.kept;
    if (kind == 3) return y + cell.kept;
    if (kind == 4) return y.detach() * x;
    if (kind == 5) return y;
    const Tensor root = (kind == 6 ? y : cell.kept).square().sum() + input.sum();
    return torch::autograd::grad({root}, {input}, {}, /*retain_graph=*/true, /*create_graph=*/true)[0].tanh();
  }
};

/// One process takes the mean of all ranks' losses.
Modules train_plainly(const Program& program) {
  Modules modules = program.modules();
  std::vector<std::vector<Tensor>> trained;
  std::vector<std::unique_ptr<torch::optim::AdamW>> optimizers;
  const auto& hyper = settings.groups[0];
  for (const auto& module : modules) {
    std::vector<Tensor>& own = trained.emplace_back();
    for (const Tensor& tensor : module->parameters()) {
      if (std::ranges::none_of(own, [&](const Tensor& other) { return other.is_same(tensor); })) own.push_back(tensor);
    }
    optimizers.push_back(std::make_unique<torch::optim::AdamW>(
        own, torch::optim::AdamWOptions(hyper.lr).eps(hyper.eps).weight_decay(hyper.weight_decay)));
  }
  for (int step = 0; step < Program::steps; ++step) {
    for (int rank = 0; rank < program.ranks; ++rank) {
      Dice dice = program.dice_for(step, rank);
      for (std::size_t passes = 1 + dice.below(2); passes > 0; --passes)
        (Program::loss(dice, modules, rank) / program.ranks).backward();
    }
    for (std::size_t i = 0; i < modules.size(); ++i) {
      nn::utils::clip_grad_norm_(trained[i], *settings.max_grad_norm);
      optimizers[i]->step();
      optimizers[i]->zero_grad();
    }
  }
  return modules;
}

void train_and_compare(const Program& program, const Modules& expected, const zc::ThreadComm& comm) {
  const Modules modules = program.modules();
  std::list<Trained<Cells>> all;
  for (const auto& module : modules) all.emplace_back(comm, Choice{program.stage}, module);
  for (int step = 0; step < Program::steps; ++step) {
    Dice dice = program.dice_for(step, comm.rank());
    for (std::size_t passes = 1 + dice.below(2); passes > 0; --passes) {
      const Tensor loss = Program::loss(dice, modules, comm.rank());
      for (Trained<Cells>& one : all) one.model.backward(loss, /*retain_graph=*/&one != &all.back());
    }
    for (Trained<Cells>& one : all) CHECK(one.optimizer->step().applied());
  }
  auto reference = expected.begin();
  for (Trained<Cells>& one : all) {
    one.model.restore_module();
    const auto own = one.net->named_parameters();
    for (const auto& named : (*reference++)->named_parameters())
      CHECK_MESSAGE(distance(own[named.key()], *named) < 2e-5, named.key());
  }
}

}  // namespace

TEST_CASE("random programs train as they do in plain LibTorch") {
  const char* given = std::getenv("ZEROCORE_TORCH_PROGRAMS");
  const int count = given != nullptr ? std::stoi(given) : 150;
  at::set_num_threads(1);
  for (int seed = 0; seed < count; ++seed) {
    const Program program{seed};
    CAPTURE(seed);
    const Modules expected = train_plainly(program);
    zc::run_on_threads(program.ranks, [&](const zc::ThreadComm& comm) {
      CAPTURE(seed);
      train_and_compare(program, expected, comm);
    });
  }
  MESSAGE(count, " programs ran");
}
