#include <algorithm>
#include <map>
#include <stdexcept>
#include <utility>

#include "engine/programs/program.hpp"

namespace harness::programs {
namespace {

/// Makes one rank's calls, beside a reference that hears of all ranks' gradients.
class Performer {
 public:
  Performer(Rig& rig, const Composition& composition, const Setup& setup)
      : rig_(rig),
        reference_(reference_for(composition, rig.model(), setup)),
        tolerance_(composition.tolerance),
        strict_(setup.options.missing_gradient == zc::MissingGradient::error) {}

  std::vector<std::string> endings;

  void perform(const Program& program) {
    for (const Episode& episode : program.episodes) {
      const std::vector<Action>& actions = episode.by_rank[static_cast<std::size_t>(rig_.rank())];
      for (position_ = 0; position_ < actions.size(); ++position_) act(actions[position_], episode);
    }
    for (std::size_t unit = 0; unit < rig_.model().units(); ++unit) {
      if (rig_.model().holds(unit, rig_.rank())) compare_weights(unit, rig_.gather(unit));
    }
    for (std::size_t p = 0; p < rig_.model().tensors.size(); ++p) compare_master(p);
  }

 private:
  void act(const Action& action, const Episode& episode) {
    const std::size_t subject = action.subject;
    switch (action.verb) {
      case Verb::gather:
        return compare_weights(subject, (held_[action.handle] = {subject, rig_.gather(subject)}).second);
      case Verb::release:
        return release(action.handle);
      case Verb::begin_pass:
        return void(pass_ = rig_.begin_pass());
      case Verb::finish_pass:
        return pass_.finish();
      case Verb::drop_pass:
        return pass_.handle.reset();
      case Verb::open:
        return void(open_[action.handle] = pass_.open(subject));
      case Verb::give:
        return open_.at(action.handle).give(subject, gradient(action), action.by);
      case Verb::mark_unused:
        return open_.at(action.handle).mark_unused(subject);
      case Verb::commit:
        return open_.extract(action.handle).mapped().commit();
      case Verb::drop_opening:
        return void(open_.erase(action.handle));
      case Verb::barrier:
        return rig_.barrier();
      case Verb::read:
        return compare_master(subject);
      case Verb::write:
        return write(subject, action.seed);
      case Verb::freeze:
      case Verb::unfreeze:
        reference_.set_frozen(subject, action.verb == Verb::freeze);
        return rig_.set_frozen(subject, action.verb == Verb::freeze);
      case Verb::set_rate:
        reference_.group(subject).lr = 0.01 * static_cast<double>(action.seed);
        return rig_.set_group(subject, reference_.group(subject));
      case Verb::nap:
        rig_.optimizer().sleep({.keep_weights = subject != 0});
        return rig_.optimizer().wake();
      case Verb::step:
        return end_step(episode, [&] { return rig_.step(episode.options); });
      case Verb::discard:
        return end_step(episode, [&] { return rig_.discard_gradients(); });
      case Verb::prepare:
        return prepare(episode);
      case Verb::apply:
        return end_step(episode, [&] { return prepared().apply(); });
      case Verb::skip:
        return end_step(episode, [&] { return prepared().skip(); });
      case Verb::drop_prepared:
        return end_step(episode, [&] { return drop_prepared(); });
    }
  }

  [[nodiscard]] Values gradient(const Action& action) const {
    Values values = exact_gradient(rig_.model(), action.subject, action.seed, rig_.loss_scale());
    if (action.poison && !values.empty()) values[action.seed % values.size()] = *action.poison;
    return values;
  }

  /// What a handle shows must not change while it lives.
  void release(std::size_t handle) {
    const auto [unit, weights] = held_.extract(handle).mapped();
    compare_weights(unit, weights);
  }

  void write(std::size_t param, std::uint64_t seed) {
    Values values(rig_.model().tensors[param].size());
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = rig_.model().initial(param, i + seed % 1000);
    reference_.write(param, values);
    rig_.write(param, values);
  }

  /// A refusal is kept until the call that would have ended the step.
  void prepare(const Episode& episode) {
    try {
      prepared_ = rig_.prepare_step(episode.options);
    } catch (const zc::UsageError&) {
      refusal_ = std::current_exception();
    }
  }

  Rig::PreparedStep prepared() {
    if (refusal_) std::rethrow_exception(std::exchange(refusal_, nullptr));
    return std::move(prepared_);
  }

  std::optional<zc::StepResult> drop_prepared() {
    const bool overflowed = prepared().preview().outcome() == zc::StepOutcome::overflowed;
    if (overflowed) rig_.begin_pass().finish();  // a destructor cannot report a stall, so the next call does
    return std::nullopt;
  }

  void end_step(const Episode& episode, const std::function<std::optional<zc::StepResult>()>& call) {
    const Reference before = reference_;
    for (const Action& gift : episode.committed) reference_.give(gift.subject, gradient(gift), gift.part);
    const Reference::Step expected = reference_.step(episode.ending, episode.options.gradient_factor);
    const bool refused = strict_ && !expected.without_gradient.empty();
    if (refused) reference_ = before;

    const std::string ending(refused ? "refused" : expected.stalled ? "stalled" : expected.outcome);
    try {
      if (const std::optional<zc::StepResult> result = call()) require(step_difference(*result, expected));
      if (ending != expected.outcome) require("nothing was thrown, but the step should be " + ending);
    } catch (const zc::TrainingStalled&) {
      if (ending != "stalled") throw;
    } catch (const zc::UsageError&) {
      if (ending != "refused") throw;
    }
    if (rig_.loss_scale() != reference_.loss_scale()) require("the next loss scale is wrong");
    endings.push_back(ending);
  }

  void compare_weights(std::size_t unit, const Rig::Weights& weights) {
    for (std::size_t p = 0; p < rig_.model().tensors.size(); ++p) {
      if (rig_.model().tensors[p].unit != unit) continue;
      require(weight_difference(weights, reference_, p, tolerance_), p);
    }
  }

  void compare_master(std::size_t param) {
    require(master_difference(rig_.read(param), reference_, param, tolerance_), param);
    if (rig_.step_count(param) != reference_.step_count(param)) require("the step count is wrong", param);
  }

  void require(const std::string& difference, std::optional<std::size_t> param = {}) const {
    if (difference.empty()) return;
    throw std::runtime_error(zc::detail::text("rank ", rig_.rank(), ", step ", endings.size(), ", call ", position_,
                                              param ? ", p" + std::to_string(*param) : "", ": ", difference));
  }

  Rig& rig_;
  Reference reference_;
  double tolerance_;
  bool strict_;
  std::size_t position_ = 0;
  std::map<std::size_t, std::pair<std::size_t, Rig::Weights>> held_;  ///< With their units.
  std::map<std::size_t, Rig::Gradients> open_;
  Rig::Pass pass_{};
  Rig::PreparedStep prepared_{};
  std::exception_ptr refusal_;
};

}  // namespace

std::vector<std::string> perform(const Program& program, const Composition& composition) {
  std::vector<std::string> endings;
  composition.launch(program.setups.front().ranks, [&](zc::ThreadComm comm) {
    const Setup& setup = program.setups[static_cast<std::size_t>(comm.rank())];
    const std::unique_ptr<Rig> rig =
        composition.make(composition, program.model.seen_from(comm.rank(), comm.size()), setup, comm);
    Performer performer(*rig, composition, setup);
    performer.perform(program);
    if (comm.rank() == 0) endings = performer.endings;
  });
  return endings;
}

}  // namespace harness::programs
