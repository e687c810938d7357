#pragma once

#include <torch/types.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <unordered_map>
#include <utility>
#include <vector>

#include <zerocore/model/fields.hpp>
#include <zerocore/model/manifest.hpp>
#include <zerocore/torch/frontend.hpp>
#include <zerocore/torch/gradient_watch.hpp>

namespace zerocore {

/// How a module's parameters are described. A tied parameter is asked about once, under its first name.
struct TorchOptions {
  /// An index into Options::groups. By default, 0.
  std::function<int(const std::string& name, const at::Tensor& parameter)> group{};
  /// Whether it stays float in every precision. Those of a batch or instance norm with float statistics always do.
  std::function<bool(const std::string& name, const at::Tensor& parameter)> keep_fp32{};
  /// Parameters outside any TorchBlock share a unit up to this many elements. A larger one has a unit to itself.
  std::int64_t unit_elements = 8 << 20;
  /// Whether a buffer is each rank's own, as a position in the data is. Such a one is neither copied from rank 0,
  /// exported nor imported. By default, none is.
  std::function<bool(const std::string& name, const at::Tensor& buffer)> per_rank{};
  /// Lets writes to weights reach the masters. Turn it off only for a program that never writes to one.
  bool copy_on_write = true;
  /// For a rule such as Muon: the matrices that a stacked or fused parameter holds. See ParamSpec::matrices.
  std::function<std::vector<MatrixShape>(const std::string& name, const at::Tensor& parameter)> matrices{};
  /// If false, each rank fills its shards from its own module, and no values travel. That suits a module whose weights
  /// are about to be imported or loaded.
  bool start_from_rank_0 = true;
  /// Whether its `matrices` lie side by side. See ParamSpec::along_columns.
  std::function<bool(const std::string& name, const at::Tensor& parameter)> along_columns{};
  /// For tensor parallelism: which part of a larger tensor it is. `matrices` are then those of that tensor.
  std::function<TensorPart(const std::string& name, const at::Tensor& parameter)> part{};
  /// See ParamSpec::sum_over_parts.
  std::function<bool(const std::string& name, const at::Tensor& parameter)> sum_over_parts{};
  /// For an expert or a pipeline's stage: the ranks that hold it, or none for all. The other ranks' modules have the
  /// parameter too, but its values there are never read. It is asked about buffers as well.
  std::function<std::vector<int>(const std::string& name, const at::Tensor& parameter)> owners{};
  /// See Manifest::set_pipeline_stages.
  std::optional<int> pipeline_stages{};
};

namespace detail::libtorch {

/// A module's distinct floating-point parameters, in order. Those of whole numbers cannot train, and count as buffers.
class Survey {
 public:
  struct Entry {
    at::Tensor tensor;
    std::vector<std::string> names;
    Block* block;  ///< The innermost around it. Null if there is none, or if its names disagree on which.
    bool needs_fp32 = false;
  };

  explicit Survey(Frontend& module) {
    for (const NamedParameter& parameter : module.parameters()) add(parameter);
    require_disjoint();
  }

  [[nodiscard]] const std::vector<Entry>& entries() const { return entries_; }

  /// Registers the entries, in order. Returns the block of each unit, or null.
  std::vector<Block*> describe(Manifest& manifest, const TorchOptions& options) const {
    positive("unit_elements", options.unit_elements);
    if (options.start_from_rank_0) manifest.initialize_on_first_holders();
    if (options.pipeline_stages) manifest.set_pipeline_stages(*options.pipeline_stages);
    // A block's unit has its parameters' owners if they agree, and otherwise those that live on all ranks.
    std::vector<Owners> owners;
    std::unordered_map<Block*, Owners> of_blocks;
    for (const Entry& entry : entries_) {
      std::ranges::sort(owners.emplace_back(ask(options.owners, entry)));
      Owners& shared = of_blocks.try_emplace(entry.block, owners.back()).first->second;
      if (shared != owners.back()) shared.clear();
    }
    struct Unit {
      std::optional<UnitId> id;
      std::int64_t elements = 0;
    };
    std::map<std::pair<Block*, Owners>, Unit> units;
    std::vector<Block*> blocks;
    for (std::size_t index = 0; index < entries_.size(); ++index) {
      const Entry& entry = entries_[index];
      const std::vector<std::string>& names = entry.names;
      Block* const block = owners[index] == of_blocks[entry.block] ? entry.block : nullptr;
      Unit& unit = units[{block, owners[index]}];
      if (block == nullptr && (unit.elements += entry.tensor.numel()) > options.unit_elements)
        unit = {{}, entry.tensor.numel()};
      if (!unit.id) {
        unit.id = manifest.add_unit(block != nullptr ? block_names_.at(block) : names.front(),
                                    owners[index].empty() ? UnitOptions{} : UnitOptions{owners[index]});
        blocks.push_back(block);
      }
      const ParamId param = manifest.add(*unit.id, spec_of(entry, options));
      for (std::size_t i = 1; i < names.size(); ++i) manifest.alias(names[i], param);
    }
    return blocks;
  }

 private:
  using Owners = std::vector<int>;

  template <class Answer>
  static Answer ask(const std::function<Answer(const std::string&, const at::Tensor&)>& option, const Entry& entry) {
    return option ? option(entry.names.front(), entry.tensor) : Answer{};
  }

  static ParamSpec spec_of(const Entry& entry, const TorchOptions& options) {
    ParamSpec spec{.name = entry.names.front(),
                   .shape = entry.tensor.sizes().vec(),
                   .group = ask(options.group, entry),
                   .trainable = entry.tensor.requires_grad(),
                   .keep_fp32 = entry.needs_fp32 || ask(options.keep_fp32, entry),
                   .matrices = ask(options.matrices, entry),
                   .part = ask(options.part, entry),
                   .sum_over_parts = ask(options.sum_over_parts, entry),
                   .along_columns = ask(options.along_columns, entry)};
    const TensorPart& part = spec.part;
    if (!spec.sum_over_parts && part.parts > 1 && part.axis >= 0 && part.axis < std::ssize(spec.shape))
      spec.shape[to_size(part.axis)] *= part.parts;
    return spec;
  }

  void add(const NamedParameter& parameter) {
    const auto& [name, tensor, block, block_name, needs_fp32] = parameter;
    block_names_.try_emplace(block, block_name);
    if (at::isIntegralType(tensor.scalar_type(), /*includeBool=*/true)) return;
    const auto [known, is_new] = index_.try_emplace(tensor.unsafeGetTensorImpl(), entries_.size());
    if (is_new) {
      require_supported(name, tensor);
      entries_.push_back({tensor, {}, block});
    }
    Entry& entry = entries_[known->second];
    entry.names.push_back(name);
    entry.needs_fp32 = entry.needs_fp32 || needs_fp32;
    if (entry.block != block) entry.block = nullptr;
  }

  void require_supported(const std::string& name, const at::Tensor& tensor) const {
    const auto refuse = [&](const auto&... cause) { fail<UsageError>("parameter ", in_quotes(name), cause...); };
    if (!tensor.is_floating_point()) refuse(" has the type ", tensor.scalar_type(), ", but must be real");
    if (tensor.layout() != at::kStrided) refuse(" has the layout ", tensor.layout(), ", but must be dense");
    if (!tensor.is_leaf()) refuse(" is computed from another tensor: register that one, and compute this in forward()");
    if (!tensor.is_cpu() && !tensor.is_cuda()) refuse(" is on ", tensor.device(), ", but must be on the CPU or CUDA");
    if (!entries_.empty() && tensor.device() != entries_[0].tensor.device()) {
      refuse(" is on ", tensor.device(), " and ", in_quotes(entries_[0].names[0]), " on ", entries_[0].tensor.device(),
             ", but a rank has one device");
    }
    if (tensor.requires_grad() && GradientHook::of(tensor) != nullptr) {
      refuse(" belongs to another optimizer");
    }
  }

  /// Two tensors that only share memory would silently come apart, since each is given its own.
  void require_disjoint() const {
    std::vector<std::tuple<std::uintptr_t, std::int64_t, std::int64_t, std::size_t>> ranges;
    for (std::size_t i = 0; i < entries_.size(); ++i) {
      const at::Tensor& tensor = entries_[i].tensor;
      if (tensor.numel() == 0) continue;
      std::int64_t end = tensor.storage_offset() + 1;
      for (std::int64_t axis = 0; axis < tensor.dim(); ++axis) end += (tensor.size(axis) - 1) * tensor.stride(axis);
      ranges.emplace_back(reinterpret_cast<std::uintptr_t>(tensor.storage().unsafeGetStorageImpl()),
                          tensor.storage_offset() * tensor.element_size(), end * tensor.element_size(), i);
    }
    std::ranges::sort(ranges);
    for (std::size_t i = 1; i < ranges.size(); ++i) {
      const auto& [storage, begin, end, entry] = ranges[i - 1];
      const auto& [next_storage, next_begin, next_end, next] = ranges[i];
      if (storage != next_storage || end <= next_begin) continue;
      throw UsageError("parameters " + in_quotes(entries_[entry].names[0]) + " and " +
                       in_quotes(entries_[next].names[0]) +
                       " share memory but are different tensors: to tie them, register one tensor under both names");
    }
  }

  std::vector<Entry> entries_;
  std::unordered_map<const c10::TensorImpl*, std::size_t> index_;
  std::unordered_map<Block*, std::string> block_names_;
};

}  // namespace detail::libtorch
}  // namespace zerocore
