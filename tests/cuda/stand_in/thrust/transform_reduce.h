#pragma once

#include "execution_policy.h"

namespace thrust {

template <class Iterator, class Term, class T, class Combine>
T transform_reduce(const cuda::Policy& policy, Iterator first, Iterator last, Term term, T total, Combine combine) {
  char* const workspace = policy.allocate ? policy.allocate(256) : nullptr;
  policy.run([&] {
    if (workspace != nullptr) stand_in::touch(workspace, 256, 256, stand_in::Access::write);
    for (auto i = last - first; i-- > 0;) total = combine(total, term(first[i]));
  });
  return total;
}

}  // namespace thrust
