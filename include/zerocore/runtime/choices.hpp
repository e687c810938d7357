// From a Config's enumerators to the policies that they name.
#pragma once

#include <algorithm>
#include <type_traits>
#include <vector>

#include <zerocore/binding/formats.hpp>
#include <zerocore/kernels/state_kernels.hpp>
#include <zerocore/storage/cast_on_gather.hpp>
#include <zerocore/storage/compact_moments.hpp>
#include <zerocore/storage/no_master.hpp>
#include <zerocore/storage/split24_master.hpp>
#include <zerocore/storage/split_master.hpp>
#include <zerocore/update/adam.hpp>
#include <zerocore/update/lamb.hpp>
#include <zerocore/update/lion.hpp>
#include <zerocore/update/nor_muon.hpp>
#include <zerocore/update/sgd.hpp>

#include <zerocore/runtime/names.hpp>

namespace zerocore::detail::runtime {

template <auto Enumerator, class T>
struct Choice {
  static constexpr auto value = Enumerator;
  static constexpr bool built = is_built(Enumerator);
  using Type = T;
};

/// `visit(enumerator, see)` calls `see` on the Choice for it.
template <class... All>
struct Choices {
  template <class Enum, class See>
  static void visit(Enum value, const See& see) {
    static_cast<void>(runtime::name_of(value));  // checks it
    ((All::value == value ? see(All{}) : void()), ...);
  }
};

using Precisions = Choices<Choice<Config::Precision::bf16, bf16>, Choice<Config::Precision::f16, f16>,
                           Choice<Config::Precision::f32, float>>;
using Masters = Choices<Choice<Config::Master::split, SplitMaster>, Choice<Config::Master::f32, Fp32Master>,
                        Choice<Config::Master::cast_on_gather, CastOnGather>,
                        Choice<Config::Master::split24, Split24Master>, Choice<Config::Master::none, NoMaster>>;
using MomentStorages =
    Choices<Choice<Config::Moments::f32, Fp32Moments>, Choice<Config::Moments::compact, CompactMoments>>;
using Rules =
    Choices<Choice<Config::Rule::adamw, AdamW>, Choice<Config::Rule::adam, Adam>, Choice<Config::Rule::sgd, Sgd>,
            Choice<Config::Rule::lion, Lion>, Choice<Config::Rule::lamb, Lamb>, Choice<Config::Rule::muon, Muon>,
            Choice<Config::Rule::normuon, NorMuon>>;

/// The rules that a Config's groups have, each once.
inline std::vector<Config::Rule> rules_of(const Config& config) {
  std::vector<Config::Rule> rules;
  for (const GroupConfig& group : config.options.groups) {
    const Config::Rule rule = group.rule.value_or(config.rule);
    if (std::ranges::count(rules, rule) == 0) rules.push_back(rule);
  }
  return rules.empty() ? std::vector{config.rule} : rules;
}

/// How one kind of chunk is stored.
struct Stored {
  Config::Precision precision;
  Config::Master master;
  Config::Moments moments;

  static Stored of(const Config& config) {
    const Config::Master usual =
        config.precision == Config::Precision::bf16 ? Config::Master::split : Config::Master::f32;
    return {config.precision, config.master.value_or(usual), config.moments};
  }

  /// For `keep_fp32` parameters.
  [[nodiscard]] Stored in_fp32() const { return {Config::Precision::f32, master, moments}; }
};

/// Whether state loses bits in these storages.
template <class Master, class Moments>
inline constexpr bool is_lossy =
    std::is_same_v<Master, Split24Master> || std::is_same_v<Master, NoMaster> || !std::is_same_v<Moments, Fp32Moments>;

/// Calls `see.operator()<Weight, Master, Moments, built>()`.
template <class See>
void with_storage(const Stored& stored, const See& see) {
  Precisions::visit(stored.precision, [&]<class W>(W) {
    Masters::visit(stored.master, [&]<class M>(M) {
      MomentStorages::visit(stored.moments, [&]<class S>(S) {
        using Weight = typename W::Type;
        using Master = MasterOf<Weight, typename M::Type>;
        if constexpr (StoresMasterOf<Master, Weight>) {
          // Any model may have fp32 parameters.
          constexpr bool has_kernels = S::built && (std::is_same_v<Weight, float> || (W::built && M::built));
          see.template operator()<Weight, Master, typename S::Type, has_kernels>();
        } else {
          fail<UsageError>("the master storage '", runtime::name_of(M::value), "' cannot hold ",
                           runtime::name_of(W::value), " weights");
        }
      });
    });
  });
}

/// Calls `see` on a StateView, if its kernels are built. CastOnGather's kernels write weights wherever there are any,
/// so they serve Fp32Master too.
template <class See>
void with_view(const Stored& stored, const See& see) {
  with_storage(stored, [&]<class Weight, class Master, class Moments, bool Built>() {
    using Kernels = std::conditional_t<std::is_same_v<Master, Fp32Master>, CastOnGather, Master>;
    if constexpr (Built) see(StateView<Weight, Kernels, Moments>{});
  });
}

}  // namespace zerocore::detail::runtime
