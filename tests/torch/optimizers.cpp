#include "optimizers.hpp"

#include <zerocore/checkpoint.hpp>

namespace {

template <class T>
using OnThreads =
    zc::ShardedOptimizer<AnyModel,
                         zc::Policies<zc::Precision<T>, zc::Sharding<zc::ZeroStage>, zc::Comm<zc::ThreadComm>>>;

template <class T>
std::shared_ptr<zc::OptimizerBase> make(AnyModel& model, const Choice& choice, const zc::ThreadComm& comm) {
  auto options = settings;
  options.missing_gradient = choice.missing_gradient;
  options.threads = 1;
  options.timeout = std::chrono::minutes(1);
  return std::make_shared<OnThreads<T>>(OnThreads<T>(model, options, comm, zc::ZeroStage(choice.stage)));
}

}  // namespace

std::shared_ptr<zc::OptimizerBase> make_optimizer(AnyModel& model, const Choice& choice, const zc::ThreadComm& comm) {
  if (choice.format == Format::bf16) return make<zc::bf16>(model, choice, comm);
  if (choice.format == Format::f16) return make<zc::f16>(model, choice, comm);
  return make<float>(model, choice, comm);
}

void save_checkpoint(zc::OptimizerBase& optimizer, const std::string& folder, std::span<const std::byte> user_data) {
  zc::save(static_cast<OnThreads<float>&>(optimizer), folder, {.user_data = user_data});
}

std::vector<std::byte> load_checkpoint(zc::OptimizerBase& optimizer, const std::string& folder) {
  return zc::load(optimizer, folder).user_data();
}

void export_to(zc::OptimizerBase& optimizer, const std::string& path, bool buffers) {
  zc::export_weights(optimizer, path, {.buffers = buffers});
}
void import_from(zc::OptimizerBase& optimizer, const std::string& path) { zc::import_weights(optimizer, path); }
