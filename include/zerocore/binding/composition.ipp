#pragma once

#include <cstddef>
#include <utility>

namespace zerocore::detail {

ZEROCORE_DETAIL_RARE_CORE Composition::Composition() = default;
ZEROCORE_DETAIL_RARE_CORE Composition::Composition(Composition&&) noexcept = default;

ZEROCORE_DETAIL_RARE_CORE Composition::~Composition() {
  while (!owned_.empty()) owned_.pop_back();
}

ZEROCORE_DETAIL_RARE_CORE void Composition::own(void* object, void (*destroy)(void*)) {
  owned_.push_back({{object, destroy}});
}

ZEROCORE_DETAIL_RARE_CORE void Composition::label_last(const char* tag, const void* policy, bool is_device) {
  owned_.back().tag = tag;
  owned_.back().policy = policy;
  for (std::size_t i = owned_.size() - 1; is_device && i > 0; --i) std::swap(owned_[i], owned_[i - 1]);
}

ZEROCORE_DETAIL_CORE const void* Composition::find(const char* tag, std::string_view type) const {
  for (const Owned& each : owned_) {
    if (each.tag == tag) return each.policy;
  }
  fail<UsageError>("this optimizer has no policy of the type ", type);
}

ZEROCORE_DETAIL_RARE_CORE std::vector<PolicyState> Composition::states() const {
  return {scaler->state(),
          norm->state(),
          update->state(),
          placement->state(),
          {"master storage", master_storage},
          {"moment storage", moment_storage}};
}

}  // namespace zerocore::detail
