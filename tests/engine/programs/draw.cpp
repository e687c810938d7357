#include <algorithm>
#include <iterator>
#include <map>

#include "engine/fixtures.hpp"
#include "engine/programs/program.hpp"

namespace harness::programs {
namespace {

/// Unlike the standard distributions, it draws the same on every platform.
class Dice {
 public:
  explicit Dice(std::uint64_t seed) : seed_(seed) {}

  std::uint64_t bits() { return scramble(seed_, count_++); }
  std::size_t below(std::size_t limit) { return bits() % limit; }
  bool one_in(std::size_t odds) { return below(odds) == 0; }

  template <class T>
  T of(std::initializer_list<T> choices) {
    return choices.begin()[below(choices.size())];
  }
  template <class Range>
  auto among(Range& range) {
    return std::next(range.begin(), static_cast<std::ptrdiff_t>(below(range.size())));
  }

 private:
  std::uint64_t seed_;
  std::uint64_t count_ = 0;
};

Description draw_model(Dice& dice) {
  Description model;
  const std::size_t units = 1 + dice.below(4);
  for (std::size_t p = 0, count = 1 + dice.below(7); p < count; ++p) {
    Tensor tensor{.name = "p" + std::to_string(p),
                  .shape = {dice.of<std::int64_t>({0, 1, 2, 5, 17, 127, 128, 129, 300, 650})},
                  .unit = dice.below(units),
                  .group = dice.of({0, 0, 1, 2}),
                  .trainable = !dice.one_in(6),
                  .keep_fp32 = dice.one_in(5)};
    if (dice.one_in(12)) tensor.shape.clear();
    if (dice.one_in(6)) tensor.aliases = {"tied to " + tensor.name};
    model.tensors.push_back(tensor);
  }
  return model;
}

/// Puts some units on some ranks only, and cuts some tensors into parts.
void spread(Dice& dice, Description& model) {
  model.owners.resize(model.units());
  for (std::vector<int>& owners : model.owners) {
    for (int rank = 0; rank < model.ranks; ++rank) {
      if (dice.one_in(2)) owners.push_back(rank);
    }
    if (dice.one_in(4)) owners.clear();
  }
  for (Tensor& tensor : model.tensors) {
    const int parts = dice.of({1, 2, 2, 3});
    if (parts == 1 || std::ssize(model.owners_of(tensor.unit)) % parts != 0) continue;
    tensor.parts = parts;
    tensor.segments = dice.of({1, 1, 3});
    tensor.axis = dice.of({0, 1, 2});
    tensor.shape = {dice.of<std::int64_t>({1, 5}), dice.of<std::int64_t>({1, 2, 9}), dice.of<std::int64_t>({1, 4})};
    tensor.shape[static_cast<std::size_t>(tensor.axis)] *= std::int64_t{parts} * tensor.segments;
  }
}

zc::ShardPlan draw_plan(Dice& dice, int ranks) {
  zc::ShardPlan plan{.stage = dice.of({0, 1, 2, 2, 3, 3, 3})};
  if (dice.one_in(ranks == 4 ? 2 : 8)) plan.shards = ranks == 4 ? dice.of({1, 2, 2, 2}) : 1;
  if (plan.stage == 3) plan.parameters_per_cut = dice.of({0, 0, 1, 2});
  return plan;
}

std::vector<Setup> draw_setups(Dice& dice, std::size_t units) {
  const int ranks = dice.of({1, 2, 2, 3, 4, 5});
  Setup setup = busy_setup(ranks, draw_plan(dice, ranks));
  if (dice.one_in(4))
    std::generate_n(std::back_inserter(setup.unit_plans), units, [&] { return draw_plan(dice, ranks); });
  setup.options.groups.push_back({.lr = 0.03, .weight_decay = 0.5, .eps = 1e-2});
  setup.options.max_grad_norm = dice.of<std::optional<double>>({{}, 0.1, 1});
  setup.options.chunk_bytes = dice.of({1, 600, 2000, 1 << 20});
  setup.options.skip_limit = dice.of({1, 2, 10});
  if (dice.one_in(12)) setup.options.missing_gradient = zc::MissingGradient::error;
  if (!dice.one_in(3)) {
    setup.scaling = {.initial = dice.of({1.0, 2.0, 32.0}), .interval = dice.of({1, 2}), .hysteresis = dice.of({1, 2})};
    setup.scaling.max = 64;
  }
  setup.options.defer_update = dice.one_in(3);
  if (ranks > 3) setup.options.ranks_per_node = dice.of({0, 2, 2});
  std::vector<Setup> setups(static_cast<std::size_t>(ranks), setup);
  for (Setup& own : setups) {
    own.options.prefetch_depth = dice.of({0, 1, 1, 2, 9});
    own.options.overlap = !dice.one_in(4);
    own.offload = {dice.of({0, 0, 1}), dice.of({0.0, 0.5, 1.0})};
  }
  return setups;
}

/// Writes one rank's part of an episode, and keeps track of its handles.
class Script {
 public:
  Script(Dice& dice, const Description& model, Episode& episode, int rank)
      : dice_(dice), model_(model), episode_(episode), rank_(rank) {
    for (std::size_t unit = 0; unit < model.units(); ++unit) {
      if (model.holds(unit, rank)) units_.push_back(unit);
    }
  }

  std::vector<Action> actions;

  /// Gathers and releases, leaving nothing held.
  void evaluate() {
    for (std::size_t n = dice_.of<std::size_t>({0, 0, 1, 4}); n > 0; --n) use_weights();
    while (!held_.empty()) release();
  }

  /// `budget` is how many more gradients each parameter can sum exactly.
  void backward(Indices& budget, bool poisoning, bool failing) {
    actions.push_back({Verb::begin_pass});
    for (std::size_t n = dice_.below(9); n > 0 && !units_.empty(); --n) {
      if (dice_.one_in(2)) use_weights();
      if (open_.empty() || dice_.one_in(4)) open();
      for (std::size_t gifts = dice_.below(4); gifts > 0; --gifts) touch(budget, poisoning);
      if (dice_.one_in(2)) close(false);
    }
    const bool drops_opening = failing && !open_.empty() && dice_.one_in(2);
    if (drops_opening) close(true);
    if (!dice_.one_in(4)) close_all();  // otherwise the openings outlive their pass
    actions.push_back({failing && !drops_opening ? Verb::drop_pass : Verb::finish_pass});
    close_all();
  }

  void end(bool discarding, bool vetoing) {
    evaluate();
    if (discarding) return actions.push_back({Verb::discard});
    if (!vetoing && !dice_.one_in(3)) return actions.push_back({Verb::step});
    actions.push_back({Verb::prepare});
    evaluate();
    actions.push_back({vetoing ? dice_.of({Verb::skip, Verb::drop_prepared}) : Verb::apply});
  }

 private:
  struct Opening {
    std::size_t unit;
    std::vector<Action> gifts{};
  };

  void use_weights() {
    if (units_.empty()) return;
    while (!held_.empty() && !dice_.one_in(3)) release();
    held_.push_back(++handles_);
    actions.push_back({Verb::gather, handles_, *dice_.among(units_)});
  }

  void release() {
    const auto handle = dice_.among(held_);
    actions.push_back({Verb::release, *handle});
    held_.erase(handle);
  }

  void open() {
    const std::size_t unit = *dice_.among(units_);
    open_.emplace(++handles_, Opening{unit});
    actions.push_back({Verb::open, handles_, unit});
  }

  void touch(Indices& budget, bool poisoning) {
    auto& [handle, opening] = *dice_.among(open_);
    Indices params;
    for (std::size_t p = 0; p < model_.tensors.size(); ++p) {
      if (model_.tensors[p].unit == opening.unit && model_.tensors[p].trainable && budget[p] > 0) params.push_back(p);
    }
    if (params.empty()) return;
    Action action{dice_.one_in(8) ? Verb::mark_unused : Verb::give, handle, *dice_.among(params), dice_.bits(),
                  dice_.of({By::add, By::add, By::view, By::overwrite})};
    action.part = model_.part_of(action.subject, rank_);
    if (poisoning && dice_.one_in(3)) action.poison = dice_.of({infinity, -infinity, not_a_number});
    if (action.verb == Verb::mark_unused || action.by == By::overwrite) {
      std::erase_if(opening.gifts, [&](const Action& earlier) { return earlier.subject == action.subject; });
    }
    if (action.verb == Verb::give) {
      opening.gifts.push_back(action);
      --budget[action.subject];
    }
    actions.push_back(action);
  }

  void close(bool dropping) {
    const auto opening = dice_.among(open_);
    actions.push_back({dropping ? Verb::drop_opening : Verb::commit, opening->first});
    if (!dropping) std::ranges::copy(opening->second.gifts, std::back_inserter(episode_.committed));
    open_.erase(opening);
  }

  void close_all() {
    while (!open_.empty()) close(false);
  }

  Dice& dice_;
  const Description& model_;
  Episode& episode_;
  int rank_;
  Indices units_;  ///< Its own.
  std::size_t handles_ = 0;
  Indices held_;
  std::map<std::size_t, Opening> open_;
};

/// What all ranks do alike between steps.
Action draw_change(Dice& dice, const Description& model) {
  const std::size_t param = dice.below(model.tensors.size());
  const Verb verb = dice.of({Verb::write, Verb::set_rate, Verb::freeze, Verb::unfreeze, Verb::nap});
  if (verb == Verb::nap) return {verb, 0, dice.below(2)};
  if (verb == Verb::set_rate) return {verb, 0, dice.below(3), dice.below(5)};
  return {model.tensors[param].trainable ? verb : Verb::write, 0, param, dice.bits()};
}

Episode draw_episode(Dice& dice, const Description& model, std::size_t ranks) {
  Episode episode{.options = {dice.of({1.0, 1.0, 0.3}), dice.one_in(8)}};
  std::vector<Action> changes(dice.of<std::size_t>({0, 0, 1, 2}), {Verb::barrier});
  for (Action& change : changes) change = draw_change(dice, model);
  const Action meeting{dice.of({Verb::barrier, Verb::read}), 0, dice.below(model.tensors.size())};
  const bool meets = dice.one_in(3);
  const bool poisoning = dice.one_in(5);
  Indices budget(model.tensors.size(), 85 / ranks);

  for (std::size_t rank = 0; rank < ranks; ++rank) {
    Script script(dice, model, episode, static_cast<int>(rank));
    for (const Action& change : changes) {
      script.evaluate();
      script.actions.push_back(change);
    }
    const std::size_t start = script.actions.size();
    const bool failing = dice.one_in(20 * ranks);
    for (std::size_t n = dice.of<std::size_t>({0, 1, 1, 1, 2, 3}); n > 0; --n)
      script.backward(budget, poisoning, false);
    if (failing) script.backward(budget, poisoning, true);
    if (meets) {
      const std::size_t at = start + dice.below(script.actions.size() - start + 1);
      script.actions.insert(script.actions.begin() + static_cast<std::ptrdiff_t>(at), meeting);
    }
    const bool discarding = dice.one_in(failing ? 2 : 20 * ranks);
    const bool vetoing = dice.one_in(10 * ranks);
    script.end(discarding, vetoing);
    using Ending = Reference::Ending;
    episode.ending = std::max(episode.ending, failing || discarding ? Ending::discard
                                              : vetoing             ? Ending::veto
                                                                    : Ending::apply);
    episode.by_rank.push_back(std::move(script.actions));
  }
  return episode;
}

}  // namespace

Program draw(std::uint64_t seed) {
  Dice dice(seed);
  Program program{draw_model(dice)};
  program.setups = draw_setups(dice, program.model.units());
  program.model.ranks = program.setups.front().ranks;
  if (dice.one_in(2)) spread(dice, program.model);
  for (std::size_t n = 2 + dice.below(4); n > 0; --n) {
    program.episodes.push_back(draw_episode(dice, program.model, program.setups.size()));
  }
  return program;
}

}  // namespace harness::programs
