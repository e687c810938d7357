#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include <zerocore/engine/flow/rounds.hpp>

namespace zerocore::detail {

/// The gathers and commits of the last step, by which ranks on GPUs spare themselves most rounds.
///
/// A step's requests are cut into *stretches*. One begins with the step, with each backward pass's first commit, and
/// after each collective call. If the last two steps were alike on all ranks, each rank offers to repeat a stretch in
/// the round of its first request. If all do, they are *bound*: they start the rest of its transfers with no round.
///
/// A rank that then wants something else first takes part in all that is left of the stretch, with zeros for gradients.
/// The others serve it in their next round. So nothing depends on timing.
class Script {
 public:
  [[nodiscard]] bool is_bound() const { return current_.size() < bound_until_; }
  /// While it is bound.
  [[nodiscard]] const Request& next() const { return last_[current_.size()].request; }

  /// For Request::offer.
  [[nodiscard]] std::uint16_t offer(const Request& request) const {
    if (!repeats_ || !is_on_track() || current_.size() == last_.size() || !same(request, next())) return 0;
    return static_cast<std::uint16_t>(mix_bits(end_of_stretch(current_.size())) | 1);
  }

  /// Notes what all ranks have asked for, in a round or without one.
  void note(Rounds::Requests all) {
    const Request& request = all.front();
    const auto all_have = [&](const auto& is_true) { return std::all_of(all.begin(), all.end(), is_true); };
    if (current_.size() == longest || !all_have([&](const Request& other) { return same(other, request); }))
      is_regular_ = false;
    if (!is_regular_) return;
    if (request.offer != 0 && all_have([&](const Request& other) { return other.offer == request.offer; }))
      bound_until_ = end_of_stretch(current_.size());
    const bool commits = request.kind == RequestKind::commit;
    if (commits && first_committed_ == none) first_committed_ = request.units[0];
    const bool begins = std::exchange(is_after_call_, false) || (commits && request.units[0] == first_committed_);
    if (matched_ == current_.size() && matched_ < last_.size() && same(request, next()) &&
        begins == last_[matched_].begins_stretch)
      ++matched_;
    current_.push_back({{request.kind, request.count, request.units, request.subject}, begins});
  }

  /// For a step that is not to be repeated.
  void spoil() { is_regular_ = false; }
  void note_collective_call() { is_after_call_ = true; }

  /// A step that two collective calls end has no requests between them.
  void end_step() {
    if (current_.empty() && is_regular_) return;
    repeats_ = is_on_track() && current_.size() == last_.size();
    last_ = std::exchange(current_, {});
    if (!std::exchange(is_regular_, true)) last_.clear();
    matched_ = bound_until_ = 0;
    first_committed_ = none;
  }

  static bool same(const Request& a, const Request& b) {
    return a.kind == b.kind && a.count == b.count && a.units == b.units && a.subject == b.subject;
  }

 private:
  static constexpr std::size_t longest = 1 << 16;  ///< Bounds the record of a program that only ever evaluates.
  static constexpr std::uint32_t none = UINT32_MAX;

  struct Entry {
    Request request;
    bool begins_stretch;
  };

  [[nodiscard]] bool is_on_track() const { return is_regular_ && matched_ == current_.size(); }

  [[nodiscard]] std::size_t end_of_stretch(std::size_t position) const {
    while (++position < last_.size() && !last_[position].begins_stretch) continue;
    return position;
  }

  std::vector<Entry> last_;
  std::vector<Entry> current_;
  std::size_t matched_ = 0;  ///< How many of this step's first entries are the last step's.
  std::size_t bound_until_ = 0;
  std::uint32_t first_committed_ = none;
  bool repeats_ = false;    ///< The last step was like the one before it.
  bool is_regular_ = true;  ///< In this step so far, all ranks have asked for the same in each round.
  bool is_after_call_ = true;
};

}  // namespace zerocore::detail
