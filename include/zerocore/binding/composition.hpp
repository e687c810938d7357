#pragma once

#include <memory>
#include <string_view>
#include <type_traits>
#include <vector>

#include <zerocore/binding/hardware.hpp>
#include <zerocore/binding/policy_bindings.hpp>
#include <zerocore/numeric/half.hpp>

namespace zerocore::detail {

struct Arithmetic;

/// Its address stands for the type, even without RTTI, and across shared libraries that hide their symbols.
template <class T>
#if !defined(__CUDACC__)  // nvcc refuses the attribute for a type in an unnamed namespace
__attribute__((visibility("default")))
#endif
inline char type_tag = 0;

/// One optimizer's policies, as the engine sees them. It owns all that `make` and `bind` give, and destroys the latest
/// first, but the device last of all.
class Composition {
 public:
  Hardware* hardware = nullptr;
  Transport* transport = nullptr;
  AnySharding* sharding = nullptr;
  AnyPlacement* placement = nullptr;
  AnyScaler* scaler = nullptr;
  AnyNorm* norm = nullptr;
  AnyUpdate* update = nullptr;
  Listener* listener = nullptr;
  bool is_observed = false;  ///< If not, no event is made.

  DataType precision = DataType::f32;
  std::string_view master_storage;
  std::string_view moment_storage;
  Arithmetic* arithmetic = nullptr;

  Composition();
  Composition(Composition&&) noexcept;
  ~Composition();

  template <class T, class... Arguments>
  T* make(Arguments&&... arguments) {
    T* const object = new T(static_cast<Arguments&&>(arguments)...);
    own(object, [](void* owned) { delete static_cast<T*>(owned); });
    return object;
  }

  /// Puts the policy that `give()` gives behind its interface, as a `Bound<Policy>(policy, arguments...)`. The policy
  /// need not be movable.
  template <template <class> class Bound, class Give, class... Arguments>
  auto* bind(const Give& give, const Arguments&... arguments) {
    using Policy = decltype(give());
    struct Owner {
      explicit Owner(const Give& from, const Arguments&... rest) : policy(from()), bound(policy, rest...) {}

      Policy policy;
      Bound<Policy> bound;
    };
    auto* const owner = make<Owner>(give, arguments...);
    label_last(&type_tag<Policy>, __builtin_addressof(owner->policy), std::is_base_of_v<Hardware, Bound<Policy>>);
    return &owner->bound;
  }

  template <class Policy>
  [[nodiscard]] const Policy& instance() const {
    return *static_cast<const Policy*>(find(&type_tag<Policy>, type_name<Policy>()));
  }

  [[nodiscard]] std::vector<PolicyState> states() const;

 private:
  struct Owned {
    std::shared_ptr<void> object;
    const char* tag = nullptr;
    const void* policy = nullptr;
  };

  void own(void* object, void (*destroy)(void*));
  void label_last(const char* tag, const void* policy, bool is_device);
  [[nodiscard]] const void* find(const char* tag, std::string_view type) const;

  std::vector<Owned> owned_;
};

}  // namespace zerocore::detail

#if defined(ZEROCORE_DETAIL_DEFINES_CORE)
#include <zerocore/binding/composition.ipp>
#endif
