// The state of a module that no optimizer holds, as the bytes that Python's torch.save gives for a dict of tensors.
#pragma once

#include <torch/serialize.h>

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include <zerocore/errors.hpp>
#include <zerocore/torch/frontend.hpp>
#include <zerocore/torch/ordinary_mode.hpp>

namespace zerocore::detail::libtorch {

inline std::vector<std::byte> save_buffers(const Buffers& own) {
  Buffers copies;
  for (const auto& buffer : own) copies.insert(buffer.key(), buffer.value().detach().cpu());
  const std::vector<char> pickled = torch::pickle_save(copies);
  const std::span bytes = std::as_bytes(std::span(pickled));
  return {bytes.begin(), bytes.end()};
}

inline Buffers unpickle_buffers(std::span<const std::byte> bytes) {
  if (bytes.empty()) {
    throw CheckpointError(
        "there are no saved buffers: save with user_data = model.save_buffers(), "
        "and on a rank that did not save, load those of read_user_data(folder, 0)");
  }
  try {
    const auto* first = reinterpret_cast<const char*>(bytes.data());
    Buffers buffers;
    for (const auto& entry : torch::pickle_load({first, first + bytes.size()}).toGenericDict()) {
      buffers.insert(entry.key().toStringRef(), entry.value().toTensor());
    }
    return buffers;
  } catch (const c10::Error& error) {
    fail<CheckpointError>("these bytes did not come from save_buffers(): ", error.what_without_backtrace());
  }
}

inline void load_buffers(const Buffers& own, std::span<const std::byte> bytes) {
  const Buffers saved = unpickle_buffers(bytes);
  for (const auto& buffer : saved) {
    if (!own.contains(buffer.key())) throw CheckpointError("the module lacks the buffer " + in_quotes(buffer.key()));
  }
  for (const auto& buffer : own) {
    if (!saved.contains(buffer.key()))
      throw CheckpointError("the buffer " + in_quotes(buffer.key()) + " was not saved");
    if (const at::Tensor values = saved.at(buffer.key()); values.sizes() != buffer.value().sizes()) {
      fail<CheckpointError>("the buffer ", in_quotes(buffer.key()), " has the shape ", buffer.value().sizes(),
                            ", but was saved with ", values.sizes());
    }
  }
  const OrdinaryMode ordinary;
  for (const auto& buffer : own) buffer.value().detach().copy_(saved.at(buffer.key()));
}

}  // namespace zerocore::detail::libtorch
