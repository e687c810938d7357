// The other side of convert_test.py. It reads a task in JSON from standard input, loads a checkpoint, takes a step for
// each set of gradients, saves, and prints the weights and the loss scale.
#include <algorithm>
#include <exception>
#include <iostream>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>
#include <zerocore/checkpoint.hpp>
#include <zerocore/zerocore.hpp>

namespace zc = zerocore;

namespace {

using Json = nlohmann::json;

/// Each parameter is a unit.
struct ListedModel {
  const Json& listed;
  std::map<std::string, zc::ParamId> params{};

  void describe(zc::Manifest& manifest) {
    for (const Json& entry : listed) {
      const auto name = entry.at("name").get<std::string>();
      params[name] = manifest.add(manifest.add_unit(name), {.name = name,
                                                            .shape = entry.at("shape").get<std::vector<std::int64_t>>(),
                                                            .group = entry.at("group").get<int>(),
                                                            .trainable = entry.at("trainable").get<bool>()});
      for (const Json& alias : entry.at("aliases")) manifest.alias(alias.get<std::string>(), params[name]);
    }
  }
  static void initialize(zc::ParamId, std::int64_t, std::span<float> out) { std::ranges::fill(out, 0.0F); }
};

void take_step(zc::OptimizerBase& opt, const ListedModel& model, const Json& given) {
  auto pass = opt.begin_pass();
  for (const auto& [name, param] : model.params) {
    if (!given.contains(name)) continue;
    auto gradients = pass.open(opt.manifest().unit(param));
    std::ranges::transform(given.at(name).get<std::vector<float>>(), gradients.view<float>(param).begin(),
                           [&](float gradient) { return gradient * opt.loss_scale(); });
    gradients.commit();
  }
  pass.finish();
  if (const zc::StepResult result = opt.step(); !result.applied()) std::cerr << result << '\n';
}

template <class Rule>
void resume(const Json& task) {
  using Policies = zc::Policies<zc::Precision<float>, zc::Sharding<zc::Zero3>, zc::Comm<zc::ThreadComm>,
                                zc::Scaler<zc::DynamicScale>, zc::Update<Rule>>;
  using Optimizer = zc::ShardedOptimizer<ListedModel, Policies>;
  zc::run_on_threads(task.at("ranks").get<int>(), [&](zc::ThreadComm comm) {
    ListedModel model{task.at("parameters")};
    typename Optimizer::Options options;
    options.groups.resize(task.at("groups").get<std::size_t>());
    Optimizer opt(model, options, comm, zc::DynamicScale({.interval = task.at("interval").get<std::int64_t>()}));

    const zc::LoadResult loaded = zc::load(opt, task.at("load").get<std::string>());
    for (const Json& gradients : task.at("steps")) take_step(opt, model, gradients);
    zc::save(opt, task.at("save").get<std::string>(), {.user_data = loaded.user_data()});

    Json result{{"scale", opt.loss_scale()}};
    for (const auto& [name, param] : model.params) result["weights"][name] = opt.read(param);
    if (comm.rank() == 0) std::cout << result << '\n';
  });
}

}  // namespace

int main() try {
  const Json task = Json::parse(std::cin);
  const std::map<std::string, void (*)(const Json&)> rules{
      {"AdamW", resume<zc::AdamW>}, {"Adam", resume<zc::Adam>}, {"Sgd", resume<zc::Sgd>}, {"Lion", resume<zc::Lion>}};
  rules.at(task.at("rule").get<std::string>())(task);
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
