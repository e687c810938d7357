#pragma once

#include <torch/types.h>

#include <string>
#include <utility>

#include <zerocore/torch/ordinary_mode.hpp>
#include <zerocore/torch/storage_access.hpp>

namespace zerocore::detail::libtorch {

/// One parameter's storage, of which only the pointer ever changes. The views that autograd saved in the forward pass
/// share the storage, so they follow the weights to wherever they are gathered next.
///
/// The optimizer's weights are shown copy-on-write, so no route leads to writing them. Once LibTorch has made a copy,
/// that is shown instead, and compared with the weights to find what was written.
class WeightMemory {
 public:
  /// `tensor` is contiguous, and the only user of its storage.
  WeightMemory(at::Tensor tensor, bool copy_on_write)
      : tensor_(std::move(tensor)), copy_on_write_(copy_on_write && tensor_.numel() > 0) {
    storage().set_resizable(false);
    StreamOrderedAllocator::install(storage());
  }

  [[nodiscard]] const at::Tensor& tensor() const { return tensor_; }
  [[nodiscard]] bool is_present() const { return present_; }

  /// Tensor::is_alias_of may touch the data, which throws while that is away.
  [[nodiscard]] bool holds(const at::Tensor& tensor) const {
    return tensor.has_storage() && tensor.storage().unsafeGetStorageImpl() == &storage();
  }

  void arrive(const void* weights) {
    weights_ = weights;
    present_ = true;
    if (copy_.defined()) {
      if (!is_edited()) refresh_copy();
      allow_access(storage(), copy_.data_ptr());
    } else if (copy_on_write_) {
      lender_ = allow_reading(storage(), weights);
    } else {
      allow_access(storage(), const_cast<void*>(weights));
    }
  }

  /// A copy is kept if it was edited. With `keep_address`, or while the storage has other views, it is also kept for
  /// those who hold a pointer to it, as a NumPy array does.
  void leave(std::string message, bool keep_address) {
    try {
      look_for_edits();
    } catch (const c10::Error&) {  // as for want of memory. Handles end in destructors, which cannot throw.
      lost_track_ = true;
    }
    forbid_access(storage(), std::move(message));
    lender_ = {};
    present_ = false;
    constexpr std::size_t usual_users = 2;  // this object's tensor, and the parameter
    if (!keep_address && !is_edited() && tensor_.storage().use_count() <= usual_users) copy_.reset();
  }

  /// For good. A copy lasts as long as the storage does.
  void end(std::string message) {
    if (present_ && !copy_.defined() && lender_ && storage().data() != weights_) take_copy();
    forbid_access(storage(), std::move(message));
    const auto free_copy = [](void* copy) { delete static_cast<at::Tensor*>(copy); };
    storage().set_data_ptr_noswap({nullptr, new at::Tensor(std::move(copy_)), free_copy, storage().device()});
  }

  void look_for_edits() {
    if (!present_ || (!copy_.defined() && (!lender_ || storage().data() == weights_))) return;
    const OrdinaryMode ordinary;
    if (!copy_.defined()) take_copy();
    edited_ = as_bits(copy_) != as_bits(weights());
    if (!edited_.any().item<bool>()) edited_.reset();
  }

  /// Whether a write may have been lost since the last call.
  [[nodiscard]] bool has_lost_track() { return std::exchange(lost_track_, false); }

  /// As of the last look.
  [[nodiscard]] bool is_edited() const { return edited_.defined(); }

  /// Puts the edited elements in a flat tensor of floats on the CPU.
  void apply_edits(const at::Tensor& masters) const {
    const OrdinaryMode ordinary;
    if (is_edited()) masters.copy_(at::where(edited_.cpu(), copy_.to(at::kCPU, at::kFloat), masters));
  }

  /// The masters have `taken` the edits, or else they are undone.
  void end_edits(bool taken) {
    if (!std::exchange(edited_, {}).defined() || !present_) return;
    const OrdinaryMode ordinary;
    taken ? void(weights().copy_(copy_)) : refresh_copy();  // a gathered unit does not follow its shards
  }

 private:
  [[nodiscard]] c10::StorageImpl& storage() const { return *tensor_.storage().unsafeGetStorageImpl(); }

  [[nodiscard]] at::Tensor weights() const {
    return at::from_blob(const_cast<void*>(weights_), {tensor_.numel()}, tensor_.options());
  }

  static at::Tensor as_bits(const at::Tensor& values) {
    return values.view(values.element_size() == 2 ? at::kShort : at::kInt);
  }

  void refresh_copy() const {
    const OrdinaryMode ordinary;
    copy_.copy_(weights());
  }

  /// The copy stays at its address, but becomes this object's.
  void take_copy() {
    void* const data = storage().mutable_data();
    const c10::Storage owner(c10::Storage::use_byte_size_t(), storage().nbytes(),
                             storage().set_data_ptr({data, storage().device()}));
    copy_ = at::empty({0}, tensor_.options()).set_(owner, 0, {tensor_.numel()}, {1});
    lender_ = {};
  }

  at::Tensor tensor_;
  bool copy_on_write_;
  bool lost_track_ = false;
  const void* weights_ = nullptr;
  bool present_ = false;
  c10::Storage lender_;  ///< While the weights are shown copy-on-write.
  at::Tensor copy_;      ///< Flat.
  at::Tensor edited_;    ///< Which of its elements differ from the weights, if any does.
};

}  // namespace zerocore::detail::libtorch
