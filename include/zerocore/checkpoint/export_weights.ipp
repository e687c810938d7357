#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <filesystem>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <system_error>
#include <unordered_set>
#include <utility>
#include <vector>

#include <zerocore/checkpoint/elements.hpp>
#include <zerocore/checkpoint/export_target.hpp>
#include <zerocore/checkpoint/own_state.hpp>
#include <zerocore/checkpoint/renaming.hpp>

namespace zerocore::detail::checkpoint {

/// One rank's work in an export. The others send their slices to rank 0, which writes each file once, from its start to
/// its end. NFS and mounted object stores are safe only for that.
class Export {
 public:
  Export(Core& core, Disk& disk, Path path, const TensorNames& names, const ExportOptions& options)
      : core_(core), disk_(disk), options_(options), path_(std::move(path)), names_(names) {}

  /// On rank 0. Divides the tensors among the files, and takes hold of the path.
  void plan(const std::vector<ModelBuffer>& buffers) {
    path_ = resolve(path_, options_);
    const std::int64_t most = is_weight_index(path_) ? options_.max_file_bytes.value_or(5'000'000'000)
                                                     : std::numeric_limits<std::int64_t>::max();
    outputs_.emplace_back();
    std::int64_t filled = 0;
    for (const Item& item : list_tensors(buffers)) {
      const std::int64_t bytes = element_count(item.shape) * element_bytes(item.dtype);
      if (filled > 0 && bytes > most - filled) {
        outputs_.emplace_back();
        filled = 0;
      }
      outputs_.back().items.push_back(item);
      filled += bytes;
    }
    target_.emplace(disk_, path_, core_.settings().timeout / 2);  // the other ranks wait meanwhile
    for (std::size_t i = 0; i < outputs_.size(); ++i) lay_out(outputs_[i], target_->part_path(i, outputs_.size()));
    if (target_->is_set()) index_ = encode_set_index();
  }

  /// On all ranks. Rank 0 goes on receiving after a failure, so that no rank is left waiting, and `publish` throws it.
  void write() {
    std::string order;
    for (const Output& output : outputs_) {
      for (const Item& item : output.items) {
        if (item.buffer == nullptr) order.append(reinterpret_cast<const char*>(&item.param), sizeof(ParamId));
      }
    }
    order = peers().broadcast(std::move(order), {"begin the export"});
    for (std::size_t at = 0; peers().rank() != 0 && at < order.size(); at += sizeof(ParamId)) {
      ParamId param;
      order.copy(reinterpret_cast<char*>(&param), sizeof(ParamId), at);
      send(param);
    }
    for (const Output& output : outputs_) write(output);
  }

  /// On rank 0.
  void publish() {
    if (failure_) std::rethrow_exception(failure_);
    if (target_->is_set()) {
      File index(disk_, target_->temporary_for(path_), O_WRONLY | O_CREAT | O_EXCL);
      index.write(0, text_bytes(index_));
      index.sync();
    }
    target_->publish();
  }

 private:
  struct Item {
    std::string name;
    std::string dtype;
    Shape shape;
    ParamId param{};
    const ModelBuffer* buffer = nullptr;
  };

  struct Output {
    std::vector<Item> items;
    Path path;
    Header header{{{"format", "pt"}}};  // by which Hugging Face's loaders know that tensors are laid out as PyTorch's
    std::string encoded;
  };

  [[nodiscard]] Peers& peers() const { return core_.peers(); }
  [[nodiscard]] const Manifest& manifest() const { return core_.manifest(); }

  static Path resolve(Path path, const ExportOptions& options) {
    std::error_code absent;
    if (!path.has_filename() || std::filesystem::is_directory(path, absent)) {
      path /= default_weights_name;
      if (options.max_file_bytes) path += weight_index_suffix;
    }
    if (options.max_file_bytes) {
      positive("max_file_bytes", *options.max_file_bytes);
      if (!is_weight_index(path)) {
        fail<UsageError>("max_file_bytes is for an indexed set, but ", path, " does not end in ", weight_index_suffix);
      }
    }
    return path;
  }

  [[nodiscard]] DataType type_of(ParamId param) const {
    if (manifest().spec(param).keep_fp32 || options_.type == ExportType::f32) return DataType::f32;
    return options_.type == ExportType::f16 ? DataType::f16 : DataType::bf16;
  }

  [[nodiscard]] std::vector<Item> list_tensors(const std::vector<ModelBuffer>& buffers) const {
    std::vector<Item> items;
    for (std::size_t p = 0; p < names_.size(); ++p) {
      const ParamId param(p);
      for (const std::string& name : names_[p])
        items.push_back({name, dtype_of(type_of(param)), manifest().spec(param).shape, param});
    }
    for (const ModelBuffer& buffer : buffers) items.push_back({buffer.name, buffer.dtype, buffer.shape, {}, &buffer});
    std::unordered_set<std::string> taken;
    for (const Item& item : items) {
      if (!taken.insert(item.name).second)
        throw UsageError("the rename hook gives two parameters the name " + in_quotes(item.name));
    }
    return items;
  }

  /// Wide elements go first, which aligns every tensor for readers that map the file.
  static void lay_out(Output& output, Path path) {
    std::ranges::stable_sort(output.items, std::greater(), [](const Item& item) { return element_bytes(item.dtype); });
    for (const Item& item : output.items) output.header.add(item.name, item.dtype, item.shape);
    output.encoded = output.header.encode(path);
    output.path = std::move(path);
  }

  [[nodiscard]] std::string encode_set_index() const {
    std::int64_t total = 0;
    Json json;
    Json& weight_map = json["weight_map"] = Json::object();
    for (const Output& output : outputs_) {
      total += output.header.data_bytes();
      json_string(output.path.filename().string());  // for its error, which says which name is not text
      for (const Item& item : output.items) weight_map[item.name] = output.path.filename().string();
    }
    json["metadata"]["total_size"] = total;
    std::string encoded = json.dump(2) + '\n';
    check_json(path_, encoded);
    return encoded;
  }

  void pass_on(int peer, bool sending, ParamId param, std::span<float> values) {
    // A transfer that fails may still write to its memory, so that must have an owner.
    in_transit_->assign(values.begin(), values.end());
    const Message message{peer, reinterpret_cast<std::byte*>(in_transit_->data()), std::ssize(values) * 4};
    peers().run(sending ? Exchange{.sends = {message}} : Exchange{.receives = {message}}, {in_transit_},
                {"export", manifest().name(param)});
    if (!sending) std::ranges::copy(*in_transit_, values.begin());
  }

  /// Whether a parameter's parts take turns in its rows, so that a window of it comes from several ranks.
  [[nodiscard]] bool is_interleaved(ParamId param) const {
    return interleaving(manifest(), param).run < manifest().size(param);
  }
  [[nodiscard]] Piece all_of(ParamId param) const { return {param, 0, 0, 0, manifest().whole_size(param)}; }

  void send(ParamId param) {
    const Piece own = own_.written(param);
    if (!is_interleaved(param))
      return own_.read(own, {}, [&](std::int64_t, std::span<float> values) { pass_on(0, true, param, values); });
    const Interleaving& cut = interleaving(manifest(), param);
    own_.for_each_window(all_of(param), [&](std::int64_t first, std::span<float> window) {
      const int part = own_.part(param);
      const Piece stretch = own.within(cut.before(part, first), cut.before(part, first + std::ssize(window)));
      if (stretch.size > 0) pass_on(0, true, param, own_.read_within(own, stretch));
    });
  }

  /// Calls `take(first, values)` on a whole parameter's masters, in order.
  template <class Take>
  void receive(ParamId param, const Take& take) {
    const Interleaving& cut = interleaving(manifest(), param);
    if (is_interleaved(param)) {
      return own_.for_each_window(all_of(param), [&](std::int64_t first, std::span<float> window) {
        read_from_parts(cut, first, window, [&](std::int64_t part, std::int64_t at, std::span<float> values) {
          receive_stretch(param, static_cast<int>(part), at, values);
        });
        take(first, window);
      });
    }
    for (int part = 0; part < cut.parts; ++part) {
      const auto take_part = [&](std::int64_t first, std::span<float> values) {
        take(cut.in_whole(part, first), values);
      };
      for_each_slice(core_.layout(), param, part, [&](int rank, const Piece& slice) {
        if (rank == 0) return own_.read(slice, {}, take_part);
        own_.for_each_window(slice, [&](std::int64_t first, std::span<float> values) {
          pass_on(rank, false, param, values);
          take_part(first, values);
        });
      });
    }
  }

  void receive_stretch(ParamId param, int part, std::int64_t first, std::span<float> values) {
    for_each_slice(core_.layout(), param, part, [&](int rank, const Piece& slice) {
      const Piece stretch = slice.within(first, first + std::ssize(values));
      if (stretch.size == 0) return;
      const std::span<float> out = values.subspan(to_size(stretch.in_param - first), to_size(stretch.size));
      rank == 0 ? void(std::ranges::copy(own_.read_within(slice, stretch), out.begin()))
                : pass_on(rank, false, param, out);
    });
  }

  template <class Work>
  void unless_failed(const Work& work) {
    try {
      if (!failure_) work();
    } catch (...) {
      failure_ = std::current_exception();
    }
  }

  void require_storable(const Item& item, std::int64_t first, std::span<const float> values) const {
    if (!options_.allow_non_finite) require_finite(manifest().spec(item.param), first, values);
    if (type_of(item.param) != DataType::f16) return;
    for (const float value : values) {
      if (std::abs(value) < 65520 || !is_finite(value)) continue;
      fail<CheckpointError>(in_quotes(item.name), " holds ", value,
                            ", which is infinite in f16: export as bf16 or f32");
    }
  }

  void write(const Output& output) {
    std::optional<File> file;
    std::int64_t written = 0;
    const auto append = [&](Bytes bytes) { file->write(std::exchange(written, written + std::ssize(bytes)), bytes); };
    unless_failed([&] {
      file.emplace(disk_, target_->temporary_for(output.path), O_WRONLY | O_CREAT | O_EXCL);
      append(text_bytes(output.encoded));
    });
    for (const Item& item : output.items) {
      if (item.buffer != nullptr) {
        unless_failed([&] { append(text_bytes(item.buffer->read())); });
        continue;
      }
      receive(item.param, [&](std::int64_t first, std::span<const float> values) {
        unless_failed([&] {
          require_storable(item, first, values);
          append(converter_.narrow(values, type_of(item.param)));
        });
      });
    }
    unless_failed([&] { file->sync(); });
  }

  Core& core_;
  Disk& disk_;
  const ExportOptions& options_;
  Path path_;
  const TensorNames& names_;
  OwnState own_{core_};
  Converter converter_;
  std::shared_ptr<std::vector<float>> in_transit_ = std::make_shared<std::vector<float>>();
  // The rest is rank 0's.
  std::optional<ExportTarget> target_;
  std::vector<Output> outputs_;
  std::string index_;
  std::exception_ptr failure_;
};

ZEROCORE_DETAIL_CHECKPOINTS void export_weights(Core& core, Disk& disk, const Path& path,
                                                const ExportOptions& options) {
  const std::string call = call_name("export_weights", path,
                                     text(", type ", static_cast<int>(options.type), ", max_file_bytes ",
                                          options.max_file_bytes ? text(*options.max_file_bytes) : "unset"));
  const TensorNames names = tensor_names(core.manifest(), options.rename);
  const std::vector<ModelBuffer> buffers = renamed_buffers(core, options.buffers, options.rename);
  core.collectively(call, Purpose::read_weights, [&] {
    require_same_names(core, names);
    Peers& peers = core.peers();
    std::optional<Export> job;
    peers.together("create the files", [&] {
      job.emplace(core, disk, path, names, options);
      if (peers.rank() == 0) job->plan(buffers);
    });
    job->write();
    core.require_sound(true);
    peers.together("write the files", [&] {
      if (peers.rank() == 0) job->publish();
      job.reset();
    });
  });
}

}  // namespace zerocore::detail::checkpoint
