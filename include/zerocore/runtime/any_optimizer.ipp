// A Config's enumerators as text, and the policies and the plan that it stands for.
#include <string>
#include <utility>

#include <zerocore/binding/default_bindings.hpp>
#include <zerocore/binding/matrix_phase.hpp>
#include <zerocore/norm/max_norm.hpp>
#include <zerocore/plan.hpp>
#include <zerocore/scaler/static_scale.hpp>

#include <zerocore/runtime/any_update.hpp>
#include <zerocore/runtime/deepspeed/groups.hpp>
#include <zerocore/runtime/kernels.hpp>

namespace zerocore {
namespace detail::runtime {
namespace {

/// The Config's stage, over its groups of ranks.
struct Staged {
  ShardPlan chosen;

  [[nodiscard]] ShardPlan plan(const ShardContext&) const { return chosen; }
};

/// Throws for a number that is no enumerator.
template <class Enum>
Enum checked(Enum value) {
  static_cast<void>(to_string(value));
  return value;
}

bool on_gpu(const Config& config) { return checked(config.device) == Config::Device::cuda; }

template <class Enum>
void require_built(Enum value) {
  if (is_built(checked(value))) return;
  const auto names = names_of(value);
  fail<UsageError>("the ", names.what, " '", to_string(value), "' was not built into zerocore::runtime: add it to ",
                   "the CMake option ", names.option, ", which now has '", names.built, "'");
}

Formats formats_of(const Config& config) {
  Formats formats;
  with_storage(Stored::of(config), [&]<class Weight, class Master, class Moments, bool>() {
    const DataType sums = checked(config.sums) == Config::Sums::f32 ? DataType::f32 : data_type<Weight>;
    formats = storage_formats<Weight, Master, Moments>(sums);
  });
  const std::vector<Config::Rule> rules = rules_of(config);
  for (const Config::Rule rule : rules)
    Rules::visit(rule, [&]<class R>(R) { add_rule(formats, std::type_identity<typename R::Type>()); });
  if (rules.size() == 1) return formats;
  for (const GroupConfig& group : config.options.groups)
    formats.rule_of_group.push_back(
        to_size(std::ranges::find(rules, group.rule.value_or(config.rule)) - rules.begin()));
  return formats;
}

void choose_layout(Composition& c, const Config& config) {
  if (config.stage < 0 || config.stage > 3) fail<UsageError>("stage is ", config.stage, ", but must be 0 to 3");
  if (!c.sharding) c.sharding = c.bind<BoundSharding>([&] { return Staged{{config.stage, config.shards}}; });

  using enum Config::Placement;
  const Config::Placement placement = checked(config.placement.value_or(on_gpu(config) ? cuda : cpu));
  if (!c.placement && placement == cuda) c.placement = c.bind<BoundPlacement>([] { return CudaPlacement(); });
  if (!c.placement && placement == cpu) c.placement = c.bind<BoundPlacement>([&] { return config.cpu_placement; });
  if (!c.placement && placement == disk)
    c.placement = c.bind<BoundPlacement>([&] { return DiskPlacement(config.disk_placement); });
  if (!c.placement) c.placement = c.bind<BoundPlacement>([&] { return AutoPlacement(config.auto_placement); });
  if (c.placement->needs_accelerator() && !on_gpu(config)) {
    throw UsageError("this placement needs a GPU: set the Config's device to cuda, or its placement to cpu");
  }
}

void choose_scaler_and_norm(Composition& c, const Config& config) {
  using enum Config::Scaler;
  const Config::Scaler scaler =
      checked(config.scaler.value_or(config.precision == Config::Precision::f16 ? dynamic : none));
  if (!c.scaler && scaler == none) c.scaler = c.bind<BoundScaler>([] { return NoScale(); });
  if (!c.scaler && scaler == dynamic) c.scaler = c.bind<BoundScaler>([&] { return DynamicScale(config.scale); });
  if (!c.scaler) c.scaler = c.bind<BoundScaler>([&] { return StaticScale(static_cast<float>(config.scale.initial)); });

  if (!c.norm && checked(config.norm) == Config::Norm::l2) c.norm = c.bind<BoundNorm>([] { return L2Norm(); });
  if (!c.norm) c.norm = c.bind<BoundNorm>([] { return MaxNorm(); });
}

RuleCode host_code(Composition& c, const Config& config, Config::Rule rule, const UpdateOfAnyHyper& update) {
  const Stored stored = Stored::of(config);
  require_built(rule);
  with_storage(stored, [&]<class Weight, class Master, class Moments, bool>() {
    if (!is_lossy<Master, Moments> || is_listed(rule, runtime::built.lossy_rules)) return;
    fail<UsageError>("the rule '", to_string(rule), "' was not built into zerocore::runtime for storages that round: ",
                     "add it to the CMake option ZEROCORE_RUNTIME_LOSSY_RULES");
  });
  AnyRule* bound = nullptr;
  Rules::visit(rule, [&]<class R>(R) {
    using Rule = typename R::Type;
    bound = c.bind<BoundRule>([] { return Rule(); }, &update, &UpdateOfAnyHyper::settings<Rule>);
  });
  const auto code_for = [&](const Stored& chunk) {
    return ChunkCode{codec(c, chunk), gradient_kernels<void>(c, nullptr, chunk.precision, config.sums),
                     state_kernels<void>(c, nullptr, rule, chunk, *bound)};
  };
  return {bound, code_for(stored), code_for(stored.in_fp32())};
}

void choose_arithmetic(Composition& c, const Config& config) {
  const Stored stored = Stored::of(config);
  c.arithmetic = c.make<Arithmetic>(Arithmetic{formats_of(config)});
  require_built(config.precision);
  if (config.precision != Config::Precision::f32) require_built(stored.master);
  require_built(config.moments);

  with_storage(stored, [&]<class Weight, class Master, class Moments, bool>() {
    c.precision = data_type<Weight>;
    c.master_storage = type_name<Master>();
    c.moment_storage = type_name<Moments>();
  });
  auto* const update = c.make<UpdateOfAnyHyper>(config);
  c.update = update;
  for (const Config::Rule rule : rules_of(config)) c.arithmetic->rules.push_back(host_code(c, config, rule, *update));
  c.arithmetic->untrainable.codec = untrainable_codec(c, config.precision);
  if (c.arithmetic->formats.has_matrix_rule()) c.arithmetic->matrices = host_matrices(c);
}

void choose_device(Given& given, const Config& config) {
  Composition& c = given.policies;
  if (!c.transport) c.transport = c.bind<BoundTransport>([] { return SingleRank(); });
  if (on_gpu(config)) {
    if (c.hardware) throw UsageError("AnyOptimizer was given a device in host memory, but the Config's device is cuda");
    return add_gpu(given, config);
  }
  if (given.moves_device_memory)
    throw UsageError("this communicator is for a GPU's memory: set the Config's device to cuda");
  if (!c.hardware) c.hardware = c.bind<BoundHardware>([] { return HostDevice(); });
}

Composition policies_of(const Config& config, Given given) {
  choose_layout(given.policies, config);
  choose_scaler_and_norm(given.policies, config);
  choose_arithmetic(given.policies, config);
  choose_device(given, config);
  return std::move(given.policies);
}

Plan plan_of(const Manifest& manifest, int ranks, const Config& config, Composition& c) {
  choose_layout(c, config);
  return make_plan(manifest, ranks, formats_of(config), settings_of(config.options), *c.sharding, *c.placement,
                   on_gpu(config));
}

}  // namespace

Composed compose(const Config& config, Given given, const ModelHooks& model) {
  if (!config.deepspeed) return {policies_of(config, std::move(given)), model};
  auto* const groups = given.policies.make<deepspeed::Groups>(config);
  return {policies_of(groups->config(), std::move(given)), groups->follow(model), groups};
}

Plan plan(const Manifest& manifest, int ranks, const Config& config, Given given) {
  if (!config.deepspeed) return plan_of(manifest, ranks, config, given.policies);
  deepspeed::Groups groups(config);
  Manifest assigned = manifest;
  groups.assign(assigned);
  return plan_of(assigned, ranks, groups.config(), given.policies);
}

}  // namespace detail::runtime

void AnyOptimizer::set_learning_rates(const DeepSpeedFile& file, std::int64_t applied_steps) {
  if (!file_groups_) throw UsageError("set_learning_rates() needs an optimizer whose Config has a DeepSpeed file");
  for (std::size_t index = 0; index < group_count(); ++index)
    group(index).lr = file_groups_->rate(file, applied_steps, index);
}

double AnyOptimizer::rate_among_all(std::size_t group, double rate) const {
  return file_groups_ ? file_groups_->rate_among_all(group, rate) : rate;
}

void AnyOptimizer::check_rate_alone(std::size_t group, double rate) const {
  if (file_groups_) file_groups_->check_rate_alone(group, rate);
}

template <class Enum>
Enum Config::parse(std::string_view name) {
  constexpr auto all = detail::runtime::names_of(Enum{});
  std::string choices;
  for (std::size_t i = 0; i < all.names.size(); ++i) {
    if (name == all.names[i]) return static_cast<Enum>(i);
    choices += (i == 0 ? "" : i + 1 < all.names.size() ? ", " : " or ") + std::string(all.names[i]);
  }
  detail::fail<UsageError>("the ", all.what, " must be ", choices, ", not ", detail::in_quotes(name));
}

template Config::Precision Config::parse(std::string_view);
template Config::Sums Config::parse(std::string_view);
template Config::Master Config::parse(std::string_view);
template Config::Moments Config::parse(std::string_view);
template Config::Rule Config::parse(std::string_view);
template Config::Scaler Config::parse(std::string_view);
template Config::Norm Config::parse(std::string_view);
template Config::Device Config::parse(std::string_view);
template Config::Placement Config::parse(std::string_view);

const char* to_string(Config::Precision value) { return detail::runtime::name_of(value); }
const char* to_string(Config::Sums value) { return detail::runtime::name_of(value); }
const char* to_string(Config::Master value) { return detail::runtime::name_of(value); }
const char* to_string(Config::Moments value) { return detail::runtime::name_of(value); }
const char* to_string(Config::Rule value) { return detail::runtime::name_of(value); }
const char* to_string(Config::Scaler value) { return detail::runtime::name_of(value); }
const char* to_string(Config::Norm value) { return detail::runtime::name_of(value); }
const char* to_string(Config::Device value) { return detail::runtime::name_of(value); }
const char* to_string(Config::Placement value) { return detail::runtime::name_of(value); }

}  // namespace zerocore
