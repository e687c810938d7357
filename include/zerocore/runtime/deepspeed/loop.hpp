// What a DeepSpeed file asks of the training loop: the batch sizes and the rate's schedule.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <functional>
#include <numbers>
#include <optional>
#include <vector>

#include <zerocore/runtime/deepspeed/reading.hpp>
#include <zerocore/runtime/deepspeed/section.hpp>

namespace zerocore::detail::deepspeed {

struct BatchSizes {
  std::optional<std::int64_t> total, micro, passes;
  bool sums_over_ranks = false;

  DeepSpeedFile::Batch operator()(int ranks) const {
    if (!total && !micro) {
      throw UsageError("the DeepSpeed configuration has neither train_batch_size nor train_micro_batch_size_per_gpu");
    }
    const std::int64_t steps = passes.value_or(total && micro ? std::max<std::int64_t>(*total / *micro / ranks, 1) : 1);
    const std::int64_t each = micro ? *micro : std::max<std::int64_t>(*total / ranks / steps, 1);
    std::int64_t size = 0;
    if (__builtin_mul_overflow(each * steps, ranks, &size) || size != total.value_or(size)) {
      fail<UsageError>("train_batch_size is ", total ? text(*total) : "too large",
                       ", but must be train_micro_batch_size_per_gpu (", each, ") times gradient_accumulation_steps (",
                       steps, ") times the ranks (", ranks, ")");
    }
    return {size, each, steps, (sums_over_ranks ? ranks : 1) / static_cast<double>(steps)};
  }
};

inline BatchSizes read_batch_sizes(Ledger& ledger, const DeepSpeedAuto& autos) {
  constexpr std::int64_t most = 1'000'000'000;  // the product of two fits in 64 bits
  const Section top(ledger, "", Treatment::for_caller, "see batch()");
  BatchSizes sizes;
  sizes.micro = top.integer("train_micro_batch_size_per_gpu", 1, most);
  sizes.passes = top.integer("gradient_accumulation_steps", 1, most);
  sizes.sums_over_ranks = top.choice("gradient_allreduce_op", {"mean", "sum"}) == "sum";
  if (!top.take_auto("train_batch_size")) {
    sizes.total = top.integer("train_batch_size", 1);
    return sizes;
  }
  sizes.micro = sizes.micro.value_or(autos.per_device_train_batch_size);
  sizes.passes = sizes.passes.value_or(autos.gradient_accumulation_steps);
  if (std::min(*sizes.micro, *sizes.passes) < 1 || std::max(*sizes.micro, *sizes.passes) > most) {
    top.refuse("train_batch_size", text("DeepSpeedAuto's batch size and accumulation steps must be 1 to ", most));
  }
  return sizes;
}

/// A group's rate at a scheduler's `last_batch_iteration`, which is -1 during the first step.
using Curve = std::function<double(double, const ScheduledGroup&)>;

/// A scheduler's rate: a list of one for each group, one for all, or each group's own first rate.
struct Rate {
  std::vector<double> each;
  std::optional<double> for_all;

  Rate(Schedule& schedule, const Section& params, const char* name, std::optional<double> usual)
      : each(params.numbers(name)) {
    if (each.empty()) {
      const std::optional<double> given = params.number(name);
      for_all = given ? given : usual;
      schedule.uses_first_rates = schedule.uses_first_rates || !for_all;
      return;
    }
    if (!schedule.list.empty() && schedule.list_size != each.size())
      params.refuse(name, text("it must be as long as ", schedule.list));
    schedule.list = params.path(name);
    schedule.list_size = each.size();
    schedule.lists_differ = schedule.lists_differ || std::ranges::count(each, each[0]) < std::ssize(each);
  }

  double operator()(const ScheduledGroup& group) const {
    return each.empty() ? for_all.value_or(group.first_rate) : each[group.position];
  }
};

/// An "auto" that is still unfilled is let through: only a caller who wants the schedule needs it.
inline std::optional<double> read_steps(const Section& params, const char* name) {
  return params.take_auto(name) ? std::nullopt : params.integer(name, 0);
}

/// The climb from 0 to 1 that three of the schedulers begin with.
struct Warmup {
  double steps;
  bool linear;

  explicit Warmup(const Section& params)
      : steps(std::max(read_steps(params, "warmup_num_steps").value_or(1000), 2.0)),
        linear(params.choice("warmup_type", {"log", "linear"}) == "linear") {}

  double operator()(double i) const { return linear ? i / steps : 1 / std::log(steps) * std::log(i + 1); }
};

inline double read_total_steps(const Section& params) {
  params.require("total_num_steps");
  return read_steps(params, "total_num_steps").value_or(0);
}

/// WarmupLR, or with `total` WarmupDecayLR.
inline Curve warmup_curve(Schedule& schedule, const Section& params, std::optional<double> total) {
  const Rate lows(schedule, params, "warmup_min_lr", 0.0);
  const Rate peaks(schedule, params, "warmup_max_lr",
                   total && !params.is_null("warmup_max_lr") ? std::optional(1e-3) : std::nullopt);
  return [=, warmup = Warmup(params)](double i, const ScheduledGroup& group) {
    const double low = lows(group), peak = peaks(group);
    if (i < 0) return low;
    const double after = total ? std::max(0.0, (*total - i) / std::max(1.0, *total - warmup.steps)) : 1;
    return low + (peak - low) * (i < warmup.steps ? warmup(i) : after);
  };
}

inline Curve cosine_curve(Schedule& schedule, const Section& params) {
  schedule.uses_first_rates = true;
  const double total = read_total_steps(params);
  const double first = params.number("warmup_min_ratio").value_or(0);
  const double last = params.number("cos_min_ratio").value_or(1e-4);
  return [=, warmup = Warmup(params)](double i, const ScheduledGroup& group) {
    const double peak = group.first_rate;
    if (i < 0) return 0.0;
    if (i < warmup.steps) return peak * (first + warmup(i) * (1 - first));
    const double progress = std::min(1.0, (i - warmup.steps + 1) / std::max(1.0, total - warmup.steps));
    return peak * (last + (1 - last) * ((1 + std::cos(std::numbers::pi * progress)) / 2));
  };
}

inline Curve range_test_curve(Schedule& schedule, const Section& params) {
  const Rate low(schedule, params, "lr_range_test_min_lr", 1e-3);
  const auto period = static_cast<double>(params.integer("lr_range_test_step_size", 1).value_or(2000));
  const double growth = params.number("lr_range_test_step_rate", -Section::unbounded).value_or(1);
  const bool stairs = params.flag("lr_range_test_staircase").value_or(false);
  return [=](double i, const ScheduledGroup& group) {
    return low(group) * (1 + growth * (stairs ? std::floor((i + 1) / period) : (i + 1) / period));
  };
}

inline Curve one_cycle_curve(Schedule& schedule, const Section& params, bool has_betas) {
  params.require("cycle_min_lr");
  params.require("cycle_max_lr");
  const Rate lows(schedule, params, "cycle_min_lr", 0.0);
  const Rate peaks(schedule, params, "cycle_max_lr", 0.0);
  const double up = params.number("cycle_first_step_size", 1).value_or(2000);
  const double down = params.number("cycle_second_step_size").value_or(up);
  const double stairs_up = params.number("cycle_first_stair_count").value_or(0);
  const double stairs_down = params.number("cycle_second_stair_count").value_or(stairs_up);
  const double decay = params.number("decay_lr_rate").value_or(0);
  const double decay_period = params.number("decay_step_size").value_or(0);

  const Section momentum = params.as(Treatment::needless, "momentum is not cycled");
  momentum.accept({"cycle_min_mom", "cycle_max_mom", "decay_mom_rate"});
  if (momentum.flag("cycle_momentum").value_or(true) && has_betas) {
    params.refuse("cycle_momentum", "only the rate is scheduled here, so it must be false, and by default it is true");
  }
  return [=](double i, const ScheduledGroup& group) {
    const double low = lows(group), peak = peaks(group), length = up + down;
    if (i >= length) return decay_period == 0 ? low : low / (1 + decay * ((i - length + 1) / decay_period));
    const double at = std::fmod(i + 1, length);
    const auto [climbed, side, stairs] =
        at <= up ? std::array{at, up, stairs_up} : std::array{length - at, down, stairs_down};
    return low + (peak - low) * (stairs > 0 ? std::floor(climbed * stairs / side) / stairs : climbed / side);
  };
}

/// Fills in the two counts of steps. It is false if one of them is "auto" and depends on a total that nobody gave.
inline bool fill_step_counts(Ledger& ledger, const DeepSpeedAuto& autos) {
  const std::string total_path = "scheduler.params.total_num_steps";
  const std::string warmup_path = "scheduler.params.warmup_num_steps";
  if (autos.max_steps) ledger.fill_auto(total_path, *autos.max_steps);
  const Entry* total = ledger.find(total_path);
  const Json run = autos.max_steps ? Json(*autos.max_steps) : total != nullptr ? total->value : Json();
  const bool is_share = autos.warmup_steps > 0 && autos.warmup_steps < 1;
  if (!is_share || run.is_number()) {
    const double steps = is_share ? std::ceil(run.get<double>() * autos.warmup_steps) : std::floor(autos.warmup_steps);
    const bool is_count = steps >= 0 && steps <= Section::largest_count;
    ledger.fill_auto(warmup_path, is_count ? Json(std::max(1LL, std::llround(steps))) : Json(steps));
  }
  const Entry* warmup = ledger.find(warmup_path);
  return (total == nullptr || !total->is_auto()) && (warmup == nullptr || !warmup->is_auto());
}

/// Returns whether the file has a scheduler.
inline bool read_schedule(Ledger& ledger, const DeepSpeedAuto& autos, bool has_betas, Schedule& schedule) {
  const Section scheduler(ledger, "scheduler.", Treatment::for_caller, "see learning_rate()");
  const auto type =
      scheduler.choice("type", {"WarmupLR", "WarmupDecayLR", "WarmupCosineLR", "LRRangeTest", "OneCycle"});
  if (!type) {
    if (ledger.has("scheduler.params")) scheduler.require("type");
    ledger.claim_block("scheduler.params", Treatment::needless, "");
    schedule.rate = [](std::int64_t, const ScheduledGroup& group) { return group.first_rate; };
    schedule.uses_first_rates = true;
    return false;
  }
  const bool is_complete = fill_step_counts(ledger, autos);
  const Section params(ledger, "scheduler.params.", Treatment::for_caller, "see learning_rate()");
  const Curve curve = type == "WarmupLR"         ? warmup_curve(schedule, params, std::nullopt)
                      : type == "WarmupDecayLR"  ? warmup_curve(schedule, params, read_total_steps(params))
                      : type == "WarmupCosineLR" ? cosine_curve(schedule, params)
                      : type == "LRRangeTest"    ? range_test_curve(schedule, params)
                                                 : one_cycle_curve(schedule, params, has_betas);
  const auto first = static_cast<double>(params.integer("last_batch_iteration", -1).value_or(-1));
  schedule.rate = [=](std::int64_t applied, const ScheduledGroup& group) {
    if (!is_complete)
      throw UsageError("the scheduler's \"auto\" needs the length of the run: set DeepSpeedAuto::max_steps");
    // A scheduler that starts part of the way through sets no rate until it is first stepped.
    return applied == 0 && first >= 0 ? group.first_rate : curve(first + static_cast<double>(applied), group);
  };
  return true;
}

}  // namespace zerocore::detail::deepspeed
