#include "support/rig.hpp"
#include "support/doctest.hpp"

#include <algorithm>
#include <exception>
#include <vector>

#include <zerocore/optimizer_base.hpp>

namespace harness {

/// Calls `visit` with a value of the parameter's type.
template <class Visit>
auto Rig::with_type(std::size_t param, const Visit& visit) const {
  const Format format = arithmetic_.format(model_.tensors.at(param));
  return format == Format::bf16 ? visit(zc::bf16{}) : format == Format::f16 ? visit(zc::f16{}) : visit(float{});
}

Values Rig::fetch(std::size_t param, const void* device) {
  return with_type(param, [&]<class T>(T) {
    std::vector<T> stored(model_.tensors[param].part_size());
    if (!stored.empty()) copy_out(std::as_writable_bytes(std::span(stored)), device);
    return Values(stored.begin(), stored.end());
  });
}

void Rig::copy_out(std::span<std::byte> host, const void* device) {
  std::copy_n(static_cast<const std::byte*>(device), host.size(), host.begin());
}
void Rig::copy_in(void* device, std::span<const std::byte> host) {
  std::ranges::copy(host, static_cast<std::byte*>(device));
}
void Rig::lend(std::span<const std::byte> host, const std::function<void(const void*)>& use) { use(host.data()); }

Values Rig::Weights::values(std::size_t param) const { return rig->fetch(param, address(param)); }
const void* Rig::Weights::address(std::size_t param) const {
  return rig->with_type(param, [&]<class T>(T) -> const void* { return handle->view<T>(zc::ParamId(param)).data(); });
}

void Rig::Gradients::give(std::size_t param, std::span<const float> gradient, By by) const {
  Values total(gradient.begin(), gradient.end());
  if (by != By::add) REQUIRE(gradient.size() == rig->model_.tensors[param].part_size());
  if (by == By::view) std::ranges::transform(values(param), gradient, total.begin(), std::plus());
  rig->with_type(param, [&]<class T>(T) {
    const std::vector<T> stored(total.begin(), total.end());
    const std::span<const std::byte> bytes = std::as_bytes(std::span(stored));
    const auto add = [&](const void* device) {
      handle->add(zc::ParamId(param), std::span(static_cast<const T*>(device), stored.size()));
    };
    if (by == By::add) return bytes.empty() ? add(nullptr) : rig->lend(bytes, add);
    if (void* const view = address(param); !bytes.empty()) rig->copy_in(view, bytes);
  });
}

Values Rig::Gradients::values(std::size_t param) const { return rig->fetch(param, address(param)); }
void* Rig::Gradients::address(std::size_t param) const {
  return rig->with_type(param, [&]<class T>(T) -> void* { return handle->view<T>(zc::ParamId(param)).data(); });
}
void Rig::Gradients::mark_unused(std::size_t param) const { handle->mark_unused(zc::ParamId(param)); }
void Rig::Gradients::commit() const { handle->commit(); }

Rig::Gradients Rig::Pass::open(std::size_t unit) const {
  return {rig, std::make_shared<zc::Gradients>(handle->open(zc::UnitId(unit)))};
}
void Rig::Pass::finish() const { handle->finish(); }

const zc::StepResult& Rig::PreparedStep::preview() const { return handle->preview(); }
zc::StepResult Rig::PreparedStep::apply() const { return handle->apply(); }
zc::StepResult Rig::PreparedStep::skip() const { return handle->skip(); }

int Rig::rank() { return optimizer().rank(); }
int Rig::ranks() { return optimizer().ranks(); }
float Rig::loss_scale() { return optimizer().loss_scale(); }
zc::MemoryUsage Rig::memory() { return optimizer().memory(); }
std::int64_t Rig::step_count(std::size_t param) { return optimizer().step_count(zc::ParamId(param)); }

Rig::Weights Rig::gather(std::size_t unit) {
  return {this, std::make_shared<zc::Weights>(optimizer().gather(zc::UnitId(unit)))};
}
Rig::Pass Rig::begin_pass() { return {this, std::make_shared<zc::Pass>(optimizer().begin_pass())}; }
zc::StepResult Rig::step(const zc::StepOptions& options) { return optimizer().step(options); }
Rig::PreparedStep Rig::prepare_step(const zc::StepOptions& options) {
  return {std::make_shared<zc::PreparedStep>(optimizer().prepare_step(options))};
}
zc::StepResult Rig::discard_gradients() { return optimizer().discard_gradients(); }
void Rig::set_frozen(std::size_t param, bool frozen) {
  frozen ? optimizer().freeze(zc::ParamId(param)) : optimizer().unfreeze(zc::ParamId(param));
}
Values Rig::read(std::size_t param) { return optimizer().read(zc::ParamId(param)); }
void Rig::write(std::size_t param, std::span<const float> values) { optimizer().write(zc::ParamId(param), values); }
void Rig::barrier(std::optional<zc::Seconds> timeout) { optimizer().barrier(timeout); }

void Rig::give(std::size_t param, std::span<const float> gradient, By by) {
  const Pass pass = begin_pass();
  const Gradients gradients = pass.open(model_.tensors[param].unit);
  gradients.give(param, gradient, by);
  gradients.commit();
  pass.finish();
}

std::ostream& operator<<(std::ostream& out, const Setup& setup) {
  const auto print = [&](const zc::ShardPlan& plan) {
    out << " {stage " << plan.stage << ", shards " << plan.shards << ", per cut " << plan.parameters_per_cut << "}";
  };
  out << setup.ranks << " ranks,";
  std::ranges::for_each(setup.unit_plans, print);
  print(setup.plan);
  return out << ", chunk_bytes " << setup.options.chunk_bytes << ", ranks_per_node " << setup.options.ranks_per_node
             << ", gradient_bits " << setup.options.gradient_bits << ", weight_bits " << setup.options.weight_bits
             << ", prefetch_depth " << setup.options.prefetch_depth << (setup.options.overlap ? "" : ", no overlap")
             << (setup.options.defer_update ? ", deferred" : "") << ", page memory " << setup.offload.page_memory
             << ", GPU's share " << setup.offload.gpu_share;
}

void run(const Composition& composition, const Description& model, const Setup& setup,
         const std::function<void(Rig&)>& body) {
  INFO(composition.name, " on ", setup);
  composition.launch(setup.ranks, [&](zc::ThreadComm comm) {
    std::exception_ptr failure;
    {
      INFO("rank ", comm.rank(), " of ", composition.name, " on ", setup);  // each thread has a context of its own
      try {
        body(*composition.make(composition, model.seen_from(comm.rank(), comm.size()), setup, comm));
      } catch (...) {  // doctest adds a context that an exception unwinds to a list that has no lock
        failure = std::current_exception();
      }
    }
    if (failure) std::rethrow_exception(failure);
  });
}

}  // namespace harness
