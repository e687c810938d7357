// The buffers that belong with a module's weights: all ranks start with rank 0's, and files of weights carry them.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include <zerocore/engine/ranks/peers.hpp>
#include <zerocore/model/adapter_hooks.hpp>
#include <zerocore/torch/buffers.hpp>
#include <zerocore/torch/survey.hpp>

namespace zerocore::detail::libtorch {

using Dtype = std::pair<std::string_view, at::ScalarType>;
inline constexpr std::array<Dtype, 14> safetensors_dtypes{{{"F32", at::kFloat},
                                                           {"F16", at::kHalf},
                                                           {"BF16", at::kBFloat16},
                                                           {"F64", at::kDouble},
                                                           {"C64", at::kComplexFloat},
                                                           {"I64", at::kLong},
                                                           {"I32", at::kInt},
                                                           {"I16", at::kShort},
                                                           {"I8", at::kChar},
                                                           {"U64", at::kUInt64},
                                                           {"U32", at::kUInt32},
                                                           {"U16", at::kUInt16},
                                                           {"U8", at::kByte},
                                                           {"BOOL", at::kBool}}};

inline std::string buffer_bytes(const at::Tensor& buffer) {
  const at::Tensor dense = buffer.detach().cpu().resolve_conj().resolve_neg().contiguous();
  return dense.numel() == 0 ? "" : std::string(static_cast<const char*>(dense.const_data_ptr()), dense.nbytes());
}

inline void set_buffer(const at::Tensor& buffer, std::string_view dtype, std::span<const std::byte> bytes) {
  const OrdinaryMode ordinary;
  const at::ScalarType type = std::ranges::find(safetensors_dtypes, dtype, &Dtype::first)->second;
  const at::Tensor values = at::from_blob(const_cast<std::byte*>(bytes.data()), buffer.sizes(), type);
  const bool is_expanded = std::ranges::count(buffer.strides(), 0) > 0;
  if (!is_expanded) {
    buffer.detach().copy_(values);
  } else if (const at::Tensor own = at::empty_like(buffer, at::MemoryFormat::Contiguous).copy_(values);
             !own.equal(buffer)) {
    buffer.set_data(own);
  }
}

/// It leaves out those that safetensors cannot hold, such as sparse ones.
inline std::vector<ModelBuffer> shared_buffers(const Buffers& all, const TorchOptions& options) {
  std::vector<ModelBuffer> shared;
  for (const auto& named : all) {
    const at::Tensor& buffer = named.value();
    const auto* dtype = std::ranges::find(safetensors_dtypes, buffer.scalar_type(), &Dtype::second);
    if (dtype == safetensors_dtypes.end() || buffer.layout() != at::kStrided || buffer.is_meta()) continue;
    if (options.per_rank && options.per_rank(named.key(), buffer)) continue;
    shared.push_back(
        {named.key(), std::string(dtype->first), buffer.sizes().vec(), [buffer] { return buffer_bytes(buffer); },
         [buffer](std::string_view type, std::span<const std::byte> bytes) { set_buffer(buffer, type, bytes); }});
  }
  return shared;
}

/// On all ranks. A buffer whose type or shape differs from rank 0's, or that rank 0 lacks, can only be a rank's own.
inline void copy_buffers_from_rank_0(Peers& peers, const std::vector<ModelBuffer>& buffers) {
  const Awaiting awaiting{"take part in sending rank 0's buffers"};
  const auto label_of = [](const ModelBuffer& buffer) {
    return text(buffer.dtype, at::IntArrayRef(buffer.shape), buffer.name);
  };
  std::unordered_map<std::string, const ModelBuffer*> own;
  for (const ModelBuffer& buffer : buffers) own[label_of(buffer)] = &buffer;
  const bool leads = peers.rank() == 0;
  const std::size_t count = peers.all_gather_one(buffers.size(), awaiting).front();
  for (std::size_t i = 0; i < count; ++i) {
    const auto found = own.find(peers.broadcast(leads ? label_of(buffers[i]) : "", awaiting));
    const std::string bytes = peers.broadcast(leads ? buffers[i].read() : "", awaiting);
    if (!leads && found != own.end()) found->second->write(found->second->dtype, std::as_bytes(std::span(bytes)));
  }
}

/// On all ranks. The ranks that do not own a buffer take its first owner's values, and `with_owners` so do the others.
inline void spread_owned_buffers(Peers& peers, const Buffers& all, const TorchOptions& options, bool with_owners) {
  const std::vector<ModelBuffer> shared = shared_buffers(all, options);
  for (const auto& named : all) {
    const std::vector<int> owners = options.owners(named.key(), named.value());
    if (owners.empty()) continue;
    const auto own = std::ranges::find(shared, named.key(), &ModelBuffer::name);
    const bool gives = own != shared.end() && peers.rank() == std::ranges::min(owners);
    const std::string bytes = peers.first_text(gives ? own->read() : "", {"send the buffer", named.key()});
    const bool takes = own != shared.end() && (with_owners || std::ranges::count(owners, peers.rank()) == 0);
    if (takes && !gives && bytes.size() == named.value().nbytes())
      own->write(own->dtype, std::as_bytes(std::span(bytes)));
  }
}

}  // namespace zerocore::detail::libtorch
