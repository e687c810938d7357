#pragma once

#include <torch/types.h>

#include <algorithm>
#include <cstdint>
#include <functional>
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
    if (options.start_from_rank_0) manifest.initialize_on_rank_0();
    std::vector<Block*> blocks;
    std::unordered_map<Block*, UnitId> units;
    std::int64_t loose_elements = 0;
    for (const auto& [tensor, names, block, needs_fp32] : entries_) {
      const std::string& name = names.front();
      if (block == nullptr && (loose_elements += tensor.numel()) > options.unit_elements) {
        units.erase(nullptr);
        loose_elements = tensor.numel();
      }
      if (!units.contains(block)) {
        units[block] = manifest.add_unit(block != nullptr ? block_names_.at(block) : name);
        blocks.push_back(block);
      }
      const ParamId param = manifest.add(
          units[block], {.name = name,
                         .shape = tensor.sizes().vec(),
                         .group = options.group ? options.group(name, tensor) : 0,
                         .trainable = tensor.requires_grad(),
                         .keep_fp32 = needs_fp32 || (options.keep_fp32 && options.keep_fp32(name, tensor)),
                         .matrices = options.matrices ? options.matrices(name, tensor) : std::vector<MatrixShape>()});
      for (std::size_t i = 1; i < names.size(); ++i) manifest.alias(names[i], param);
    }
    return blocks;
  }

 private:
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
