// Config::from_deepspeed. The keys, their defaults and their meanings are those of DeepSpeed 0.20.

#include <cmath>
#include <limits>
#include <memory>
#include <ostream>
#include <zerocore/runtime/config.hpp>

#include <zerocore/runtime/deepspeed/loop.hpp>
#include <zerocore/runtime/deepspeed/other_keys.hpp>

namespace zerocore {
namespace detail::deepspeed {
namespace {

void fill_autos(Ledger& ledger, const DeepSpeedAuto& autos) {
  ledger.fill_auto("train_micro_batch_size_per_gpu", autos.per_device_train_batch_size);
  ledger.fill_auto("gradient_accumulation_steps", autos.gradient_accumulation_steps);
  ledger.fill_auto("gradient_clipping", autos.max_grad_norm);
  ledger.fill_auto("optimizer.params.lr", autos.learning_rate);
  ledger.fill_auto("optimizer.params.betas", Json::array({autos.adam_beta1, autos.adam_beta2}));
  ledger.fill_auto("optimizer.params.eps", autos.adam_epsilon);
  ledger.fill_auto("optimizer.params.weight_decay", autos.weight_decay);
  ledger.fill_auto("scheduler.params.warmup_min_lr", 0);
  ledger.fill_auto("scheduler.params.warmup_max_lr", autos.learning_rate);
  ledger.fill_auto("fp16.enabled", autos.fp16);
  ledger.fill_auto("bf16.enabled", autos.bf16);
  ledger.fill_auto("bfloat16.enabled", autos.bf16);
  ledger.fill_auto("amp.enabled", false);  // the Trainer no longer uses Apex
}

void read_precision(Ledger& ledger, Config& config) {
  const bool has_new_name = ledger.has("bf16");
  if (has_new_name) ledger.claim_block("bfloat16", Treatment::needless, "bf16 overrides it");
  const Section bf16(ledger, has_new_name || !ledger.has("bfloat16") ? "bf16." : "bfloat16.");
  const bool is_bf16 = bf16.flag("enabled").value_or(false);
  const bool is_f16 = Section(ledger, "fp16.").flag("enabled").value_or(false);
  if (is_bf16 && is_f16) bf16.refuse("enabled", "fp16.enabled is true as well");
  config.precision = is_f16 ? Config::Precision::f16 : is_bf16 ? Config::Precision::bf16 : Config::Precision::f32;
}

std::optional<Config::Precision> read_type(const Section& section, const char* name) {
  const auto type = section.choice(name, {"fp32", "bf16", "fp16", "float32", "bfloat16", "float16", "float", "half",
                                          "torch.float32", "torch.bfloat16", "torch.float16"});
  if (!type) return std::nullopt;
  if (type->ends_with("32") || type == "float") return Config::Precision::f32;
  return type->find("bf") != type->npos ? Config::Precision::bf16 : Config::Precision::f16;
}

void read_gradient_types(Ledger& ledger, Config& config) {
  const Section types(ledger, "data_types.");
  if (read_type(types, "param_dtype").value_or(config.precision) != config.precision) {
    types.refuse("param_dtype", "it must be the type that fp16.enabled and bf16.enabled choose");
  }
  const auto asks_for_f32 = [&](const Section& section, const char* name) {
    const Config::Precision type = read_type(section, name).value_or(config.precision);
    if (type != config.precision && type != Config::Precision::f32) {
      section.refuse(name, "it must be fp32 or the weights' type");
    }
    return type == Config::Precision::f32;
  };
  const bool sums_in_f32 = asks_for_f32(types, "grad_accum_dtype");
  const Section top(ledger, "", Treatment::honoured, "if this or grad_accum_dtype is fp32, so are all sums");
  const bool reduces_in_f32 = asks_for_f32(top, "communication_data_type");
  config.sums = sums_in_f32 || reduces_in_f32 ? Config::Sums::f32 : Config::Sums::as_weights;
}

void read_scaler(Ledger& ledger, Config& config) {
  const auto dynamic_keys = {"initial_scale_power", "loss_scale_window", "hysteresis", "consecutive_hysteresis",
                             "min_loss_scale"};
  const Section fp16(ledger, "fp16.");
  if (config.precision != Config::Precision::f16) {
    const Section unused = fp16.as(Treatment::needless, "fp16 is off");
    unused.accept(dynamic_keys);
    unused.accept({"loss_scale", "auto_cast", "fp16_master_weights_and_grads"});
    return;
  }
  DynamicScale::Options& scale = config.scale;
  if (const double fixed = fp16.number("loss_scale").value_or(0); fixed > 0) {
    config.scaler = Config::Scaler::fixed;
    scale.initial = fixed;
    fp16.as(Treatment::needless, "the scale is fixed").accept(dynamic_keys);
    return;
  }
  config.scaler = Config::Scaler::dynamic;
  scale.initial = std::exp2(fp16.integer("initial_scale_power", -126, 127).value_or(16));
  scale.interval = fp16.as(Treatment::honoured, "DeepSpeed waits one step more at the start and after an overflow")
                       .integer("loss_scale_window", 1)
                       .value_or(1000);
  scale.hysteresis = fp16.integer("hysteresis", 1).value_or(2);
  scale.min = fp16.number("min_loss_scale", std::numeric_limits<float>::min()).value_or(1);
  scale.max = 0x1p127;  // DeepSpeed has no ceiling
  if (scale.min > scale.initial) fp16.refuse("min_loss_scale", text("it is above the first scale, ", scale.initial));
  if (fp16.flag("consecutive_hysteresis").value_or(false) && scale.hysteresis > 1) {
    fp16.refuse("consecutive_hysteresis", "hysteresis is restored here only when the scale grows");
  }
}

void read_nvme(const Section& block, Config& config) {
  config.placement = Config::Placement::disk;
  std::filesystem::path& folder = config.disk_placement.folder;
  block.require("nvme_path");
  const std::optional<std::string> path = block.words("nvme_path");
  if (path && !folder.empty() && folder != *path)
    block.refuse("nvme_path", "weights and optimizer state share one file here, so both paths must be the same");
  if (path) folder = *path;
}

void read_offload(Ledger& ledger, Config& config, const std::string& block, const char* old_name, bool applies) {
  const Section zero = applies ? Section(ledger, "zero_optimization.")
                               : Section(ledger, "zero_optimization.", Treatment::needless, "it is for stage 3");
  const std::string device_key = block + ".device";
  const auto device = zero.choice(device_key.c_str(), {"none", "cpu", "nvme"});
  const auto old_switch = zero.flag(old_name);
  if (!applies) return;
  if (device && old_switch) zero.refuse(old_name, text("it is the old form of ", block, ", which is given too"));
  if (device == "nvme") return read_nvme(Section(ledger, "zero_optimization." + block + "."), config);
  if (!config.placement && (device == "cpu" || old_switch == true)) config.placement = Config::Placement::cpu;
}

void read_zero(Ledger& ledger, Config& config) {
  const Section zero(ledger, "zero_optimization.");
  config.stage = static_cast<int>(zero.integer("stage", 0, 3).value_or(0));
  if (const Entry* old_form = ledger.find("zero_optimization"); old_form != nullptr && old_form->value.is_boolean()) {
    config.stage = Section(ledger, "").flag("zero_optimization") == true ? 1 : 0;
  }
  const Section stage3 = config.stage == 3 ? zero : zero.as(Treatment::needless, "it is for stage 3");
  const std::int64_t shards = stage3.integer("mics_shard_size", -1, std::numeric_limits<int>::max()).value_or(0);
  if (config.stage == 3 && shards > 0) config.shards = static_cast<int>(shards);
  read_offload(ledger, config, "offload_optimizer", "cpu_offload", true);
  read_offload(ledger, config, "offload_param", "cpu_offload_param", config.stage == 3);

  Options<GroupConfig>& options = config.options;
  options.overlap = zero.flag("overlap_comm").value_or(config.stage == 3);
  if (zero.as(Treatment::honoured, "as gradient_bits = 4").flag("zero_quantized_gradients") == true)
    options.gradient_bits = 4;
  if (zero.as(Treatment::honoured, "as weight_bits = 8").flag("zero_quantized_weights") == true)
    options.weight_bits = 8;
  if (zero.flag("ignore_unused_parameters") == false) options.missing_gradient = MissingGradient::error;
  if (!zero.as(Treatment::needless, "chunk_bytes keeps its default").take_auto("reduce_bucket_size")) {
    const auto elements = zero.as(Treatment::honoured, "as chunk_bytes").integer("reduce_bucket_size", 1);
    if (elements) options.chunk_bytes = *elements * (config.precision == Config::Precision::f32 ? 4 : 2);
  }
  for (const char* name : {"stage3_prefetch_bucket_size", "prefetch_bucket_size"}) {
    if (zero.as(Treatment::needless, "prefetch_depth counts units").number(name) != 0.0) continue;
    stage3.accept({name});
    options.prefetch_depth = 0;
  }
}

void read_clipping(Ledger& ledger, Config& config) {
  const Section top(ledger, "");
  const double limit = top.number("gradient_clipping", -Section::unbounded).value_or(1);
  if (limit > 0) config.options.max_grad_norm = limit;
  if (const Entry* entry = ledger.find("gradient_clipping"); entry != nullptr && entry->value.is_null()) {
    top.refuse("gradient_clipping", "it must be a number; 0 does not clip");
  }
}

void insist(const Section& params, const char* name, bool value, const char* reason) {
  if (params.flag(name) == !value) params.refuse(name, reason);
}

/// The parameters of DeepSpeed's and PyTorch's optimizers that do not pick a number of the rule.
void read_optimizer_switches(const Section& params) {
  params.as(Treatment::needless, "it chooses among implementations")
      .accept({"set_grad_none", "foreach", "fused", "capturable", "differentiable"});
  insist(params, "amsgrad", false, "there is no AMSGrad here");
  insist(params, "maximize", false, "negate the loss instead");
}

void read_betas(const Section& params, GroupConfig& group, double usual_beta2) {
  const auto betas = params.betas("betas").value_or(std::array{0.9, usual_beta2});
  group.beta1 = betas[0];
  group.beta2 = betas[1];
}

/// FusedLamb takes the trust ratio from the moments as they are, and puts their bias correction in the rate.
void read_lamb(const Section& params, GroupConfig& group) {
  group.eps = params.number("eps").value_or(1e-8);
  group.min_coeff = params.number("min_coeff").value_or(0.01);
  group.max_coeff = params.number("max_coeff", std::numeric_limits<float>::min()).value_or(10);
  group.debias_moments = false;
  group.debias_rate = params.flag("bias_correction").value_or(true);
  group.eps_inside_sqrt = params.flag("eps_inside_sqrt").value_or(false);
}

/// Returns the settings of the Adam that takes the other parameters.
GroupConfig read_muon(const Section& params, GroupConfig& group) {
  const std::optional<double> shared = params.number("lr");
  group.lr = params.number("muon_lr").value_or(shared.value_or(0.02));
  group.momentum = params.number("momentum").value_or(0.95);
  group.weight_decay = params.number("weight_decay").value_or(0);
  const Section method = params.as(Treatment::needless, "it chooses among implementations");
  method.choice("ns_method", {"gram", "standard"});
  method.accept({"torch_adam", "foreach"});
  insist(params, "per_head_muon", false, "leave it out, and declare each head as one of a ParamSpec's matrices");

  GroupConfig adam{.lr = params.number("adam_lr").value_or(shared.value_or(3e-4)),
                   .eps = params.number("eps").value_or(1e-10),
                   .weight_decay = group.weight_decay,
                   .rule = params.flag("adam_w_mode").value_or(true) ? Config::Rule::adamw : Config::Rule::adam};
  read_betas(params, adam, 0.95);
  return adam;
}

/// Returns whether the file names an optimizer.
bool read_optimizer(Ledger& ledger, const DeepSpeedAuto& autos, Config& config, Reading& reading) {
  GroupConfig& group = config.options.groups.front();
  const Section optimizer(ledger, "optimizer.");
  const auto type = optimizer.choice("type", {"Adam", "AdamW", "Lion", "SGD", "Lamb", "Muon"});
  if (!type) {
    if (ledger.has("optimizer.params")) optimizer.require("type");
    ledger.claim_block("optimizer.params", Treatment::needless, "");
    config.rule = Config::Rule::adamw;
    group = {autos.learning_rate, autos.adam_beta1, autos.adam_beta2, autos.adam_epsilon, autos.weight_decay};
    return false;
  }
  const Section params(ledger, "optimizer.params.");
  insist(params, "fp32_optimizer_states", true, "Config::moments is fp32 or 8-bit");
  if (ledger.has("optimizer.params.max_grad_norm")) params.refuse("max_grad_norm", "give it as gradient_clipping");
  if (type == "Muon") {
    config.rule = Config::Rule::muon;
    reading.auxiliary = read_muon(params, group);
    ledger.tolerate("optimizer.params");
    return true;
  }
  read_optimizer_switches(params);
  type == "Lamb" ? read_lamb(params, group)
                 : insist(params, "bias_correction", true, "Adam's bias is always corrected here");
  group.lr = params.number("lr").value_or(1e-3);
  double default_decay = 0;
  if (type == "SGD") {
    config.rule = Config::Rule::sgd;
    group.momentum = params.number("momentum").value_or(0);
    group.dampening = params.number("dampening", -Section::unbounded).value_or(0);
    group.nesterov = params.flag("nesterov").value_or(false);
    if (*group.nesterov && (group.momentum == 0.0 || group.dampening != 0.0)) {
      params.refuse("nesterov", "it needs momentum, and no dampening");
    }
  } else {
    read_betas(params, group, 0.999);
    config.rule = type == "Lamb" ? Config::Rule::lamb : Config::Rule::lion;
  }
  if (type->starts_with("Adam")) {
    const Section mode = type == "Adam" ? params : params.as(Treatment::needless, "AdamW's decay is always decoupled");
    const bool decoupled = mode.flag("adam_w_mode").value_or(true) || type == "AdamW";
    config.rule = decoupled ? Config::Rule::adamw : Config::Rule::adam;
    group.eps = params.number("eps").value_or(1e-8);
    // torch.optim.AdamW decays by default, and DeepSpeed's own does not.
    if (params.flag("torch_adam").value_or(false) && decoupled) default_decay = 0.01;
  }
  group.weight_decay = params.number("weight_decay").value_or(default_decay);
  return true;
}

bool is_secret(std::string_view path) {
  const std::string name = squeezed(path);
  return name.ends_with("key") || name.ends_with("token") || name.ends_with("password") || name.ends_with("secret");
}

}  // namespace
}  // namespace detail::deepspeed

Config Config::from_deepspeed(std::string_view json_text, const DeepSpeedAuto& autos) {
  namespace ds = detail::deepspeed;
  ds::Ledger ledger(ds::parse(json_text));
  ds::fill_autos(ledger, autos);

  Config config;
  ds::read_precision(ledger, config);
  ds::read_gradient_types(ledger, config);
  ds::read_scaler(ledger, config);
  ds::read_zero(ledger, config);
  ds::read_clipping(ledger, config);

  DeepSpeedFile file;
  file.reading_ = std::make_shared<ds::Reading>();
  ds::Reading& reading = *file.reading_;
  file.has_optimizer_ = ds::read_optimizer(ledger, autos, config, reading);
  reading.defaults = config.options.groups.front();
  if (file.has_optimizer_) reading.defaults.rule = config.rule;
  file.batch_ = ds::read_batch_sizes(ledger, autos);
  file.has_scheduler_ = ds::read_schedule(ledger, autos, reading.defaults.beta1.has_value(), reading.schedule);

  ds::judge_other_keys(ledger);
  file.keys_ = ledger.close();
  config.deepspeed = std::move(file);
  return config;
}

DeepSpeedFile::Batch DeepSpeedFile::batch(int ranks) const { return batch_(detail::positive("ranks", ranks)); }

double DeepSpeedFile::learning_rate(std::int64_t applied_steps) const {
  if (reading_->schedule.lists_differ && !reading_->is_followed) {
    throw UsageError(
        "the scheduler lists a rate for each group, and one number can stand for those only in an AnyOptimizer that "
        "was built from this file's Config. Build that first, or call learning_rate(applied_steps, group, first_rate)");
  }
  const double rate = learning_rate(applied_steps, 0, reading_->rate());
  reading_->asked.note(applied_steps);
  return rate;
}

double DeepSpeedFile::learning_rate(std::int64_t applied_steps, std::size_t group, double first_rate) const {
  if (applied_steps < 0) detail::fail<UsageError>("applied_steps is ", applied_steps, ", but must be at least 0");
  const detail::deepspeed::Schedule& schedule = reading_->schedule;
  if (!schedule.list.empty() && group >= schedule.list_size)
    detail::fail<UsageError>(schedule.list, " lists no rate for group ", group);
  return schedule.rate(applied_steps, {group, first_rate});
}

const DeepSpeedFile::Key* DeepSpeedFile::find(std::string_view path) const {
  const auto found = std::ranges::find(keys_, path, &Key::path);
  return found == keys_.end() ? nullptr : &*found;
}

std::ostream& operator<<(std::ostream& out, const DeepSpeedFile& file) {
  using Treatment = DeepSpeedFile::Treatment;
  if (!file.has_optimizer()) out << "No optimizer is named: the Config has AdamW, with DeepSpeedAuto's values.\n";
  for (auto [treatment, heading] : {std::pair{Treatment::honoured, "Honoured:\n"},
                                    {Treatment::for_caller, "For the caller:\n"},
                                    {Treatment::needless, "Needless here:\n"}}) {
    for (const DeepSpeedFile::Key& key : file.keys()) {
      if (key.treatment != treatment) continue;
      out << std::exchange(heading, "") << "  " << key.path << " = ";
      out << (detail::deepspeed::is_secret(key.path) ? "(hidden)" : key.value);
      if (key.was_auto && key.value != "\"auto\"") out << " (auto)";
      out << (key.note.empty() ? "" : ": ") << key.note << '\n';
    }
  }
  return out;
}

}  // namespace zerocore
