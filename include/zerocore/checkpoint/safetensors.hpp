#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <map>
#include <string>
#include <string_view>
#include <tuple>
#include <unordered_map>
#include <utility>
#include <vector>

#include <zerocore/checkpoint/file.hpp>
#include <zerocore/checkpoint/json.hpp>

namespace zerocore::detail::checkpoint {

static_assert(std::endian::native == std::endian::little, "zerocore's checkpoints need a little-endian processor");

using Shape = std::vector<std::int64_t>;
using Metadata = std::map<std::string, std::string>;

inline std::int64_t element_count(const Shape& shape) {
  if (std::find(shape.begin(), shape.end(), 0) != shape.end()) return 0;
  std::int64_t count = 1;
  for (const std::int64_t extent : shape) count = checked_product(count, extent);
  return count;
}

/// Zero for a dtype that we never read. safetensors keeps gaining those, and a file may hold them beside ours.
inline std::int64_t element_bytes(std::string_view dtype) {
  constexpr std::array<std::pair<std::string_view, int>, 14> known{{{"F32", 4},
                                                                    {"F16", 2},
                                                                    {"BF16", 2},
                                                                    {"U8", 1},
                                                                    {"U64", 8},
                                                                    {"F64", 8},
                                                                    {"C64", 8},
                                                                    {"I64", 8},
                                                                    {"I32", 4},
                                                                    {"I16", 2},
                                                                    {"I8", 1},
                                                                    {"U32", 4},
                                                                    {"U16", 2},
                                                                    {"BOOL", 1}}};
  for (const auto& [name, bytes] : known) {
    if (name == dtype) return bytes;
  }
  return 0;
}

struct Tensor {
  std::string name;
  std::string dtype;
  Shape shape;
  std::int64_t begin = 0;  ///< in bytes, from the end of the header
  std::int64_t end = 0;

  [[nodiscard]] std::int64_t bytes() const { return end - begin; }
};

/// The table of contents of a safetensors file. Its tensors stand in the order of their data, with no gaps.
class Header {
 public:
  Header() = default;
  explicit Header(Metadata metadata) : metadata_(std::move(metadata)) {}

  [[nodiscard]] const Metadata& metadata() const { return metadata_; }
  [[nodiscard]] const std::vector<Tensor>& tensors() const { return tensors_; }
  [[nodiscard]] std::int64_t data_bytes() const { return tensors_.empty() ? 0 : tensors_.back().end; }

  [[nodiscard]] const Tensor* find(const std::string& name) const {
    const auto found = positions_.find(name);
    return found == positions_.end() ? nullptr : &tensors_[found->second];
  }

  /// Places a tensor after the last one.
  void add(std::string name, std::string_view dtype, Shape shape) {
    const std::int64_t end = data_bytes() + element_count(shape) * element_bytes(dtype);
    append({std::move(name), std::string(dtype), std::move(shape), data_bytes(), end});
  }

  /// All that precedes the data in the file `path`.
  [[nodiscard]] std::string encode(const Path& path) const {
    std::string json = R"({"__metadata__":)" + Json(metadata_).dump();
    for (const Tensor& tensor : tensors_) {
      json += text(",", json_string(tensor.name), R"(:{"dtype":")", tensor.dtype, R"(","shape":)",
                   Json(tensor.shape).dump(), R"(,"data_offsets":)", Json{tensor.begin, tensor.end}.dump(), "}");
    }
    json += '}';
    json.resize((json.size() + 7) / 8 * 8, ' ');
    check_json(path, json);
    const auto length = std::bit_cast<std::array<char, 8>>(std::uint64_t{json.size()});
    return json.insert(0, length.data(), length.size());
  }

  /// Reads all that precedes the data. It is as long as the data is far from the file's start.
  static std::string read_encoded(const File& file) {
    const auto file_bytes = static_cast<std::uint64_t>(file.size());
    std::uint64_t length = 0;
    file.read(0, std::as_writable_bytes(std::span(&length, 1)));
    if (length > max_json_bytes) {
      refuse(file.path(), "is damaged or not a safetensors file: it claims a header of ", length,
             " bytes, and at most ", max_json_bytes, " are allowed");
    }
    if (sizeof length + length > file_bytes) refuse(file.path(), "is truncated: it ends inside its header");
    return file.read_text(0, static_cast<std::int64_t>(sizeof length + length));
  }

  /// Checks that the tensors cover the rest of the file exactly.
  static Header decode(const File& file, std::string_view encoded) {
    const Path& path = file.path();
    const Json json = parse_json(path, encoded.substr(sizeof(std::uint64_t)));
    if (!json.is_object()) refuse(path, "is not a safetensors file: its header is not a JSON object");

    Header header;
    std::vector<Tensor> tensors;
    for (const auto& member : as_object(json)) {
      interpret(path, member.first, [&] {
        if (member.first != "__metadata__") {
          tensors.push_back(decode_tensor(member.first, member.second));
        } else if (!member.second.is_null()) {
          header.metadata_ = member.second.get<Metadata>();
        }
      });
    }
    std::sort(tensors.begin(), tensors.end(), [](const Tensor& a, const Tensor& b) {
      return std::tie(a.begin, a.end, a.name) < std::tie(b.begin, b.end, b.name);
    });
    for (Tensor& tensor : tensors) {
      if (tensor.begin != header.data_bytes()) refuse(path, "has a gap or an overlap before ", in_quotes(tensor.name));
      header.append(std::move(tensor));
    }

    const std::int64_t present = file.size() - std::ssize(encoded);
    if (present != header.data_bytes()) {
      refuse(path, present < header.data_bytes() ? "is truncated" : "is damaged", ": it has ", present,
             " bytes of data, and its header describes ", header.data_bytes());
    }
    return header;
  }

 private:
  static Tensor decode_tensor(const std::string& name, const Json& json) {
    const std::vector<std::int64_t> offsets = as_counts(json.at("data_offsets"));
    require(offsets.size() == 2 && offsets[0] <= offsets[1], "data_offsets is not a beginning and an end");
    Tensor tensor{name, json.at("dtype").get<std::string>(), as_counts(json.at("shape")), offsets[0], offsets[1]};
    const std::int64_t bytes = checked_product(element_count(tensor.shape), element_bytes(tensor.dtype));
    require(bytes == tensor.bytes() || element_bytes(tensor.dtype) == 0, "its shape does not fit its data_offsets");
    return tensor;
  }

  void append(Tensor tensor) {
    if (tensor.name == "__metadata__" || !positions_.emplace(tensor.name, tensors_.size()).second) {
      fail<CheckpointError>("a file cannot hold a tensor named ", in_quotes(tensor.name), ": the name is taken");
    }
    tensors_.push_back(std::move(tensor));
  }

  Metadata metadata_;
  std::vector<Tensor> tensors_;
  std::unordered_map<std::string, std::size_t> positions_;
};

}  // namespace zerocore::detail::checkpoint
