#pragma once

#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <set>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include <zerocore/errors.hpp>

#include "support/doctest.hpp"

namespace checkpoint_test {

namespace fs = std::filesystem;

/// A new folder that is removed with all that it holds.
class Scratch {
 public:
  Scratch() {
    std::string pattern = (fs::temp_directory_path() / "zerocore-test-XXXXXX").string();
    REQUIRE(::mkdtemp(pattern.data()) != nullptr);
    path_ = pattern;
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() { fs::remove_all(path_); }

  [[nodiscard]] const fs::path& path() const { return path_; }
  fs::path operator/(const fs::path& name) const { return path_ / name; }

 private:
  fs::path path_;
};

inline std::string read_file(const fs::path& path) {
  std::ostringstream contents;
  contents << std::ifstream(path, std::ios::binary).rdbuf();
  return contents.str();
}

inline void write_file(const fs::path& path, std::string_view contents) {
  fs::remove(path);  // ext4 writes a file out at once if it was truncated, which is slow
  std::ofstream(path, std::ios::binary) << contents;
}

inline void flip_a_bit(const fs::path& file) {
  std::string bytes = read_file(file);
  bytes[bytes.size() / 2] = static_cast<char>(bytes[bytes.size() / 2] ^ 1);
  write_file(file, bytes);
}

inline std::set<std::string> names_in(const fs::path& folder) {
  std::set<std::string> names;
  for (const auto& entry : fs::directory_iterator(folder)) names.insert(entry.path().filename().string());
  return names;
}

/// The bytes of a safetensors file, put together without the library.
inline std::string safetensors(std::string_view header, std::string_view data = {}) {
  std::string file;
  for (int byte = 0; byte < 8; ++byte) file += static_cast<char>(std::uint64_t{header.size()} >> (8 * byte));
  return file.append(header).append(data);
}

/// A file of fp32 vectors, put together without the library.
inline std::string vectors(const std::map<std::string, std::vector<float>>& tensors) {
  std::string header;
  std::string data;
  for (const auto& [name, values] : tensors) {
    header +=
        zerocore::detail::text(header.empty() ? "{\"" : ",\"", name, R"(":{"dtype":"F32","shape":[)", values.size(),
                               R"(],"data_offsets":[)", data.size(), ",", data.size() + 4 * values.size(), "]}");
    data.append(reinterpret_cast<const char*>(values.data()), 4 * values.size());
  }
  return safetensors(header + "}", data);
}

inline const std::string no_error = "(nothing was thrown)";

/// The message of the `Expected` that `action` throws.
template <class Expected = zerocore::CheckpointError, class Action>
std::string error_of(const Action& action) {
  try {
    action();
  } catch (const Expected& error) {
    return error.what();
  }
  return no_error;
}

inline void check_mentions(const std::string& message, std::initializer_list<std::string> parts) {
  for (const std::string& part : parts) {
    CHECK_MESSAGE(message.find(part) != std::string::npos, "[", part, "] is not in: ", message);
  }
}

}  // namespace checkpoint_test
