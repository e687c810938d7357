#pragma once

#include <optional>
#include <string_view>

#include <zerocore/options.hpp>
#include <zerocore/placement/auto_placement.hpp>
#include <zerocore/placement/disk_placement.hpp>
#include <zerocore/runtime/deepspeed.hpp>
#include <zerocore/scaler/dynamic_scale.hpp>

namespace zerocore {

/// The built-in policies and the options, chosen at run time. Its defaults are those of `Policies<>`.
struct Config {
  enum class Precision { bf16, f16, f32 };
  /// The type that gradients are summed in: fp32, or the weights' own.
  enum class Sums { f32, as_weights };
  enum class Master { split, f32, cast_on_gather, split24, none };
  enum class Moments { f32, compact };
  enum class Rule { adamw, adam, sgd, lion, lamb, muon, normuon };
  enum class Scaler { none, fixed, dynamic };
  enum class Norm { l2, max };
  enum class Device { host, cuda };
  enum class Placement { cuda, cpu, automatic, disk };

  /// A group's settings under any built-in rule. One that is unset takes the DeepSpeed file's, if the Config has
  /// one, and otherwise the rule's default. Setting one that the rule does not have is a UsageError.
  struct Group {
    std::optional<double> lr{};
    std::optional<double> beta1{};
    std::optional<double> beta2{};
    std::optional<double> eps{};
    std::optional<double> weight_decay{};
    std::optional<double> momentum{};
    std::optional<double> dampening{};
    std::optional<bool> nesterov{};
    std::optional<double> ns_a{};
    std::optional<double> ns_b{};
    std::optional<double> ns_c{};
    std::optional<int> ns_steps{};
    std::optional<bool> match_rms_adamw{};
    std::optional<bool> polar_express{};
    std::optional<double> min_coeff{};
    std::optional<double> max_coeff{};
    std::optional<bool> debias_moments{};
    std::optional<bool> debias_rate{};
    std::optional<bool> eps_inside_sqrt{};
    std::optional<Rule> rule{};  ///< By default, the Config's.
  };

  Precision precision = Precision::bf16;
  Sums sums = Sums::f32;
  std::optional<Master> master{};  ///< By default `split` for bf16, and `f32` for f16. fp32 weights need none.
  Moments moments = Moments::f32;
  Rule rule = Rule::adamw;  ///< Of the groups that name none.

  int stage = 2;
  /// Shards within each run of this many ranks and replicates across them, as HybridShard does. 0 means all ranks.
  int shards = 0;

  std::optional<Scaler> scaler{};  ///< By default `dynamic` for f16, and otherwise `none`.
  DynamicScale::Options scale{};   ///< For a `dynamic` scaler. A `fixed` one takes only `initial`.
  Norm norm = Norm::l2;

  Device device = Device::host;
  void* stream = nullptr;                ///< The model's cudaStream_t. Null is the legacy default stream.
  std::optional<Placement> placement{};  ///< By default, where the model computes.
  CpuPlacement cpu_placement{};
  AutoPlacement::Options auto_placement{};
  DiskPlacement::Options disk_placement{};

  Options<Group> options{};

  /// What else the file said, if this was read from one. The optimizer takes its groups' defaults and rates
  /// from it.
  std::optional<DeepSpeedFile> deepspeed{};

  /// Reads a DeepSpeed configuration. A key that cannot be honoured is a UsageError that names it.
  [[nodiscard]] static Config from_deepspeed(std::string_view json_text, const DeepSpeedAuto& autos = {});

  /// An enumerator of any enumeration above, from its name: `Config::parse<Config::Rule>("lion")`. Any other name is a
  /// UsageError that lists the choices.
  template <class Enum>
  [[nodiscard]] static Enum parse(std::string_view name);
};

using GroupConfig = Config::Group;

/// The enumerator's name.
const char* to_string(Config::Precision value);
const char* to_string(Config::Sums value);
const char* to_string(Config::Master value);
const char* to_string(Config::Moments value);
const char* to_string(Config::Rule value);
const char* to_string(Config::Scaler value);
const char* to_string(Config::Norm value);
const char* to_string(Config::Device value);
const char* to_string(Config::Placement value);

}  // namespace zerocore
