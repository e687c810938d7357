// The names of a Config's enumerators, and which of them this build has kernels for.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <string_view>

#include <zerocore/runtime/config.hpp>

namespace zerocore::detail::runtime {

/// What the ZEROCORE_RUNTIME_ options of this build name, joined by '+'. CMake defines them.
inline constexpr struct { std::string_view precisions, masters, moments, rules, lossy_rules; } built {
#if defined(ZEROCORE_DETAIL_BUILT_RULES)
  ZEROCORE_DETAIL_BUILT_PRECISIONS, ZEROCORE_DETAIL_BUILT_MASTERS, ZEROCORE_DETAIL_BUILT_MOMENTS,
      ZEROCORE_DETAIL_BUILT_RULES, ZEROCORE_DETAIL_BUILT_LOSSY_RULES
#endif
};

template <std::size_t Count>
struct Names {
  const char* what;
  std::array<const char*, Count> names;
  const char* option = nullptr;  ///< The CMake option that lists those to build, if there is one.
  std::string_view built{};
};

constexpr Names<3> names_of(Config::Precision) {
  return {"precision", {"bf16", "f16", "f32"}, "ZEROCORE_RUNTIME_PRECISIONS", runtime::built.precisions};
}
constexpr Names<5> names_of(Config::Master) {
  return {"master storage",
          {"split", "f32", "cast_on_gather", "split24", "none"},
          "ZEROCORE_RUNTIME_MASTERS",
          runtime::built.masters};
}
constexpr Names<2> names_of(Config::Moments) {
  return {"moment storage", {"f32", "compact"}, "ZEROCORE_RUNTIME_MOMENTS", runtime::built.moments};
}
constexpr Names<7> names_of(Config::Rule) {
  return {"rule",
          {"adamw", "adam", "sgd", "lion", "lamb", "muon", "normuon"},
          "ZEROCORE_RUNTIME_RULES",
          runtime::built.rules};
}
constexpr Names<2> names_of(Config::Sums) { return {"type of sums", {"f32", "as_weights"}}; }
constexpr Names<3> names_of(Config::Scaler) { return {"scaler", {"none", "fixed", "dynamic"}}; }
constexpr Names<2> names_of(Config::Norm) { return {"norm", {"l2", "max"}}; }
constexpr Names<2> names_of(Config::Device) { return {"device", {"host", "cuda"}}; }
constexpr Names<4> names_of(Config::Placement) { return {"placement", {"cuda", "cpu", "automatic", "disk"}}; }

template <class Enum>
constexpr const char* name_of(Enum value) {
  const auto all = names_of(value);
  const auto index = static_cast<std::size_t>(value);
  if (index >= all.names.size()) fail<UsageError>("there is no ", all.what, " number ", static_cast<int>(value));
  return all.names[index];
}

template <class Enum>
constexpr bool is_listed(Enum value, std::string_view list) {
  while (!list.empty()) {
    const std::string_view first = list.substr(0, list.find('+'));
    if (first == name_of(value)) return true;
    list.remove_prefix(std::min(first.size() + 1, list.size()));
  }
  return false;
}

template <class Enum>
constexpr bool is_built(Enum value) {
  return is_listed(value, names_of(value).built);
}

}  // namespace zerocore::detail::runtime
