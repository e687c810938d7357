#include "gpt/recipe.hpp"

#include <fstream>
#include <stdexcept>

#include "common/schedule.hpp"

namespace gpt {

namespace zc = zerocore;

Recipe::Recipe(const example::Flags& flags, int ranks)
    : config(flags.policies()),
      autos_{.learning_rate = 3e-3,
             .adam_beta2 = 0.99,
             .weight_decay = 0.1,
             .warmup_steps = 0.05,
             .fp16 = config.precision == zc::Config::Precision::f16,
             .bf16 = config.precision == zc::Config::Precision::bf16} {
  config.options.groups = {{.beta2 = autos_.adam_beta2, .weight_decay = autos_.weight_decay},
                           {.beta2 = autos_.adam_beta2, .weight_decay = 0}};
  if (flags.matrix_rule) config.options.groups.push_back(flags.matrix_group(autos_.weight_decay));
  config.options.max_grad_norm = autos_.max_grad_norm;
  if (!flags.config) return;
  try {
    read_file(flags, ranks);
  } catch (const std::exception& error) {
    throw std::invalid_argument("--config '" + flags.config->string() + "': " + error.what());
  }
}

void Recipe::read_file(const example::Flags& flags, int ranks) {
  std::ifstream file(*flags.config, std::ios::binary);
  text_.resize(4 << 20);  // more than the reader takes, so that it can tell
  file.read(text_.data(), std::ssize(text_));
  if (!file.is_open() || file.bad()) throw std::invalid_argument("it cannot be read");
  text_.resize(static_cast<std::size_t>(file.gcount()));

  const auto own_groups = config.options.groups;
  config = zc::Config::from_deepspeed(text_, autos_);
  if (flags.master) config.master = flags.master;
  config.moments = flags.moments;
  config.options.seed = flags.seed;
  if (flags.gradient_bits > 0) config.options.gradient_bits = flags.gradient_bits;
  if (flags.weight_bits > 0) config.options.weight_bits = flags.weight_bits;
  // A file's optimizer treats all parameters alike.
  config.options.groups =
      config.deepspeed->has_optimizer() ? std::vector(2, config.options.groups.front()) : own_groups;
  batch = config.deepspeed->batch(ranks);
  if (batch.micro_size > 1024)
    throw std::invalid_argument("this example takes at most 1024 sequences in a micro-batch");
  if (flags.stage.value_or(config.stage) != config.stage)
    throw std::invalid_argument("it has another stage than --stage");
  if (flags.precision.value_or(config.precision) != config.precision) {
    throw std::invalid_argument("it has another precision than --precision");
  }
}

void Recipe::set_rates(zc::AnyOptimizer& optimizer, std::int64_t step, std::int64_t steps) {
  if (!config.deepspeed || !(config.deepspeed->has_optimizer() || config.deepspeed->has_scheduler())) {
    return optimizer.set_learning_rate(autos_.learning_rate * example::rate_factor(step, steps));
  }
  if (autos_.max_steps != steps) {  // which may have been found by timing the optimizer
    autos_.max_steps = steps;
    config.deepspeed = zc::Config::from_deepspeed(text_, autos_).deepspeed;
  }
  optimizer.set_learning_rates(*config.deepspeed, optimizer.step_count(zc::ParamId(0)));
}

}  // namespace gpt
