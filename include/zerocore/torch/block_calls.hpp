#pragma once

#include <torch/csrc/autograd/engine.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>
#include <list>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include <zerocore/torch/binding.hpp>
#include <zerocore/torch/node_units.hpp>

namespace zerocore::detail::libtorch {

/// Gathers a block's weights for each of its calls, and again for each autograd node that the call made.
///
/// LibTorch tells observers of every node that it is about to run, so it does not matter how a loss reaches the node.
/// Nodes that a node makes, for a higher derivative, belong to the same units. A unit is let go when autograd comes to
/// another unit's node, or ends.
class BlockCalls : public std::enable_shared_from_this<BlockCalls> {
 public:
  explicit BlockCalls(Binding& binding) : binding_(binding) {}
  BlockCalls(const BlockCalls&) = delete;
  BlockCalls& operator=(const BlockCalls&) = delete;

  ~BlockCalls() {
    Observers& all = observers();
    const std::scoped_lock lock(all.mutex);
    if (std::erase(all.members, this) > 0 && all.members.empty()) at::removeCallback(all.callback);
  }

  void observe_nodes() {
    Observers& all = observers();
    const std::scoped_lock lock(all.mutex);
    if (all.members.empty()) {
      all.callback =
          at::addGlobalCallback(at::RecordFunctionCallback(before_node).scopes({at::RecordScope::BACKWARD_FUNCTION}));
    }
    all.members.push_back(this);
  }

  [[nodiscard]] NodeUnits& nodes() { return nodes_; }

  [[nodiscard]] Weights gather(UnitId unit) const {
    binding_.require_stream();
    if (torch::autograd::get_current_graph_task_id() == -1) binding_.thread = this_thread_id();
    const ActingFor acting(binding_.thread);
    return binding_.optimizer->gather(unit);
  }

  /// For each tensor that a call returns, while its unit is still gathered.
  void watch(UnitId unit, const Units& units, const at::Tensor& result) {
    if (!result.defined()) return;
    if (is_view_of_weights(unit, result) && binding_.core().pin(unit)) pinned_.push_back(unit);
    // Nodes that the call made on other threads are known to no one, but are reached through its results.
    if (result.grad_fn()) result.grad_fn()->add_tensor_pre_hook(std::make_unique<Hook>(weak_from_this(), units));
    // A view that is later changed in place loses its own node, and its gradient goes straight to its base's.
    if (result.is_view()) watch(unit, units, at::Tensor(result._base()));
  }

  /// For when weights change, which outdates all graphs and all returned views.
  void forget_calls() noexcept {
    nodes_.clear();
    for (const UnitId unit : std::exchange(pinned_, {})) binding_.core().unpin(unit);
  }

  /// For after a failure, which autograd reports before its threads have let go of the pass.
  void release_all() noexcept {
    const std::scoped_lock lock(binding_.mutex);
    held_.clear();
  }

  /// The same for every module that a failed pass has come through. Throws the failure to gather, if it was one.
  static void release_after_failure(const RunningPass* pass) {
    std::exception_ptr cause;
    for (const std::shared_ptr<BlockCalls>& calls : touched_by(pass)) {
      const std::scoped_lock lock(calls->binding_.mutex);
      calls->held_.clear();
      calls->last_pass_ = nullptr;
      if (calls->failure_) cause = std::exchange(calls->failure_, nullptr);
    }
    if (cause) std::rethrow_exception(cause);
  }

 private:
  struct Observers {
    std::mutex mutex;
    std::vector<BlockCalls*> members;
    at::CallbackHandle callback{};
  };

  struct Held {
    int task;  ///< Recomputation runs a backward pass inside another, whose units it must leave alone.
    Weights weights;
  };

  /// Lasts for as long as its node runs.
  struct RunningNode : at::ObserverContext {
    std::vector<std::shared_ptr<BlockCalls>> owners;
    std::list<NodeUnits::Scope> scopes;
  };

  /// A graph may outlive the optimizer.
  class Hook final : public torch::autograd::FunctionPreHook {
   public:
    Hook(std::weak_ptr<BlockCalls> calls, Units units) : calls_(std::move(calls)), units_(std::move(units)) {}

    std::vector<at::Tensor> operator()(const std::vector<at::Tensor>& gradients) override {
      if (const auto calls = calls_.lock()) calls->binding_.in_backward([&] { calls->hold_only(units_); });
      return gradients;
    }

   private:
    std::weak_ptr<BlockCalls> calls_;
    Units units_;
  };

  static Observers& observers() {
    static auto* const all = new Observers;  // a module may outlive the statics
    return *all;
  }

  static std::vector<std::shared_ptr<BlockCalls>> touched_by(const RunningPass* pass) {
    std::vector<std::shared_ptr<BlockCalls>> alive;
    const std::scoped_lock lock(observers().mutex);
    for (BlockCalls* member : observers().members) {
      if (member->last_pass_ != pass) continue;
      if (auto calls = member->weak_from_this().lock()) alive.push_back(std::move(calls));
    }
    return alive;
  }

  static std::unique_ptr<at::ObserverContext> before_node(const at::RecordFunction& node) {
    if (torch::autograd::get_current_graph_task_id() == -1) return nullptr;
    std::vector<std::pair<std::shared_ptr<BlockCalls>, Units>> found;
    {
      const std::scoped_lock lock(observers().mutex);
      for (BlockCalls* member : observers().members) {
        Units units = member->nodes_.of(node.forwardThreadId(), static_cast<std::uint64_t>(node.seqNr()));
        if (!units.empty()) found.emplace_back(member->weak_from_this().lock(), std::move(units));
      }
    }
    std::erase_if(found, [](const auto& entry) { return entry.first == nullptr; });
    if (found.empty()) return nullptr;
    auto running = std::make_unique<RunningNode>();
    for (const auto& [calls, units] : found) {
      running->owners.push_back(calls);
      running->scopes.emplace_back(calls->nodes_, units);
      try {
        calls->hold_only(units);
      } catch (...) {  // LibTorch would swallow it. The node then fails, if it needs the weights.
        const std::scoped_lock lock(calls->binding_.mutex);
        calls->failure_ = std::current_exception();
      }
    }
    return running;
  }

  [[nodiscard]] bool is_view_of_weights(UnitId unit, const at::Tensor& tensor) const {
    return std::ranges::any_of(binding_.optimizer->manifest().parameters(unit), [&](ParamId param) {
      Parameter& parameter = binding_.parameters[param.index()];
      return parameter.is_bound() && parameter.memory().holds(tensor);
    });
  }

  void hold_only(const Units& units) {
    const std::scoped_lock lock(binding_.mutex);
    const ActingFor acting(binding_.thread);
    const int task = torch::autograd::get_current_graph_task_id();
    last_pass_ = RunningPass::current();
    if (std::ranges::count(held_, task, &Held::task) == 0) {
      at_end_of_backward([calls = weak_from_this(), task](bool succeeded) {
        if (const auto alive = calls.lock()) alive->release(task, succeeded);
      });
    }
    std::erase_if(held_, [&](const Held& held) {
      return held.task == task && std::ranges::count(units, held.weights.unit()) == 0;
    });
    for (const UnitId unit : units) {
      const auto is_it = [&](const Held& held) { return held.task == task && held.weights.unit() == unit; };
      if (std::ranges::none_of(held_, is_it)) held_.push_back({task, gather(unit)});
    }
  }

  void release(int task, bool succeeded) {
    const std::scoped_lock lock(binding_.mutex);
    const ActingFor acting(binding_.thread);
    std::erase_if(held_, [&](const Held& held) { return held.task == task; });
    if (!succeeded) return;  // The rest is for release_after_failure.
    failure_ = nullptr;
    if (held_.empty()) last_pass_ = nullptr;
  }

  Binding& binding_;
  NodeUnits nodes_;
  std::vector<Held> held_;
  Units pinned_;  ///< Those that have returned a view of their weights.
  std::exception_ptr failure_;
  std::atomic<const RunningPass*> last_pass_ = nullptr;  ///< That has gathered here.
};

}  // namespace zerocore::detail::libtorch
