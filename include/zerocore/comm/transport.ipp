#pragma once

#include <mutex>

namespace zerocore::detail {

ZEROCORE_DETAIL_RARE_CORE void keep_for_ever(Owners& owners) {
  static std::mutex mutex;
  static auto* const kept = new Owners;
  const std::scoped_lock lock(mutex);
  for (std::shared_ptr<void>& owner : owners) kept->push_back(std::move(owner));
}

}  // namespace zerocore::detail
