#pragma once

#include "execution_policy.h"

namespace thrust {

template <class Iterator, class Count, class Body>
void for_each_n(const cuda::Policy& policy, Iterator first, Count count, Body body) {
  policy.run([=] {
    for (Count i = count; i-- > 0;) body(first[i]);
  });
}

}  // namespace thrust
