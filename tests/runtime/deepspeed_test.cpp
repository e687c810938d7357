// Reading DeepSpeed's files. tests/torch/deepspeed_test.py checks the same reader against DeepSpeed itself.
#include <algorithm>
#include <cmath>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>
#include <zerocore/checkpoint.hpp>
#include <zerocore/runtime.hpp>

#include "checkpoint/files.hpp"
#include "support/doctest.hpp"

namespace deepspeed_test {

namespace zc = zerocore;
using zerocore::Config;
using zerocore::DeepSpeedAuto;
using zerocore::DeepSpeedFile;
using zerocore::detail::text;
using Treatment = DeepSpeedFile::Treatment;

std::string sample(const std::string& name) {
  const std::ifstream file(std::string(RUNTIME_TEST_FOLDER) + "/deepspeed/" + name + ".json");
  REQUIRE(file.good());
  return text(file.rdbuf());
}

DeepSpeedFile file_of(const std::string& json, const DeepSpeedAuto& autos = {}) {
  return Config::from_deepspeed(json, autos).deepspeed.value();
}

template <class Call>
std::string error_of(const Call& call) {
  try {
    static_cast<void>(call());
  } catch (const zerocore::UsageError& error) {
    return error.what();
  }
  return "no error";
}

void check_has(const std::string& message, const std::string& words) {
  CHECK_MESSAGE(message.find(words) != std::string::npos, message, "\nlacks: ", words);
}

void check_refused(const std::string& json, const std::string& words, const DeepSpeedAuto& autos = {}) {
  check_has(error_of([&] { return Config::from_deepspeed(json, autos); }), words);
}

std::string block(const char* name, const std::string& type, const std::string& params) {
  return text("{\"", name, R"(": {"type": ")", type, R"(", "params": {)", params, "}}}");
}

TEST_CASE("an empty DeepSpeed file has DeepSpeed's defaults, not zerocore's") {
  const Config config = Config::from_deepspeed("{}");
  CHECK(config.stage == 0);
  CHECK(config.precision == Config::Precision::f32);
  CHECK(config.options.max_grad_norm == 1.0);
  CHECK(config.device == Config::Device::host);
  CHECK(!config.options.overlap);
  CHECK(!config.placement);
  CHECK(Config::from_deepspeed(R"({"zero_optimization": {"stage": 3}})").options.overlap);
  CHECK(!Config::from_deepspeed(R"({"gradient_clipping": 0})").options.max_grad_norm);
}

TEST_CASE("fp16 brings DeepSpeed's scaler") {
  const Config config = Config::from_deepspeed(R"({"fp16": {"enabled": true}})");
  CHECK(config.precision == Config::Precision::f16);
  CHECK(config.sums == Config::Sums::as_weights);
  CHECK(config.scaler == Config::Scaler::dynamic);
  CHECK(config.scale.initial == 65536);
  CHECK(config.scale.interval == 1000);
  CHECK(config.scale.hysteresis == 2);
  CHECK(config.scale.min == 1);

  const Config high = Config::from_deepspeed(R"({"fp16": {"enabled": true, "initial_scale_power": 40}})");
  CHECK(zerocore::DynamicScale(high.scale).scale() == 0x1p40F);
  const Config fixed = Config::from_deepspeed(R"({"fp16": {"enabled": true, "loss_scale": 128, "hysteresis": 0}})");
  CHECK(fixed.scaler == Config::Scaler::fixed);
  CHECK(fixed.scale.initial == 128);
  CHECK(!Config::from_deepspeed(R"({"fp16": {"loss_scale": 128}})").scaler);
}

TEST_CASE("a DeepSpeed file chooses the type of the sums") {
  const auto sums = [](const char* more) {
    return Config::from_deepspeed(text(R"({"bfloat16": {"enabled": true},)", more, "}")).sums;
  };
  CHECK(sums("") == Config::Sums::as_weights);
  CHECK(sums(R"("communication_data_type": "BF16")") == Config::Sums::as_weights);
  CHECK(sums(R"("communication_data_type": "fp32")") == Config::Sums::f32);
  CHECK(sums(R"("data_types": {"grad_accum_dtype": "fp32"})") == Config::Sums::f32);
  CHECK(Config::from_deepspeed(R"({"bfloat16": {"enabled": true}, "bf16": {}})").precision == Config::Precision::f32);
}

TEST_CASE("DeepSpeed's optimizers have its defaults") {
  const struct {
    const char *type, *params;
    Config::Rule rule;
    double weight_decay;
  } cases[] = {{"Adam", "", Config::Rule::adamw, 0},
               {"adam", R"("adam_w_mode": false)", Config::Rule::adam, 0},
               {"ADAMW", R"("adam_w_mode": false)", Config::Rule::adamw, 0},
               {"Adam", R"("torch_adam": true)", Config::Rule::adamw, 0.01},
               {"Adam", R"("torch_adam": true, "adam_w_mode": false)", Config::Rule::adam, 0},
               {"Lion", "", Config::Rule::lion, 0},
               {"SGD", "", Config::Rule::sgd, 0}};
  for (const auto& one : cases) {
    INFO(block("optimizer", one.type, one.params));
    const Config config = Config::from_deepspeed(block("optimizer", one.type, one.params));
    REQUIRE(config.options.groups.size() == 1);
    const zerocore::GroupConfig& group = config.options.groups[0];
    CHECK(config.rule == one.rule);
    CHECK(group.lr == 1e-3);
    CHECK(group.weight_decay == one.weight_decay);
    CHECK(group.beta2 == (one.rule == Config::Rule::sgd ? std::nullopt : std::optional(0.999)));
    CHECK(group.eps.has_value() == (one.rule == Config::Rule::adam || one.rule == Config::Rule::adamw));
    CHECK(config.deepspeed->has_optimizer());
  }
}

TEST_CASE("a DeepSpeed file without an optimizer gets the Trainer's, and says so") {
  const Config config = Config::from_deepspeed(R"({"zero_optimization": {"stage": 1}})", {.learning_rate = 0.25});
  CHECK(config.rule == Config::Rule::adamw);
  CHECK(config.options.groups[0].lr == 0.25);
  CHECK(config.options.groups[0].weight_decay == 0.0);
  CHECK(!config.deepspeed->has_optimizer());
  CHECK(!config.deepspeed->has_scheduler());
  CHECK(config.deepspeed->learning_rate(7) == 0.25);
  check_has(text(*config.deepspeed), "No optimizer");
}

TEST_CASE("\"auto\" takes the Trainer's defaults") {
  const Config config = Config::from_deepspeed(sample("trainer_stage2"));
  CHECK(config.stage == 2);
  CHECK(config.precision == Config::Precision::f32);
  CHECK(config.placement == Config::Placement::cpu);
  CHECK(config.options.groups[0].lr == 5e-5);
  CHECK(config.options.chunk_bytes == 800'000'000);
  CHECK(config.deepspeed->batch(4).size == 32);
  CHECK(config.deepspeed->find("optimizer.params.betas")->value == "[0.9,0.999]");
  CHECK(config.deepspeed->find("optimizer.params.betas")->was_auto);
  CHECK(!config.deepspeed->find("zero_optimization.stage")->was_auto);
}

TEST_CASE("\"auto\" takes the caller's values") {
  const DeepSpeedAuto autos{0.5, 0.8, 0.9, 1e-6, 0.1, 0, 3, 4, 10, 100, true, false};
  const Config config = Config::from_deepspeed(sample("trainer_stage2"), autos);
  const zerocore::GroupConfig& group = config.options.groups[0];
  CHECK(
      (group.lr == 0.5 && group.beta1 == 0.8 && group.beta2 == 0.9 && group.eps == 1e-6 && group.weight_decay == 0.1));
  CHECK(!config.options.max_grad_norm);
  CHECK(config.precision == Config::Precision::f16);
  CHECK(config.scale.initial == 4096);
  CHECK(config.deepspeed->batch(2).size == 24);
  CHECK(config.deepspeed->learning_rate(3) == doctest::Approx(0.5 * std::log(3) / std::log(10)));
  check_refused(sample("trainer_stage2"), "fp16.enabled is true as well", {.fp16 = true, .bf16 = true});
  check_refused(sample("trainer_stage2"), "optimizer.params.lr", {.learning_rate = std::nan("")});
  check_refused(R"({"train_batch_size": "auto"})", "DeepSpeedAuto", {.gradient_accumulation_steps = 0});
}

TEST_CASE("a schedule that needs the run's length asks for it only when it is used") {
  const DeepSpeedFile open_ended = file_of(sample("trainer_stage3"));
  check_has(error_of([&] { return open_ended.learning_rate(0); }), "DeepSpeedAuto::max_steps");
  const DeepSpeedFile file =
      file_of(sample("trainer_stage3"), {.learning_rate = 1, .warmup_steps = 0.1, .max_steps = 95});
  CHECK(file.find("scheduler.params.warmup_num_steps")->value == "10");
  CHECK(file.learning_rate(11) == 1);
  CHECK(file.learning_rate(28) == doctest::Approx(0.8));
  CHECK(file.learning_rate(1000) == 0);
  check_has(error_of([&] { return file.learning_rate(-1); }), "applied_steps");
}

TEST_CASE("a DeepSpeed schedule is first stepped after the first update") {
  const DeepSpeedFile file =
      file_of(block("scheduler", "WarmupLR",
                    R"("warmup_min_lr": 1, "warmup_max_lr": 5, "warmup_num_steps": 4, "warmup_type": "linear")"));
  std::int64_t step = 0;
  for (const double rate : {1, 1, 2, 3, 4, 5, 5}) CHECK(file.learning_rate(step++) == rate);
}

TEST_CASE("batch sizes are resolved as DeepSpeed resolves them") {
  const auto resolve = [](const std::string& total, const std::string& micro, const std::string& steps) {
    const DeepSpeedFile::Batch batch =
        file_of(text(R"({"train_batch_size": )", total, R"(, "train_micro_batch_size_per_gpu": )", micro,
                     R"(, "gradient_accumulation_steps": )", steps, "}"))
            .batch(16);
    return text(batch.size, ' ', batch.micro_size, ' ', batch.accumulation_steps, ' ', batch.gradient_factor);
  };
  CHECK(resolve("192", "3", "4") == "192 3 4 0.25");
  CHECK(resolve("192", "3", "null") == "192 3 4 0.25");
  CHECK(resolve("192", "null", "4") == "192 3 4 0.25");
  CHECK(resolve("null", "3", "4") == "192 3 4 0.25");
  CHECK(resolve("\"auto\"", "3", "4") == "192 3 4 0.25");
  CHECK(resolve("192", "null", "null") == "192 12 1 1");
  CHECK(resolve("null", "3", "null") == "48 3 1 1");
  check_has(error_of([&] { return resolve("192", "3", "5"); }), "train_batch_size is 192");
  check_has(error_of([&] { return resolve("8", "null", "null"); }), "the ranks (16)");
  check_has(error_of([&] { return resolve("null", "1e9", "1e9"); }), "too large");
  check_has(error_of([&] { return resolve("null", "null", "4"); }), "neither");

  const DeepSpeedFile summed = file_of(R"({"train_batch_size": 8, "gradient_allreduce_op": "sum"})");
  CHECK(summed.batch(4).gradient_factor == 4);
  check_has(error_of([&] { return summed.batch(0); }), "ranks");
}

TEST_CASE("ZeRO's keys are read in their old forms too") {
  const auto zero = [](const char* keys) {
    return Config::from_deepspeed(text(R"({"zero_optimization": {)", keys, "}}"));
  };
  CHECK(zero(R"("stage": 2, "cpu_offload": true)").placement == Config::Placement::cpu);
  CHECK(zero(R"("stage": 3, "offload_param": {"device": "cpu"})").placement == Config::Placement::cpu);
  CHECK(!zero(R"("stage": 2, "offload_param": {"device": "cpu"})").placement);
  CHECK(zero(R"("stage": 3, "mics_shard_size": 8)").shards == 8);
  CHECK(zero(R"("stage": 3, "mics_shard_size": -1, "zero_hpz_partition_size": 8)").shards == 0);
  CHECK(zero(R"("stage": 3, "stage3_prefetch_bucket_size": 0)").options.prefetch_depth == 0);
  CHECK(zero(R"("ignore_unused_parameters": false)").options.missing_gradient == zerocore::MissingGradient::error);
  CHECK(zero(R"("stage": "2", "overlap_comm": "True")").options.overlap);
  CHECK(zero(R"("stage": "auto", "offload_optimizer": null, "zero_quantized_weights": "false")").options.weight_bits ==
        0);
  CHECK(zero(R"("stage": "auto")").stage == 0);
  CHECK(zero(R"("stage": 3, "zero_quantized_weights": true)").options.weight_bits == 8);
  CHECK(zero(R"("stage": 3, "zero_quantized_gradients": true)").options.gradient_bits == 4);
}

TEST_CASE("a DeepSpeed file may have comments, loose commas, a byte-order mark and CRLF") {
  const Config config = Config::from_deepspeed(sample("tutorial"));
  CHECK(config.stage == 1);
  CHECK(config.options.groups[0].beta2 == 0.995);
  CHECK(config.deepspeed->batch(4).micro_size == 4);
  CHECK(config.deepspeed->find("tensorboard.output_path")->value == R"("logs//run #1,]/")");

  std::string from_windows = "\xEF\xBB\xBF";
  for (const char c : sample("tutorial")) from_windows += c == '\n' ? "\r\n" : std::string(1, c);
  CHECK(text(file_of(from_windows)) == text(*config.deepspeed));
  CHECK(Config::from_deepspeed(R"("zero_optimization": {"stage": 2},)").stage == 2);
}

TEST_CASE("every key of a DeepSpeed file is accounted for") {
  const DeepSpeedFile file = file_of(R"({"_comment": "x", "fp16": {}, "comet": {"api_key": "k"}, "train_batch_size": 2,
      "gradient_clipping": "auto", "zero_optimization": {"reduce_bucket_size": "auto"}})");
  CHECK(file.keys().size() == 6);
  CHECK(file.find("comet.api_key")->treatment == Treatment::for_caller);
  CHECK(file.find("bf16") == nullptr);
  check_has(text(file), R"(Honoured:
  gradient_clipping = 1.0 (auto)
For the caller:
  comet.api_key = (hidden): logging
  train_batch_size = 2: see batch()
Needless here:
  _comment = "x": a comment
  fp16 = {}: empty
  zero_optimization.reduce_bucket_size = "auto": chunk_bytes keeps its default
)");
}

TEST_CASE("NVMe offload becomes the disk placement") {
  const zc::Config config = zc::Config::from_deepspeed(sample("nvme"));
  CHECK(config.placement == zc::Config::Placement::disk);
  CHECK(config.disk_placement.folder == "/scratch");
  check_refused(R"({"zero_optimization": {"offload_optimizer": {"device": "nvme"}}})", "nvme_path");
}

TEST_CASE("all the refused keys are named at once") {
  for (const char* words :
       {R"(zero_optimization.offload_param.nvme_path is "/b")",
        "zero_optimization.zero_quantized_nontrainable_weights is true: untrainable weights stay"}) {
    check_refused(R"({"zero_optimization": {"stage": 3, "zero_quantized_nontrainable_weights": true,
                      "offload_optimizer": {"device": "nvme", "nvme_path": "/a"},
                      "offload_param": {"device": "nvme", "nvme_path": "/b"}}})",
                  words);
  }
}

TEST_CASE("what would change the result is refused, unless it is switched off") {
  check_refused(block("optimizer", "Adagrad", ""), R"(optimizer.type is "Adagrad": it must be one of Adam)");
  check_refused(block("optimizer", "Lamb", R"("max_grad_norm": 1)"), "give it as gradient_clipping");
  check_refused(block("optimizer", "Muon", R"("per_head_muon": true)"), "declare each head");
  check_refused(block("optimizer", "Adam", R"("amsgrad": true)"), "optimizer.params.amsgrad");
  check_refused(block("optimizer", "Adam", R"("bias_correction": false)"), "optimizer.params.bias_correction");
  check_refused(block("optimizer", "Adam", R"("max_grad_norm": 1)"), "give it as gradient_clipping");
  check_refused(block("optimizer", "Adam", R"("momentum": 0.9)"), "optimizer.params.momentum");
  check_refused(block("optimizer", "SGD", R"("nesterov": true)"), "needs momentum");
  check_refused(block("scheduler", "WarmupLR", R"("total_num_steps": 9)"), "is 9: this type takes no such parameter");
  check_refused(block("scheduler", "StepLR", ""), "scheduler.type");
  check_refused(block("scheduler", "WarmupCosineLR", ""), "total_num_steps: it must be given");
  check_refused(block("scheduler", "OneCycle", R"("cycle_min_lr": 0, "cycle_max_lr": 1)"), "cycle_momentum");
  check_refused(R"({"optimizer": {"params": {"lr": 1}}})", "optimizer.type: it must be given");
  check_refused(R"({"fp16": {"enabled": true, "consecutive_hysteresis": true}})", "fp16.consecutive_hysteresis");
  check_refused(R"({"fp16": {"enabled": true, "min_loss_scale": 1e6}})", "above the first scale");
  check_refused(R"({"communication_data_type": "fp16"})", "fp32 or the weights' type");
  check_refused(R"({"data_types": {"param_dtype": "bf16"}})", "data_types.param_dtype");
  check_refused(R"({"zero_optimization": {"zenflow": {}}})", "zero_optimization.zenflow");
  check_refused(R"({"zero_optimization": {"cpu_offload": true, "offload_optimizer": {"device": "none"}}})", "old form");
  check_refused(R"({"tensor_parallel": {"autotp_size": 2}})", "tensor_parallel.autotp_size");
  check_refused(R"({"compression_training": {"row_pruning": {"shared_parameters": {"enabled": true}}}})",
                "compression_training: ");
  const DeepSpeedFile off = file_of(R"({"torch_autocast": {"enabled": false, "dtype": "bfloat16"}})");
  CHECK(off.find("torch_autocast.dtype")->treatment == Treatment::needless);
}

TEST_CASE("a misspelt or misplaced key gets a suggestion") {
  check_refused(R"({"gradient_cliping": 1})",
                "gradient_cliping: DeepSpeed has no such key here; did you mean gradient_clipping?");
  check_refused(R"({"zero_optimisation": {"stage": 2}})", "did you mean zero_optimization?");
  check_refused(R"({"FP16": {"enabled": true}})", "did you mean fp16?");
  check_refused(R"({"bf16": {"enable": true}})", "did you mean bf16.enabled?");
  check_refused(R"({"stage": 2})", "did you mean zero_optimization.stage?");
  check_refused(R"({"zero_optimization.stage": 2})", "did you mean zero_optimization.stage?");
  check_refused(R"({"zero_optimization": {"gradient_clipping": 2}})", "did you mean gradient_clipping?");
  check_refused(block("optimizer", "Adam", R"("weight-decay": 0)"), "did you mean optimizer.params.weight_decay?");
  CHECK(error_of([] { return file_of(R"({"fp16": {"xylophone": 1}})"); }).ends_with("no such key here"));

  for (const char* name : {"gradientClipping", "gradient-clipping", "gradient_clip", "gradeint_clipping"})
    check_refused(text("{\"", name, "\": 1}"), "did you mean gradient_clipping?");
  check_refused(R"({"fp61": {"enabled": true}})", "did you mean fp16?");
  check_refused(R"({"bf16.enabled": true})", "did you mean bf16.enabled?");
  check_refused(R"({"offload_optimizer": {"device": "cpu"}})", "did you mean zero_optimization.offload_optimizer?");
  check_refused(R"({"loss_scale": 8})", "did you mean fp16.loss_scale?");
  check_refused(R"({"optimizer": {"type": "Adam", "lr": 1}})", "did you mean optimizer.params.lr?");
  check_refused(R"({"data_types": {"grad_acum_dtype": "fp32"}})", "did you mean data_types.grad_accum_dtype?");
  check_refused(block("optimizer", "Muon", R"("adamw_lr": 1)"), "did you mean optimizer.params.adam_lr?");
  check_refused(R"({"ds": {"seed": 1, "zero_optimization": {"stage": 2}}})", "ds.zero_optimization: ");
}

TEST_CASE("a key that DeepSpeed ignores is listed, and one that it refuses is refused") {
  const DeepSpeedFile file = file_of(R"({"cuda_visible_devices": "0,1", "log": {"steps_per_print": 5, "to": {}},
      "seed": 1, "debug": true, "device": "cuda", "project": "p", "comment": "c", "api": 2, "fp8": {"enabled": false},
      "eval_batch_size": 4, "eval_micro_batch_size_per_gpu": 2, "checkpoint_dir": "d", "my key": [], "hf_token": "t",
      "optimizer": {"note": 1}, "scheduler": {"note": 1}, "activation_checkpointing": {"enabled": true},
      "flops_profiler": {"note": 1}, "data_types": {"note": 1}, "fp16": {"opt_level": "auto"}})");
  CHECK(file.keys().size() == 21);
  for (const DeepSpeedFile::Key& key : file.keys()) check_has(key.note, "DeepSpeed ignores it");
  check_has(text(file), "For the caller:\n  cuda_visible_devices = \"0,1\"");
  check_has(text(file), "hf_token = (hidden)");

  for (const char* name : {"zero_optimization", "fp16", "bf16", "wandb", "comms_logger", "compile", "hybrid_engine"})
    check_refused(text("{\"", name, R"(": {"note": 1}})"), text(name, ".note: DeepSpeed has no such key"));
  check_refused(block("optimizer", "Lamb", R"("note": "auto")"), "optimizer.params.note");
  check_refused(block("scheduler", "WarmupLR", R"("note": 1)"), "scheduler.params.note");
}

/// Its weights start at 1.
struct Net {
  std::vector<zc::ParamSpec> specs{{.name = "a", .shape = {2}}, {.name = "b", .shape = {2}, .group = 1}};

  void describe(zc::Manifest& manifest) const {
    const zc::UnitId unit = manifest.add_unit("unit");
    for (const zc::ParamSpec& spec : specs) manifest.add(unit, spec);
  }
  static void initialize(zc::ParamId, std::int64_t, std::span<float> out) { std::ranges::fill(out, 1.0F); }
};

/// Every parameter's gradient repeats `pattern`.
void take_step(zc::OptimizerBase& optimizer, const std::vector<float>& pattern) {
  zc::Pass pass = optimizer.begin_pass();
  zc::Gradients open = pass.open(zc::UnitId(0));
  for (std::size_t param = 0; param < optimizer.manifest().parameter_count(); ++param) {
    std::size_t at = 0;
    for (float& value : open.view<float>(zc::ParamId(param))) value = pattern[at++ % pattern.size()];
  }
  open.commit();
  pass.finish();
  REQUIRE(optimizer.step().applied());
}

Config with_two_rates(const std::string& json) {
  Config config = Config::from_deepspeed(json);
  config.options.groups = {{.lr = 0.125}, {.lr = 0.5}};
  return config;
}

std::string warmup(const char* type, const char* more = "") {
  return block("scheduler", type, text(R"("warmup_num_steps": 4, "warmup_type": "linear",)", more));
}

TEST_CASE("one call gives each group its own rate, under every scheduler") {
  const struct {
    std::string json;
    std::int64_t applied;
    double first, second;
  } cases[] = {
      {"{}", 7, 0.125, 0.5},
      {warmup("WarmupLR"), 3, 0.0625, 0.25},
      {warmup("WarmupLR"), 9, 0.125, 0.5},
      {warmup("WarmupLR", R"("warmup_max_lr": 2)"), 9, 2, 2},
      {warmup("WarmupLR", R"("warmup_max_lr": [0, 4])"), 3, 0, 2},
      {warmup("WarmupLR", R"("warmup_min_lr": [0.125, 0.25])"), 3, 0.125, 0.375},
      {warmup("WarmupLR", R"("warmup_max_lr": 2, "last_batch_iteration": 9)"), 0, 0.125, 0.5},
      {warmup("WarmupDecayLR", R"("total_num_steps": 8)"), 5, 1e-3, 1e-3},
      {warmup("WarmupDecayLR", R"("total_num_steps": 8, "warmup_max_lr": null)"), 7, 0.0625, 0.25},
      {warmup("WarmupDecayLR", R"("total_num_steps": 8, "warmup_max_lr": [2, 4])"), 7, 1, 2},
      {warmup("WarmupCosineLR", R"("total_num_steps": 8, "cos_min_ratio": 0.25)"), 99, 0.03125, 0.125},
      {block("scheduler", "LRRangeTest", R"("lr_range_test_min_lr": [1, 2])"), 1000, 1.5, 3},
      {block("scheduler", "OneCycle", R"("cycle_min_lr": [1, 2], "cycle_max_lr": [3, 8], "cycle_momentum": false)"),
       1000, 2, 5}};
  const Net net;
  for (const auto& one : cases) {
    INFO(one.json);
    const Config config = with_two_rates(one.json);
    zc::AnyOptimizer optimizer(net, config);
    for (const std::int64_t applied : {std::int64_t{0}, one.applied})
      optimizer.set_learning_rate(config.deepspeed->learning_rate(applied));
    CHECK(optimizer.learning_rate(0) == one.first);
    CHECK(optimizer.learning_rate(1) == one.second);
    CHECK(file_of(one.json).learning_rate(one.applied, 1, 0.5) == one.second);
  }
}

TEST_CASE("groups reach their own rates on ranks that share a file, and after a load in mid-schedule") {
  const checkpoint_test::Scratch scratch;
  const Config config = with_two_rates(warmup("WarmupLR"));
  const DeepSpeedFile& file = config.deepspeed.value();
  zc::run_on_threads(2, [&](const zc::ThreadComm& comm) {
    const Net net;
    zc::AnyOptimizer first(net, config, comm);
    first.set_learning_rate(file.learning_rate(2));
    zc::save(first, scratch / "run");
    zc::AnyOptimizer resumed(net, config, comm);
    zc::load(resumed, scratch / "run");
    CHECK(resumed.learning_rate(1) == 0.125);

    zc::AnyOptimizer moved = std::move(resumed);
    zc::OptimizerBase& base = moved;
    const auto rate = static_cast<float>(std::min(file.learning_rate(3 + 2 * comm.rank()), 1.0));
    base.barrier();
    base.set_learning_rate(rate);
    CHECK(base.learning_rate(1) == (comm.rank() == 0 ? 0.25 : 0.5));
  });
}

TEST_CASE("a number that would flatten the groups' rates is refused") {
  const Net net;
  const Config config = with_two_rates("{}");
  const DeepSpeedFile& file = config.deepspeed.value();
  zc::AnyOptimizer optimizer(net, config);
  optimizer.set_learning_rate(0.25);  // the file has had no part in it
  CHECK(optimizer.learning_rate(1) == 0.25);
  check_has(error_of([&] { optimizer.set_learning_rate(file.learning_rate(1) / 2); }), "every group one rate");
  check_has(error_of([&] { optimizer.set_learning_rate(1, file.learning_rate(1)); }),
            "own rate under that file is 0.5");
  optimizer.set_learning_rate(1, 4 * file.learning_rate(1));
  CHECK(optimizer.learning_rate(1) == 2e-4);
  optimizer.set_learning_rates(file_of(warmup("WarmupLR")), 3);
  CHECK(optimizer.learning_rate(1) == 0.25);

  const std::string listed = warmup("WarmupLR", R"("warmup_max_lr": [1, 2, 3])");
  check_has(error_of([&] { return zc::AnyOptimizer(net, with_two_rates(listed)); }), "3 groups, but there are 2");
  check_has(error_of([&] { return file_of(listed).learning_rate(0); }), "lists a rate for each group");
  check_has(error_of([&] { return file_of(listed).learning_rate(0, 3, 1); }), "no rate for group 3");
  check_refused(warmup("WarmupLR", R"("warmup_max_lr": [1, 2], "warmup_min_lr": [0])"), "must be as long as");
  check_refused(warmup("WarmupLR", R"("warmup_max_lr": [1, -2])"), "a list of one for each group");
}

TEST_CASE("what an added group leaves unset is the file's") {
  const Net net;
  Config config = Config::from_deepspeed(block("optimizer", "AdamW", R"("lr": 0.25, "betas": [0.5, 0.75])"));
  config.options.groups.push_back({.eps = 1});
  zc::AnyOptimizer optimizer(net, config);
  const zc::AnyHyper& added = optimizer.group(1);
  CHECK((added.lr == 0.25 && added.beta2 == 0.75 && added.weight_decay == 0 && added.eps == 1));
  optimizer.set_learning_rate(config.deepspeed->learning_rate(0) / 2);
  CHECK(added.lr == 0.125);
}

#if ZEROCORE_EVERY_COMPOSITION
TEST_CASE("Lamb steps as FusedLamb does") {
  // From weights of 1 and gradients of 4, the first moment is 2. With a beta2 of 0.75 the second is 4, and the rate's
  // bias correction is 1. With 0.96 they are 0.64 and 0.4. `change` is that correction, times the ratio and the update.
  const struct {
    const char* params;
    double change;
  } cases[] = {{R"("betas": [0.5, 0.75])", 1},
               {R"("betas": [0.5, 0.96])", 0.4},
               {R"("betas": [0.5, 0.96], "bias_correction": false)", 1},
               {R"("betas": [0.5, 0.96], "max_coeff": 0.25)", 0.4 * 0.25 * 2.5},
               {R"("betas": [0.5, 0.75], "min_coeff": 2, "weight_decay": 0.5)", 2 * 1.5},
               {R"("betas": [0.5, 0.75], "eps": 98)", 10 * 0.02},
               {R"("betas": [0.5, 0.75], "weight_decay": 199)", 0.01 * 200},
               {R"("betas": [0.5, 0.75], "eps": 9996, "eps_inside_sqrt": true)", 10 * 0.02}};
  const Net net{{{.name = "w", .shape = {3}}}};
  for (const auto& one : cases) {
    CAPTURE(std::string(one.params));
    Config config = Config::from_deepspeed(block("optimizer", "LAMB", text(R"("lr": 0.125,)", one.params)));
    config.options.max_grad_norm.reset();
    zc::AnyOptimizer optimizer(net, config);
    take_step(optimizer, {4});
    CHECK(optimizer.read(zc::ParamId(0))[0] == doctest::Approx(1 - 0.125 * one.change).epsilon(1e-6));
  }
  Config corrected{.precision = Config::Precision::f32, .rule = Config::Rule::lamb};
  corrected.options.groups = {{.lr = 1, .eps = 9, .weight_decay = 0, .max_coeff = 1, .eps_inside_sqrt = true}};
  zc::AnyOptimizer optimizer(net, corrected);
  take_step(optimizer, {4});
  CHECK(optimizer.read(zc::ParamId(0))[0] == doctest::Approx(1 - 4 / std::sqrt(16 + 9)).epsilon(1e-6));

  const zc::GroupConfig usual = Config::from_deepspeed(block("optimizer", "Lamb", "")).options.groups[0];
  CHECK((usual.lr == 1e-3 && usual.beta2 == 0.999 && usual.eps == 1e-8 && usual.weight_decay == 0.0));
}

TEST_CASE("a Muon file gives the hidden matrices to Muon, and the rest to Adam") {
  const Net net{{{.name = "layer.weight", .shape = {2, 2}},
                 {.name = "layer.bias", .shape = {4}},
                 {.name = "Word_Embeddings", .shape = {2, 2}},
                 {.name = "lm_head.weight", .shape = {2, 2}},
                 {.name = "experts", .shape = {3, 2, 2}},
                 {.name = "convolution", .shape = {2, 1, 1, 2}},
                 {.name = "norm", .shape = {4}, .group = 1}}};
  Config config =
      Config::from_deepspeed(block("optimizer", "Muon", R"("muon_lr": 0.5, "adam_lr": 0.125, "ns_steps": 1)"));
  check_has(config.deepspeed->find("optimizer.params.ns_steps")->note, "DeepSpeed ignores it");
  check_has(error_of([&] { return zc::AnyOptimizer(net, config); }), "unknown group 1");
  config.options.groups.push_back({.lr = 0.25});
  config.options.fp32_matrices = true;
  zc::AnyOptimizer optimizer(net, config);
  optimizer.set_learning_rate(config.deepspeed->learning_rate(0));
  take_step(optimizer, {3, 0, 0, 4});

  double s = 0.6;  // the first singular value, once the matrix is normalised
  for (int step = 0; step < 5; ++step) s = 3.4445 * s - 4.775 * std::pow(s, 3) + 2.0315 * std::pow(s, 5);
  std::size_t param = 0;
  for (const double change : {0.5 * s, 0.125, 0.125, 0.125, 0.5 * s, 0.5 * s, 0.25})
    CHECK(optimizer.read(zc::ParamId(param++))[0] == doctest::Approx(1 - change).epsilon(1e-4));
  CHECK((optimizer.group(2).beta2 == 0.95 && optimizer.group(2).eps == 1e-10 && optimizer.group(0).weight_decay == 0));

  zc::Manifest manifest;
  net.describe(manifest);
  CHECK(zc::plan(manifest, 2, config).total_bytes() == zc::plan(optimizer.manifest(), 2, config).total_bytes());

  // DeepSpeed's groups are the first's two halves, and the second's Adam half.
  optimizer.set_learning_rates(file_of(warmup("WarmupLR", R"("warmup_max_lr": [1, 2, 3])")), 9);
  CHECK((optimizer.learning_rate(0) == 1 && optimizer.learning_rate(2) == 2 && optimizer.learning_rate(3) == 3));
}
#endif

TEST_CASE("a wrong value in a DeepSpeed file is named") {
  check_refused(R"({"zero_optimization": {"stage": 4}})", "stage is 4: it must be a whole number from 0 to 3");
  check_refused(R"({"zero_optimization": {"stage": 1.5}})", "stage is 1.5");
  check_refused(R"({"zero_optimization": {"stage": {"x": 1}}})", "stage: it must be a value");
  check_refused(R"({"zero_optimization": 2})", "zero_optimization is 2: it must be a block");
  check_refused(R"({"fp16": true})", "fp16 is true: it must be a block");
  check_refused(R"({"fp16": {"enabled": "maybe"}})", "true or false");
  check_refused(R"({"train_batch_size": 1e300})", "train_batch_size");
  check_refused(R"({"gradient_accumulation_steps": 0})", "gradient_accumulation_steps is 0");
  check_refused(R"({"gradient_clipping": null})", "0 does not clip");
  check_refused(block("optimizer", "Adam", R"("betas": [0.9, 1])"), "a list of two numbers");
  check_refused(block("optimizer", "Adam", R"("lr": -1)"), "at least 0");
  check_refused(block("optimizer", "SGD", R"("momentum": "auto")"), "nothing fills it in");
}

TEST_CASE("text that is no DeepSpeed file is refused") {
  check_refused("", "is not JSON");
  check_refused("configs/zero2.json", "not its path");
  check_refused("{\n/* \n */ \"a\": 1 2}", "line 3");
  check_refused("{\"a\": 1\n2}", "line 2");
  check_refused("[]", "must be a JSON object");
  check_refused(R"({"a": 1e999})", "overflow");
  check_refused(R"({"fp16": {"enabled": true, "enabled": false}})", "gives fp16.enabled twice");
  check_refused(std::string("\xFF\xFE{\0}\0", 6), "not UTF-8");
  check_refused(std::string(50'000, '['), "nested more than");
  check_refused(std::string(100'000, ' '), "100000 bytes");

  const std::string whole = sample("tutorial");
  for (std::size_t length = 0; length < whole.rfind('}'); ++length)
    check_refused(whole.substr(0, length), "is not JSON");
}

}  // namespace deepspeed_test
