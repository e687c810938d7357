#pragma once

#include <cstdint>
#include <optional>
#include <ostream>
#include <vector>

#include "support/checks.hpp"

// Random uses of the optimizer, in which every rank does something else.

namespace harness::programs {

enum class Verb {
  gather,
  release,
  begin_pass,
  finish_pass,
  drop_pass,
  open,
  give,
  mark_unused,
  commit,
  drop_opening,
  barrier,
  read,
  write,
  freeze,
  unfreeze,
  set_rate,
  nap,
  step,
  discard,
  prepare,
  apply,
  skip,
  drop_prepared,
};

/// One call on one rank.
struct Action {
  Verb verb;
  std::size_t handle = 0;   ///< Numbers this rank's weights or openings.
  std::size_t subject = 0;  ///< A unit, a parameter or a group.
  std::uint64_t seed = 0;   ///< Of the values that are given, written or set.
  By by = By::add;
  std::optional<float> poison{};  ///< Takes the place of one element of a gradient.
  int part = 0;                   ///< Of the parameter, for a gradient.
};

/// All that happens up to the end of one step.
struct Episode {
  std::vector<std::vector<Action>> by_rank{};
  std::vector<Action> committed{};  ///< Those `give`s of all ranks that count.
  Reference::Ending ending = Reference::Ending::apply;
  zc::StepOptions options{};
};

struct Program {
  Description model{};
  std::vector<Setup> setups{};  ///< By rank. They differ only in what may differ.
  std::vector<Episode> episodes{};
};

/// The reference rounds blocks of moments in the whole tensor, so a storage with blocks cannot be compared on parts.
Program draw(std::uint64_t seed);
std::ostream& operator<<(std::ostream& out, const Program& program);

/// Throws at the first difference from the reference. Returns how each step ended.
std::vector<std::string> perform(const Program& program, const Composition& composition);

}  // namespace harness::programs
