// Points a storage at memory that it does not own, or makes any use of its data throw.
#pragma once

#include <c10/core/DeviceGuard.h>
#include <c10/core/StorageImpl.h>
#include <c10/core/impl/COW.h>
#include <torch/types.h>
#include <torch/version.h>

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <string>
#include <unordered_map>
#include <utility>

#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 11
#error "<zerocore/torch.hpp> needs LibTorch 2.11 or later."
#endif

namespace zerocore::detail::libtorch {

/// Later versions of LibTorch keep the copy-on-write hook apart from the pointer.
template <class Storage>
void replace_pointer(Storage& storage, void* data) {
  if constexpr (requires { storage.clear_materializer(); }) storage.clear_materializer();
  storage.set_data_ptr_noswap(c10::DataPtr(
      data, data, [](void*) {}, storage.device()));
}

inline void forbid_access(c10::StorageImpl& storage, std::string message) {
  replace_pointer(storage, nullptr);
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

inline void allow_access(c10::StorageImpl& storage, void* data) {
  lift_ban(storage);
  replace_pointer(storage, data);
}

/// The same, but copy-on-write for as long as the result lives: whoever asks for a pointer to write through makes the
/// storage move to a copy that it owns. `data` itself is never written.
[[nodiscard]] inline c10::Storage allow_reading(c10::StorageImpl& storage, const void* data) {
  allow_access(storage, const_cast<void*>(data));
  return c10::impl::cow::lazy_clone_storage(storage);
}

/// Makes the copy of a copy-on-write storage in the order of the current stream. LibTorch's own allocator for CUDA
/// makes it on the default stream, where the weights may not have arrived.
class StreamOrderedAllocator final : public c10::Allocator {
 public:
  static void install(c10::StorageImpl& storage) {
    static std::mutex mutex;
    static auto* const all =
        new std::unordered_map<c10::Device, StreamOrderedAllocator>;  // storages may outlive statics
    const std::scoped_lock lock(mutex);
    storage.set_allocator(&all->try_emplace(storage.device(), *storage.allocator(), storage.device()).first->second);
  }

  StreamOrderedAllocator(c10::Allocator& real, c10::Device device) : real_(real), device_(device) {}

  c10::DataPtr allocate(std::size_t bytes) override {
    const c10::DeviceGuard current(device_);
    return real_.allocate(bytes);
  }

  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    const auto view = [&](const void* data) {
      return at::from_blob(const_cast<void*>(data), {static_cast<std::int64_t>(bytes)},
                           at::dtype(at::kByte).device(device_));
    };
    view(to).copy_(view(from));
  }

 private:
  c10::Allocator& real_;
  c10::Device device_;
};

}  // namespace zerocore::detail::libtorch
