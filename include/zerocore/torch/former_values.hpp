#pragma once

#include <torch/types.h>

#include <cstddef>
#include <cstdint>
#include <iterator>
#include <map>
#include <optional>
#include <vector>

#include <zerocore/torch/ordinary_mode.hpp>

namespace zerocore::detail::libtorch {

/// Watches the memory that parameters had before their optimizer, for as long as the program keeps views of it. A write
/// through such a view would have changed the weight in plain LibTorch, and cannot reach it now.
class FormerValues {
 public:
  /// Before any parameter is bound. Memory that LibTorch did not allocate may be gone later, and is left alone.
  void remember(std::size_t param, const at::Tensor& tensor) {
    if (tensor.storage().allocator() == nullptr) return;
    const OrdinaryMode ordinary;
    storages_[tensor.storage().unsafeGetStorageImpl()].push_back({param, tensor.variable_data(), {}});
  }

  /// Frees a bound parameter's former storage, unless something else still refers to it.
  void release_if_unseen(const c10::StorageImpl* storage) {
    const auto found = storages_.find(storage);
    if (found != storages_.end() && !is_seen(found->second)) storages_.erase(found);
  }

  /// Once all are bound.
  void begin() {
    const OrdinaryMode ordinary;
    for (auto& [storage, formers] : storages_) {
      for (Former& former : formers) former.snapshot = bytes_of(former.values).clone();
    }
  }

  /// A parameter whose former memory has been written since the last call, if any.
  std::optional<std::size_t> find_write() {
    std::optional<std::size_t> written;
    for (auto entry = storages_.begin(); entry != storages_.end();) {
      for (const Former& former : entry->second) {
        const OrdinaryMode ordinary;
        if (at::equal(bytes_of(former.values), former.snapshot)) continue;
        former.snapshot.copy_(bytes_of(former.values));
        written = former.param;
      }
      entry = is_seen(entry->second) ? std::next(entry) : storages_.erase(entry);
    }
    return written;
  }

 private:
  struct Former {
    std::size_t param;
    at::Tensor values;
    at::Tensor snapshot;
  };

  static bool is_seen(const std::vector<Former>& formers) {
    return formers[0].values.storage().use_count() > formers.size();
  }

  /// An expanded tensor has each of its values once.
  static at::Tensor bytes_of(at::Tensor values) {
    for (std::int64_t axis = 0; axis < values.dim(); ++axis) {
      if (values.stride(axis) == 0 && values.size(axis) > 1) values = values.narrow(axis, 0, 1);
    }
    return values.unsqueeze(-1).view(at::kByte);
  }

  std::map<const c10::StorageImpl*, std::vector<Former>> storages_;
};

}  // namespace zerocore::detail::libtorch
