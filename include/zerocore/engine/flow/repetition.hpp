#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <vector>

#include <zerocore/engine/context.hpp>
#include <zerocore/function_ref.hpp>
#include <zerocore/model/model_hooks.hpp>

namespace zerocore::detail {

/// Notices an initializer that gives every rank the same random numbers, whatever the offset, so that shards repeat one
/// another.
///
/// Ranks may scale the numbers differently, and use them from different places on. So they compare *patterns*: whether
/// each of 64 consecutive values is above the one before it. A match is only a suspicion, since a model may repeat
/// itself on purpose. Asking the initializer again settles it.
class RepetitionCheck {
 public:
  explicit RepetitionCheck(Context& context) : context_(context) {}

  /// Remembers the first values that this rank has drawn.
  ZEROCORE_DETAIL_RARE void note(ParamId param, std::int64_t offset, std::span<const float> values) {
    if (kept_.size() >= most_kept || std::ranges::adjacent_find(values, std::not_equal_to()) == values.end()) return;
    const auto first = values.first(std::min(values.size(), most_kept - kept_.size()));
    draws_.push_back({param, offset, values.size(), kept_.size(), first.size()});
    kept_.insert(kept_.end(), first.begin(), first.end());
  }

  /// On all ranks.
  ZEROCORE_DETAIL_RARE void require_none(const ModelHooks& hooks) {
    std::uint64_t own = 0;
    const auto take = [&](std::uint64_t pattern) { return looks_random(pattern) && (own = pattern) != 0; };
    // One within a draw is best, since a generator may skip numbers between two.
    if (find_pattern(take, true) == nullptr) find_pattern(take, false);
    std::vector<std::uint64_t> others = context_.peers.all_gather_one(own, {"initialize the model"});
    others.erase(others.begin() + context_.peers.rank());
    std::erase(others, 0);
    std::sort(others.begin(), others.end());
    context_.peers.together("initialize the model", [&] {
      const Draw* draw =
          find_pattern([&](std::uint64_t pattern) { return std::ranges::binary_search(others, pattern); }, false);
      if (draw == nullptr || follows_its_arguments(*draw, hooks)) return;
      throw UsageError(
          "the first values of " + in_quotes(context_.manifest.name(draw->param)) +
          " repeat those that another rank drew: initialize() ignores its offset, and the ranks' generators "
          "are seeded alike. Use fill_normal() or fill_uniform(), which are right on any number of ranks");
    });
  }

 private:
  static constexpr std::size_t most_kept = 1 << 16;
  static constexpr std::size_t pattern_bits = 64;

  /// One call of the initializer.
  struct Draw {
    ParamId param;
    std::int64_t offset;
    std::size_t size;
    std::size_t begin, kept;  ///< Where its first values are in `kept_`.
  };

  static bool looks_random(std::uint64_t pattern) {
    for (std::size_t period = 1; period <= pattern_bits / 2; ++period) {
      if ((pattern ^ pattern >> period) << period == 0) return false;
    }
    return std::popcount(pattern) >= 12 && std::popcount(~pattern) >= 12;
  }

  /// The draw in the middle of the first pattern that `wanted` accepts.
  const Draw* find_pattern(FunctionRef<bool(std::uint64_t)> wanted, bool within_a_draw) const {
    std::uint64_t pattern = 0;
    const Draw* draw = draws_.data();
    for (std::size_t i = 1; i < kept_.size(); ++i) {
      pattern = pattern << 1 | (kept_[i - 1] < kept_[i] ? 1U : 0U);
      if (i < pattern_bits) continue;
      while (draw->begin + draw->kept <= i - pattern_bits / 2) ++draw;
      const bool within = draw->begin <= i - pattern_bits && i < draw->begin + draw->kept;
      if ((within || !within_a_draw) && wanted(pattern)) return draw;
    }
    return nullptr;
  }

  [[nodiscard]] bool follows_its_arguments(const Draw& draw, const ModelHooks& hooks) const {
    const auto gives_the_same = [&](std::int64_t offset, std::size_t size) {
      std::vector<float> values(size);
      hooks.initialize(hooks.model, draw.param, offset, values);
      return std::memcmp(values.data(), &kept_[draw.begin], std::min(size, draw.kept) * sizeof(float)) == 0;
    };
    if (!gives_the_same(draw.offset, draw.size)) return false;
    const bool whole = static_cast<std::int64_t>(draw.size) == context_.manifest.whole_size(draw.param);
    return whole || !gives_the_same(draw.offset + 1, draw.size - 1);
  }

  Context& context_;
  std::vector<Draw> draws_;
  std::vector<float> kept_;
};

}  // namespace zerocore::detail
