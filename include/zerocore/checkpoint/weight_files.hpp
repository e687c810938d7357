#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include <zerocore/checkpoint/file.hpp>
#include <zerocore/checkpoint/json.hpp>
#include <zerocore/checkpoint/safetensors.hpp>

// Weights as Hugging Face stores them: one safetensors file, or several and an index that says which holds what.

namespace zerocore::detail::checkpoint {

inline constexpr const char* default_weights_name = "model.safetensors";
inline constexpr std::string_view weight_index_suffix = ".index.json";

inline bool is_weight_index(const Path& path) { return path.filename().string().ends_with(weight_index_suffix); }

/// Tensor names by the name of the file that holds them, which is certain to be in the index's own folder.
inline std::map<std::string, std::vector<std::string>> read_weight_index(const File& index) {
  const Path& path = index.path();
  const Json json = parse_json(path, read_json_text(index));
  std::map<std::string, std::vector<std::string>> files;
  interpret(path, "weight_map", [&] {
    for (const auto& [tensor, file] : as_object(json.at("weight_map")))
      files[file.get<std::string>()].push_back(tensor);
  });
  for (const auto& [name, tensors] : files) {
    if (name.empty() || name == "." || name == ".." || name.find_first_of("/\\\0", 0, 3) != std::string::npos) {
      refuse(path, "puts ", in_quotes(tensors.front()), " in ", json_string(name), ", which is not a plain file name");
    }
  }
  return files;
}

/// The tensors of a file, of an index, or of the model in a folder.
class WeightFiles {
 public:
  struct Entry {
    Tensor tensor;
    std::size_t file = 0;
    std::int64_t start = 0;  ///< of the tensor's data, in its file
  };

  WeightFiles(Disk& disk, const Path& given) : files_(disk), path_(resolve(given)) {
    if (!is_weight_index(path_)) {
      const auto [header, data_start] = open_next(path_);
      for (const Tensor& tensor : header.tensors()) enter(tensor, data_start);
      return;
    }
    const File index(disk, path_, O_RDONLY);
    index_identity_ = index.identity();
    for (const auto& [file, names] : read_weight_index(index)) {
      const auto [header, data_start] = open_next(path_.parent_path() / file);
      for (const std::string& name : names) {
        const Tensor* tensor = header.find(name);
        if (tensor == nullptr)
          refuse(paths_.back(), "lacks ", in_quotes(name), ", which ", path_, " says that it holds");
        enter(*tensor, data_start);
      }
    }
  }

  [[nodiscard]] const Path& path() const { return path_; }
  [[nodiscard]] const Path& path(const Entry& entry) const { return paths_[entry.file]; }
  [[nodiscard]] const std::map<std::string, Entry>& entries() const { return entries_; }

  void read(const Entry& entry, std::int64_t at, std::span<std::byte> to) {
    file(entry.file).read(entry.start + at, to);
  }

  /// Throws if an export has replaced any of the files since they were opened.
  void require_unchanged() const {
    if (index_identity_) require_identity(path_, identity_of(path_), *index_identity_);
    for (std::size_t i = 0; i < paths_.size(); ++i) require_identity(paths_[i], identity_of(paths_[i]), identities_[i]);
  }

  /// The file or index that a path stands for.
  static Path resolve(const Path& given) {
    std::error_code left_to_open;
    if (!std::filesystem::is_directory(given, left_to_open)) return given;
    Path single = given / default_weights_name;
    Path index = Path(single) += weight_index_suffix;
    const bool has_index = std::filesystem::exists(index, left_to_open);
    if (has_index && std::filesystem::exists(single, left_to_open)) {
      refuse(given, "holds both ", single.filename(), " and ", index.filename(), ": name the one to import");
    }
    return has_index ? index : single;
  }

 private:
  static void require_identity(const Path& path, const std::optional<FileIdentity>& now, const FileIdentity& before) {
    if (now != before) refuse(path, "was replaced while it was being read: try again");
  }

  const File& file(std::size_t number) {
    bool opened = false;
    const File& file = files_.get(static_cast<std::int64_t>(number), [&] {
      opened = true;
      return paths_[number];
    });
    if (number == identities_.size()) identities_.push_back(file.identity());
    if (opened) require_identity(file.path(), file.identity(), identities_[number]);
    return file;
  }

  std::pair<Header, std::int64_t> open_next(Path path) {
    paths_.push_back(std::move(path));
    const File& opened = file(paths_.size() - 1);
    const std::string encoded = Header::read_encoded(opened);
    return {Header::decode(opened, encoded), std::ssize(encoded)};
  }

  void enter(const Tensor& tensor, std::int64_t data_start) {
    entries_.emplace(tensor.name, Entry{tensor, paths_.size() - 1, data_start + tensor.begin});
  }

  OpenFiles files_;
  Path path_;
  std::optional<FileIdentity> index_identity_;
  std::vector<Path> paths_;
  std::vector<FileIdentity> identities_;
  std::map<std::string, Entry> entries_;
};

}  // namespace zerocore::detail::checkpoint
