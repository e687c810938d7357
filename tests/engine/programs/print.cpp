#include "engine/programs/program.hpp"

namespace harness::programs {
namespace {

std::ostream& operator<<(std::ostream& out, const Action& action) {
  // In the order of Verb. '#' stands for the handle, and '@' for the subject.
  constexpr std::string_view forms[] = {"w# = gather(unit@)",
                                        "release w#",
                                        "begin_pass",
                                        "finish",
                                        "drop the pass",
                                        "g# = open(unit@)",
                                        "g#.give(p@)",
                                        "g#.mark_unused(p@)",
                                        "g#.commit",
                                        "drop g#",
                                        "barrier",
                                        "read(p@)",
                                        "write(p@)",
                                        "freeze(p@)",
                                        "unfreeze(p@)",
                                        "set the rate of group @",
                                        "sleep and wake",
                                        "step",
                                        "discard_gradients",
                                        "prepare_step",
                                        "apply",
                                        "skip",
                                        "drop the prepared step"};
  static_assert(std::size(forms) == static_cast<std::size_t>(Verb::drop_prepared) + 1);
  for (const char c : forms[static_cast<int>(action.verb)]) {
    c == '#' ? out << action.handle : c == '@' ? out << action.subject : out << c;
  }
  if (action.verb != Verb::give) return out;
  out << (action.by == By::add ? " by add" : action.by == By::view ? " by view" : " over the view");
  return action.poison ? out << " with " << *action.poison : out;
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const Program& program) {
  for (const Tensor& tensor : program.model.tensors) {
    out << tensor.name << ": " << tensor.size() << " elements, unit" << tensor.unit << ", group " << tensor.group
        << (tensor.trainable ? "" : ", untrainable") << (tensor.keep_fp32 ? ", fp32" : "")
        << (tensor.aliases.empty() ? "" : ", tied") << ", " << tensor.parts << " parts on axis " << tensor.axis
        << ", on ranks";
    for (const int rank : program.model.owners_of(tensor.unit)) out << ' ' << rank;
    out << '\n';
  }
  const Setup& shared = program.setups.front();
  out << "max_grad_norm " << shared.options.max_grad_norm.value_or(0) << ", skip_limit " << shared.options.skip_limit
      << ", scale " << shared.scaling.initial << ", interval " << shared.scaling.interval << ", hysteresis "
      << shared.scaling.hysteresis << (shared.options.missing_gradient == zc::MissingGradient::error ? ", strict" : "")
      << '\n';
  for (std::size_t rank = 0; rank < program.setups.size(); ++rank) {
    out << "rank " << rank << " of " << program.setups[rank] << '\n';
    for (std::size_t step = 0; step < program.episodes.size(); ++step) {
      out << "  step " << step << ':';
      for (const Action& action : program.episodes[step].by_rank[rank]) out << ' ' << action << ';';
      out << '\n';
    }
  }
  return out;
}

}  // namespace harness::programs
