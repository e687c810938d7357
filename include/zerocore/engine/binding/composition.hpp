#pragma once

#include <cstddef>
#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include <zerocore/engine/binding/hardware.hpp>
#include <zerocore/engine/binding/policy_bindings.hpp>
#include <zerocore/engine/reporter.hpp>
#include <zerocore/numeric/half.hpp>

namespace zerocore::detail {

struct Arithmetic;

/// Its address stands for the type, even without RTTI, and across shared libraries that hide their symbols.
template <class T>
#if !defined(__CUDACC__)  // nvcc refuses the attribute for a type in an unnamed namespace
__attribute__((visibility("default")))
#endif
inline char type_tag = 0;

/// One optimizer's policies, as the engine sees them. They are destroyed from the last up, so the device outlives all.
class Composition {
 public:
  std::shared_ptr<Hardware> hardware;
  std::shared_ptr<Transport> transport;
  std::shared_ptr<AnySharding> sharding;
  std::shared_ptr<AnyPlacement> placement;
  std::shared_ptr<AnyScaler> scaler;
  std::shared_ptr<AnyNorm> norm;
  std::shared_ptr<AnyUpdate> update;
  std::shared_ptr<Listener> listener;  ///< Null without an observer.

  DataType precision = DataType::f32;
  std::string_view master_storage;
  std::string_view moment_storage;
  std::shared_ptr<Arithmetic> arithmetic;

  /// Puts the policy that `make()` gives behind its interface, as a `Bound<Policy>(policy, arguments...)` that owns it.
  /// The policy need not be movable.
  template <template <class> class Bound, class Make, class... Arguments>
  auto bind(const Make& make, const Arguments&... arguments) {
    using Policy = decltype(make());
    struct Owner {
      explicit Owner(const Make& give, const Arguments&... rest) : policy(give()), bound(policy, rest...) {}

      Policy policy;
      Bound<Policy> bound;
    };
    const auto owner = std::make_shared<Owner>(make, arguments...);
    instances_.emplace_back(&type_tag<Policy>, std::addressof(owner->policy));
    return std::shared_ptr<Bound<Policy>>(owner, &owner->bound);
  }

  /// The policy that was bound in this turn, from 0.
  [[nodiscard]] void* instance(std::size_t turn) const { return instances_[turn].second; }

  template <class Policy>
  [[nodiscard]] const Policy& instance() const {
    for (const auto& [tag, address] : instances_) {
      if (tag == &type_tag<Policy>) return *static_cast<const Policy*>(address);
    }
    throw UsageError(text("this optimizer has no policy of the type ", type_name<Policy>()));
  }

  [[nodiscard]] ZEROCORE_DETAIL_RARE std::vector<PolicyState> states() const {
    return {scaler->state(),
            norm->state(),
            update->state(),
            placement->state(),
            {"master storage", master_storage},
            {"moment storage", moment_storage}};
  }

 private:
  std::vector<std::pair<const char*, void*>> instances_;
};

}  // namespace zerocore::detail
