// Makes any use of a storage's data throw, and lifts that again.
#pragma once

#include <c10/core/StorageImpl.h>
#include <torch/version.h>

#include <string>
#include <utility>

#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 11
#error "<zerocore/torch.hpp> needs LibTorch 2.11 or later."
#endif

namespace zerocore::detail::libtorch {

inline void forbid_access(c10::StorageImpl& storage, std::string message) {
  storage.set_data_ptr_noswap(c10::DataPtr(nullptr, storage.device()));
  storage.release_data_and_set_meta_custom_data_ptr_error_msg_(std::move(message));
}

#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 14
// LibTorch 2.11 has no call that lifts the ban, and keeps its flag private. An explicit instantiation may name a
// private member, and its friend function hands that out.
inline bool& is_forbidden(c10::StorageImpl& storage);

template <bool c10::StorageImpl::*Flag>
struct ForbiddenFlag {
  friend bool& is_forbidden(c10::StorageImpl& storage) { return storage.*Flag; }
};
template struct ForbiddenFlag<&c10::StorageImpl::throw_on_immutable_data_ptr_>;

inline void lift_ban(c10::StorageImpl& storage) { is_forbidden(storage) = false; }
#else
inline void lift_ban(c10::StorageImpl& storage) { storage.clear_data_ptr_access_error_msg_(); }
#endif

/// The storage does not own `data`.
inline void allow_access(c10::StorageImpl& storage, void* data) {
  lift_ban(storage);
  storage.set_data_ptr_noswap(c10::DataPtr(data, storage.device()));
}

}  // namespace zerocore::detail::libtorch
