#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <iomanip>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <system_error>
#include <unordered_set>
#include <vector>

#include <zerocore/checkpoint/elements.hpp>
#include <zerocore/checkpoint/renaming.hpp>
#include <zerocore/checkpoint/share.hpp>
#include <zerocore/checkpoint/weight_files.hpp>

namespace zerocore::detail::checkpoint {

/// One rank's part in an export. Rank 0 lays the files out under temporary names, every rank writes its slices into
/// them, and rank 0 renames them.
class Export {
 public:
  Export(Engine& engine, Disk& disk, const Path& path, const TensorNames& names, const ExportOptions& options)
      : engine_(engine), disk_(disk), path_(resolve(path, options)) {
    divide(list_tensors(names, options.type), is_weight_index(path_) ? options.max_file_bytes.value_or(5'000'000'000)
                                                                     : std::numeric_limits<std::int64_t>::max());
  }
  Export(const Export&) = delete;
  Export& operator=(const Export&) = delete;

  ~Export() {
    for (const Path& path : unpublished_) disk_.remove(path);
  }

  void create_files() {
    make_folders(disk_, folder_of(path_));
    for (const Part& part : parts_) {
      File file(disk_, unpublished_.emplace_back(temporary(part.path)), O_WRONLY | O_CREAT | O_TRUNC);
      file.write(0, text_bytes(part.encoded));
      // An NFS client that writes past the end that it knows of may fill in zeros over another's bytes.
      file.resize(std::ssize(part.encoded) + part.header.data_bytes());
      file.sync();
    }
  }

  void write_slices() {
    Share share(engine_);
    Converter converter;
    for (const Part& part : parts_) {
      File file(disk_, temporary(part.path), O_WRONLY);
      for (const Item& item : part.items) {
        const std::int64_t start = std::ssize(part.encoded) + part.header.find(item.name)->begin;
        share.read(share.written(item.param), {}, [&](std::int64_t first, std::span<const float> values) {
          if (item.type == DataType::f16) require_in_f16_range(item.name, values);
          file.write(start + first * bytes_of(item.type), converter.narrow(values, item.type));
        });
      }
      file.sync();
    }
  }

  /// A set's files cannot be replaced at once. Its index goes first and returns last, so that a crash in between
  /// leaves no set, rather than a mixture of two.
  void publish() {
    const Path folder = folder_of(path_);
    if (is_weight_index(path_)) {
      remove_if_present(disk_, path_);
      sync_folder(disk_, folder);
    }
    for (const Part& part : parts_) rename_file(disk_, temporary(part.path), part.path);
    unpublished_.clear();
    sync_folder(disk_, folder);
    if (!is_weight_index(path_)) return;
    NewFile index(disk_, temporary(path_));
    index.file().write(0, text_bytes(index_));
    index.publish(path_);
  }

 private:
  struct Item {
    std::string name;
    ParamId param;
    DataType type;
    std::int64_t bytes;
  };

  struct Part {
    std::vector<Item> items;
    Path path;
    Header header{{{"format", "pt"}}};  // by which Hugging Face's loaders know that tensors are laid out as PyTorch's
    std::string encoded;
  };

  static Path temporary(Path path) { return path += ".partial"; }

  static Path resolve(Path path, const ExportOptions& options) {
    std::error_code absent;
    if (!path.has_filename() || std::filesystem::is_directory(path, absent)) {
      path /= default_weights_name;
      if (options.max_file_bytes) path += weight_index_suffix;
    }
    if (options.max_file_bytes) {
      positive("max_file_bytes", *options.max_file_bytes);
      if (!is_weight_index(path)) {
        throw UsageError(
            text("max_file_bytes is for an indexed set, but ", path, " does not end in ", weight_index_suffix));
      }
    }
    return path;
  }

  static void require_in_f16_range(const std::string& name, std::span<const float> values) {
    for (const float value : values) {
      if (std::abs(value) < 65520 || !is_finite(value)) continue;
      throw CheckpointError(
          text(in_quotes(name), " holds ", value, ", which is infinite in f16: export as bf16 or f32"));
    }
  }

  [[nodiscard]] std::vector<Item> list_tensors(const TensorNames& names, ExportType wanted) const {
    const Manifest& manifest = engine_.context.manifest;
    const DataType usual = wanted == ExportType::f16    ? DataType::f16
                           : wanted == ExportType::bf16 ? DataType::bf16
                                                        : DataType::f32;
    std::vector<Item> items;
    std::unordered_set<std::string> taken;
    for (std::size_t p = 0; p < names.size(); ++p) {
      const ParamId param(p);
      const DataType type = manifest.spec(param).keep_fp32 ? DataType::f32 : usual;
      for (const std::string& name : names[p]) {
        if (!taken.insert(name).second)
          throw UsageError("the rename hook gives two parameters the name " + in_quotes(name));
        items.push_back({name, param, type, manifest.size(param) * bytes_of(type)});
      }
    }
    return items;
  }

  void divide(const std::vector<Item>& items, std::int64_t max_file_bytes) {
    parts_.emplace_back();
    std::int64_t filled = 0;
    for (const Item& item : items) {
      if (filled > 0 && item.bytes > max_file_bytes - filled) {
        parts_.emplace_back();
        filled = 0;
      }
      parts_.back().items.push_back(item);
      filled += item.bytes;
    }
    for (std::size_t i = 0; i < parts_.size(); ++i) lay_out(parts_[i], is_weight_index(path_) ? part_path(i) : path_);
    if (is_weight_index(path_)) index_ = encode_set_index();
  }

  /// model.safetensors.index.json has parts like model-00001-of-00003.safetensors.
  [[nodiscard]] Path part_path(std::size_t part) const {
    Path stem = path_.stem().stem();
    if (stem.extension() == ".safetensors") stem = stem.stem();
    return path_.parent_path() / text(stem.string(), '-', std::setfill('0'), std::setw(5), part + 1, "-of-",
                                      std::setw(5), parts_.size(), ".safetensors");
  }

  /// Wide elements go first, which aligns every tensor for readers that map the file.
  void lay_out(Part& part, Path path) const {
    std::stable_partition(part.items.begin(), part.items.end(),
                          [](const Item& item) { return item.type == DataType::f32; });
    for (const Item& item : part.items) {
      part.header.add(item.name, dtype_of(item.type), engine_.context.manifest.spec(item.param).shape);
    }
    part.encoded = part.header.encode(path);
    part.path = std::move(path);
  }

  [[nodiscard]] std::string encode_set_index() const {
    std::int64_t total = 0;
    Json json;
    Json& weight_map = json["weight_map"] = Json::object();
    for (const Part& part : parts_) {
      total += part.header.data_bytes();
      json_string(part.path.filename().string());  // for its error, which says which name is not text
      for (const Item& item : part.items) weight_map[item.name] = part.path.filename().string();
    }
    json["metadata"]["total_size"] = total;
    std::string encoded = json.dump(2) + '\n';
    check_json(path_, encoded);
    return encoded;
  }

  Engine& engine_;
  Disk& disk_;
  Path path_;
  std::vector<Part> parts_;
  std::string index_;
  std::vector<Path> unpublished_;
};

inline void export_weights(Engine& engine, Disk& disk, const Path& path, const ExportOptions& options) {
  const std::string call = meeting_name("export_weights", path,
                                        text(", type ", static_cast<int>(options.type), ", max_file_bytes ",
                                             options.max_file_bytes ? text(*options.max_file_bytes) : "unset"));
  const TensorNames names = tensor_names(engine.context.manifest, options.rename);
  engine.run([&] {
    engine.agreement.meet(call);
    require_same_names(engine.context, names);
    Peers& peers = engine.context.peers;
    std::optional<Export> job;
    peers.together("create the files", [&] {
      job.emplace(engine, disk, path, names, options);
      if (peers.rank() == 0) job->create_files();
    });
    peers.together("write its share", [&] { job->write_slices(); });
    peers.together("rename the files", [&] {
      if (peers.rank() == 0) job->publish();
    });
  });
}

}  // namespace zerocore::detail::checkpoint
