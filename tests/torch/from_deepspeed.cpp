// from_deepspeed MODE FILE: zerocore's side of deepspeed_test.py. Each mode reads numbers and prints numbers.
//   keys    prints how each key was treated
//   rates   reads counts of applied steps, and prints the rates of two groups after each
//   scales  reads whether each step overflowed, and prints the scale after it
//   train   reads the ranks, the steps, two sizes, the first weights and each pass's gradient, and prints the last
//   weights
#include <algorithm>
#include <array>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <iterator>
#include <span>
#include <string>
#include <vector>
#include <zerocore/runtime.hpp>

namespace zc = zerocore;

namespace {

/// Two units of one parameter each.
struct Net {
  std::array<std::size_t, 2> sizes{};
  std::span<const float> first_values{};
  std::int64_t rows = 0;  ///< If not 0, the first parameter is a matrix.
  std::array<zc::UnitId, 2> units{};
  std::array<zc::ParamId, 2> params{};

  void describe(zc::Manifest& manifest) {
    for (std::size_t i = 0; i < 2; ++i) {
      units[i] = manifest.add_unit("unit" + std::to_string(i));
      const auto size = static_cast<std::int64_t>(sizes[i]);
      const auto shape = i == 0 && rows > 0 ? std::vector{rows, size / rows} : std::vector{size};
      params[i] = manifest.add(units[i], {.name = "w" + std::to_string(i), .shape = shape});
    }
  }

  void initialize(zc::ParamId param, std::int64_t offset, std::span<float> out) const {
    const auto own = part(first_values, param == params[0] ? 0 : 1);
    std::ranges::copy(own.subspan(static_cast<std::size_t>(offset), out.size()), out.begin());
  }

  [[nodiscard]] std::span<const float> part(std::span<const float> whole, std::size_t i) const {
    return whole.subspan(i * sizes[0], sizes[i]);
  }
};

template <class T>
void run_pass(zc::AnyOptimizer& optimizer, const Net& net, std::span<const float> gradient) {
  auto pass = optimizer.begin_pass();
  for (std::size_t i = 0; i < 2; ++i) {
    auto gradients = pass.open(net.units[i]);
    std::ranges::transform(net.part(gradient, i), gradients.view<T>(net.params[i]).begin(),
                           [&](float g) { return T(g * optimizer.loss_scale()); });
    gradients.commit();
  }
  pass.finish();
}

void train(const zc::Config& config, std::span<const float> input) {
  const auto count = [&](std::size_t i) { return static_cast<std::size_t>(input[i]); };
  const std::size_t ranks = count(0), steps = count(1), size = count(2) + count(3);
  const zc::DeepSpeedFile& file = config.deepspeed.value();
  const zc::DeepSpeedFile::Batch batch = file.batch(static_cast<int>(ranks));
  const auto passes = static_cast<std::size_t>(batch.accumulation_steps);
  if (input.size() != 4 + size * (1 + steps * passes * ranks)) throw zc::UsageError("the passes in a step differ");
  const auto one_pass = config.precision == zc::Config::Precision::f32    ? run_pass<float>
                        : config.precision == zc::Config::Precision::bf16 ? run_pass<zc::bf16>
                                                                          : run_pass<zc::f16>;

  zc::run_on_threads(static_cast<int>(ranks), [&](zc::ThreadComm comm) {
    Net net{{count(2), count(3)}, input.subspan(4), config.rule == zc::Config::Rule::muon ? 20 : 0};
    zc::AnyOptimizer optimizer(net, config, comm);
    const auto rank = static_cast<std::size_t>(comm.rank());
    std::int64_t applied = 0;
    for (std::size_t step = 0; step < steps; ++step) {
      for (std::size_t pass = step * passes; pass < (step + 1) * passes; ++pass) {
        one_pass(optimizer, net, input.subspan(4 + size * (1 + pass * ranks + rank)));
      }
      optimizer.set_learning_rate(file.learning_rate(applied));
      if (optimizer.step({.gradient_factor = batch.gradient_factor}).applied()) ++applied;
    }
    for (const zc::ParamId param : net.params) {
      const std::vector<float> weights = optimizer.read(param);
      if (rank == 0) std::ranges::copy(weights, std::ostream_iterator<float>(std::cout, "\n"));
    }
  });
}

void print_rates(zc::Config config, std::span<const float> steps) {
  const std::array<float, 2> weights{1, 2};
  Net net{{1, 1}, weights};
  config.options.groups.push_back({.lr = 0.5});
  zc::AnyOptimizer optimizer(net, config);
  for (const float step : steps) {
    optimizer.set_learning_rate(config.deepspeed.value().learning_rate(static_cast<std::int64_t>(step)));
    std::cout << optimizer.learning_rate(0) << ' ' << optimizer.learning_rate(1) << '\n';
  }
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3) throw zc::UsageError("usage: from_deepspeed keys|rates|scales|train FILE");
  const std::string mode = argv[1];
  std::ifstream stream(argv[2]);
  zc::Config config = zc::Config::from_deepspeed(std::string(std::istreambuf_iterator<char>(stream), {}));
  config.options.fp32_matrices = true;
  std::vector<float> input;
  for (std::string word; mode != "keys" && std::cin >> word;) input.push_back(std::stof(word));

  std::cout << std::setprecision(17);
  if (mode == "train") {
    train(config, input);
  } else if (mode == "rates") {
    print_rates(config, input);
  } else if (mode == "scales") {
    zc::DynamicScale scaler(config.scale);
    for (const float overflowed : input) {
      scaler.update(zc::ScaleFeedback(overflowed != 0));
      std::cout << scaler.scale() << '\n';
    }
  } else {
    std::cout << *config.deepspeed;
  }
} catch (const zc::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
