#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include <zerocore/checkpoint/safetensors.hpp>
#include <zerocore/numeric/half.hpp>

// Between the floats that the engine deals in and the elements of a tensor in a file.

namespace zerocore::detail::checkpoint {

inline const char* dtype_of(DataType type) {
  return type == DataType::f32 ? "F32" : type == DataType::f16 ? "F16" : "BF16";
}

inline DataType float_type(const Path& path, const Tensor& tensor) {
  for (const DataType type : {DataType::f32, DataType::f16, DataType::bf16}) {
    if (tensor.dtype == dtype_of(type)) return type;
  }
  refuse(path, "holds ", in_quotes(tensor.name), " as ", tensor.dtype, ", but only F32, F16 and BF16 can be read");
}

inline void require_shape(const Path& path, const std::string& name, const Shape& found, const Shape& wanted) {
  if (found == wanted) return;
  refuse(path, "gives ", in_quotes(name), " the shape ", Json(found).dump(), ", but it must be ", Json(wanted).dump());
}

class Converter {
 public:
  /// Valid until the next call.
  Bytes narrow(std::span<const float> values, DataType type) {
    if (type == DataType::f32) return std::as_bytes(values);
    halves_.resize(values.size());
    for (std::size_t i = 0; i < values.size(); ++i) {
      halves_[i] = type == DataType::f16 ? f16(values[i]).bits() : bf16(values[i]).bits();
    }
    return std::as_bytes(std::span(halves_));
  }

  /// Fills `values` from element `first` of a tensor, whose bytes come from `read(offset, std::span<std::byte>)`.
  template <class Read>
  void widen(std::span<float> values, DataType type, std::int64_t first, const Read& read) {
    if (type == DataType::f32) return read(first * 4, std::as_writable_bytes(values));
    halves_.resize(values.size());
    read(first * 2, std::as_writable_bytes(std::span(halves_)));
    for (std::size_t i = 0; i < values.size(); ++i) {
      values[i] = type == DataType::f16 ? float(f16::from_bits(halves_[i])) : float(bf16::from_bits(halves_[i]));
    }
  }

 private:
  std::vector<std::uint16_t> halves_;
};

}  // namespace zerocore::detail::checkpoint
