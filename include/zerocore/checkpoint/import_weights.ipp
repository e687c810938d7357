#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <span>
#include <string>
#include <unordered_set>
#include <utility>
#include <vector>

#include <zerocore/checkpoint/elements.hpp>
#include <zerocore/checkpoint/own_state.hpp>
#include <zerocore/checkpoint/renaming.hpp>
#include <zerocore/checkpoint/results.hpp>
#include <zerocore/checkpoint/weight_files.hpp>
#include <zerocore/engine/state/progress.hpp>

namespace zerocore::detail::checkpoint {

/// One rank's work in an import. Construction checks that the files fit the model, and changes nothing.
class Import {
 public:
  Import(Core& core, Disk& disk, const Path& path, const TensorNames& names, const std::vector<ModelBuffer>& buffers,
         const ImportOptions& options)
      : manifest_(core.manifest()), progress_(core.progress()), files_(disk, path), own_(core), sources_(names.size()) {
    std::unordered_set<const Entry*> used;
    for (std::size_t p = 0; p < names.size(); ++p) {
      for (const std::string& name : names[p]) {
        const auto found = files_.entries().find(name);
        if (found == files_.entries().end()) continue;
        match(ParamId(p), found->second);
        used.insert(&found->second);
      }
      if (sources_[p] == nullptr && !names[p].empty()) unmatched_.missing.push_back(manifest_.name(ParamId(p)));
    }
    for (const ModelBuffer& buffer : buffers) {
      if (const Entry* entry = match(buffer, options.allow_extra)) {
        buffers_.emplace_back(&buffer, entry);
        used.insert(entry);
      }
    }
    for (const auto& [name, entry] : files_.entries()) {
      if (!used.contains(&entry)) unmatched_.extra.push_back(name);
    }
    unmatched_.require_allowed(files_.path(), options.allow_missing, options.allow_extra);
    if (!options.allow_non_finite) require_all_finite();
  }

  [[nodiscard]] const Unmatched& unmatched() const { return unmatched_; }
  [[nodiscard]] const WeightFiles& files() const { return files_; }

  void apply() {
    for (std::size_t p = 0; p < sources_.size(); ++p) {
      if (sources_[p] == nullptr) continue;
      progress_.own_weights.erase(p);
      own_.start_from(own_.held(ParamId(p)), [&](std::int64_t first, std::span<float> values) {
        read(ParamId(p), *sources_[p], first, values);
      });
    }
    for (const auto& [buffer, entry] : buffers_) {
      std::vector<std::byte> bytes(to_size(entry->tensor.bytes()));
      files_.read(*entry, 0, bytes);
      buffer->write(entry->tensor.dtype, bytes);
    }
  }

 private:
  using Entry = WeightFiles::Entry;

  void match(ParamId param, const Entry& entry) {
    float_type(files_.path(entry), entry.tensor);
    require_shape(files_.path(entry), entry.tensor.name, entry.tensor.shape, manifest_.spec(param).shape);
    const Entry*& source = sources_[param.index()];
    if (source == nullptr) {
      source = &entry;
    } else {
      require_equal(param, *source, entry);
    }
  }

  /// Null if the files have nothing for it. A tensor of its name that does not fit counts as extra, if that is allowed.
  const Entry* match(const ModelBuffer& buffer, bool allow_extra) const {
    const auto found = files_.entries().find(buffer.name);
    if (found == files_.entries().end()) return nullptr;
    const Tensor& tensor = found->second.tensor;
    if (!allow_extra) require_shape(files_.path(found->second), tensor.name, tensor.shape, buffer.shape);
    return tensor.shape == buffer.shape && element_bytes(tensor.dtype) > 0 ? &found->second : nullptr;
  }

  void require_all_finite() {
    for (std::size_t p = 0; p < sources_.size(); ++p) {
      if (sources_[p] == nullptr) continue;
      own_.for_each_window(own_.written(ParamId(p)), [&](std::int64_t first, std::span<float> values) {
        read(ParamId(p), *sources_[p], first, values);
        require_finite(manifest_.spec(ParamId(p)), first, values);
      });
    }
  }

  /// Taking either of two different tensors for a tied pair would silently give another model.
  void require_equal(ParamId param, const Entry& a, const Entry& b) {
    std::vector<float> others;
    own_.for_each_window(own_.written(param), [&](std::int64_t first, std::span<float> values) {
      others.resize(values.size());
      read(param, a, first, values);
      read(param, b, first, others);
      if (std::memcmp(values.data(), others.data(), values.size_bytes()) == 0) return;
      refuse(files_.path(), "has different values for ", in_quotes(a.tensor.name), " and ", in_quotes(b.tensor.name),
             ", but the model ties them. Untie them, or leave one out with the rename hook");
    });
  }

  /// Of this rank's part.
  void read(ParamId param, const Entry& entry, std::int64_t first, std::span<float> values) {
    read_part(interleaving(manifest_, param), own_.part(param), first, values,
              [&](std::int64_t from, std::span<float> stretch) {
                converter_.widen(stretch, float_type(files_.path(entry), entry.tensor), from,
                                 [&](std::int64_t at, std::span<std::byte> to) { files_.read(entry, at, to); });
              });
  }

  const Manifest& manifest_;
  Progress& progress_;
  WeightFiles files_;
  OwnState own_;
  Converter converter_;
  std::vector<const Entry*> sources_;  ///< For each parameter; null if it is missing or left out.
  std::vector<std::pair<const ModelBuffer*, const Entry*>> buffers_;
  Unmatched unmatched_;
};

ZEROCORE_DETAIL_CHECKPOINTS ImportResult import_weights(Core& core, Disk& disk, const Path& path,
                                                        const ImportOptions& options) {
  const std::string call = call_name("import_weights", path);
  const TensorNames names = tensor_names(core.manifest(), options.rename);
  const std::vector<ModelBuffer> buffers = renamed_buffers(core, options.buffers, options.rename);
  std::optional<ImportResult> result;
  core.collectively(call, Purpose::overwrite, [&] {
    require_same_names(core, names);
    std::optional<Import> checked;
    Peers& peers = core.peers();
    Path file;
    peers.together("find the weights", [&] { file = WeightFiles::resolve(path); });
    require_shared(peers, path, identity_of(file).has_value());
    peers.together("check the weights", [&] { checked.emplace(core, disk, file, names, buffers, options); });
    // All ranks have opened the files by now. If none has been replaced, they have all opened the same.
    peers.together("check the weights", [&] { checked->files().require_unchanged(); });
    core.replace(call, [&] { checked->apply(); });
    result.emplace(checked->unmatched());
  });
  return *std::move(result);
}

}  // namespace zerocore::detail::checkpoint
