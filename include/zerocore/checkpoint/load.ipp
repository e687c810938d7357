#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <zerocore/checkpoint/base_weights.hpp>
#include <zerocore/checkpoint/elements.hpp>
#include <zerocore/checkpoint/fit.hpp>
#include <zerocore/checkpoint/folder.hpp>
#include <zerocore/layout/bundle.hpp>
#include <zerocore/model/adapter_hooks.hpp>

namespace zerocore::detail::checkpoint {

inline std::vector<std::byte> read_whole(StateReader& reader, std::int64_t rank, const std::string& name) {
  const Tensor& tensor = reader.tensor(rank, name);
  std::vector<std::byte> bytes(to_size(tensor.bytes()));
  reader.read(rank, tensor, 0, bytes);
  return bytes;
}

inline std::vector<std::byte> read_user_data(Disk& disk, const Path& folder, std::int64_t rank) {
  const Index index = read_index(disk, folder);
  if (rank < 0 || rank >= std::ssize(index.file_bytes)) {
    refuse(folder, "was saved by ranks 0 to ", index.file_bytes.size() - 1, ", so it has no data of rank ", rank);
  }
  StateReader reader(disk, folder, index.stamp);
  return read_whole(reader, rank, user_data_tensor);
}

/// A checkpoint that fits the model, but cannot be resumed from.
class Unusable : public CheckpointError {
 public:
  Unusable(const std::string& message, CheckpointState found) : CheckpointError(message), state(found) {}

  CheckpointState state;
};

/// One rank's work in a load. Construction checks that the checkpoint fits the model, and `verify` all that `apply`
/// will read. Neither changes anything.
class Load {
 public:
  Load(Core& core, Disk& disk, const Path& folder, const LoadOptions& options)
      : core_(core),
        disk_(disk),
        folder_(folder),
        index_(find_index(disk, folder)),
        fit_(core, index_, folder / index_name, options),
        reader_(disk, folder, index_.stamp),
        own_(core),
        buffers_(options.buffers ? core.model_buffers() : std::vector<ModelBuffer>()) {}

  /// Finds the first master that is not finite, and the first other value.
  std::pair<std::string, std::string> verify() {
    const std::int64_t saved_ranks = std::ssize(index_.file_bytes);
    fit_.record.saved_ranks = static_cast<int>(saved_ranks);
    for (std::int64_t rank = core_.peers().rank(); rank < saved_ranks; rank += core_.peers().size()) {
      check_file_size(disk_, folder_, {index_.stamp, rank}, index_.file_bytes[to_size(rank)]);
    }
    if (core_.peers().rank() < saved_ranks) read_own_extras(core_.peers().rank());
    read_buffers(core_.peers().rank() < saved_ranks ? core_.peers().rank() : 0);
    read_row_moments();
    std::pair<std::string, std::string> bad;
    for_each_field([&](const Piece& piece, StateField field, const auto& fill) {
      own_.for_each_window(piece, [&](std::int64_t first, std::span<float> values) {
        fill(first, values);
        std::string& found = field.is_master() ? bad.first : bad.second;
        if (found.empty())
          found = describe_non_finite(core_.manifest().spec(piece.param), first, values,
                                      field_name(core_, piece.param, field));
      });
    });
    return bad;
  }

  [[nodiscard]] const Index& index() const { return index_; }
  [[nodiscard]] const LoadRecord& record() const { return fit_.record; }

  /// The same on all ranks.
  [[nodiscard]] bool has_working_weights() const {
    for (std::size_t p = 0; p < core_.manifest().parameter_count(); ++p) {
      if (has_working_weights(p)) return true;
    }
    return false;
  }

  /// Either the working weights, or all else.
  void write_tensors(bool working) {
    for_each_field([&](const Piece& piece, StateField field, const auto& fill) {
      if (field.is_working() == working) own_.write(piece, field, fill);
    });
  }

  void apply() {
    write_tensors(false);
    for (const auto& [param, rows] : row_moments_) core_.write_row_moment(param, rows);
    for (std::size_t i = 0; i < buffers_.size(); ++i)
      buffers_[i].write(saved_buffers_[i].first, saved_buffers_[i].second);
    fit_.restore_rest();
    core_.restart_step();
  }

 private:
  static Index find_index(Disk& disk, const Path& folder) {
    try {
      return read_index(disk, folder);
    } catch (const IoError& error) {
      if (!error.is_absence()) throw;
      fail<CheckpointError>(error.what(), ". load() takes a folder that save() wrote: for a folder of several, ",
                            "see load_newest() or newest_checkpoint(), and for safetensors weights, import_weights()");
    }
  }

  /// Where they do not fit, they start from the masters.
  [[nodiscard]] bool has_working_weights(std::size_t param) const {
    const Chunk& chunk = core_.layout().chunk_of(ParamId(param));
    const SavedParameter* const saved = fit_.source(param);
    return chunk.has_working_weights() && saved != nullptr && saved->working == dtype_of(chunk.type) &&
           saved->shape == core_.manifest().spec(ParamId(param)).shape;
  }

  void read_own_extras(std::int64_t rank) {
    fit_.record.user_data = read_whole(reader_, rank, user_data_tensor);
    const std::vector<std::byte> bytes = read_whole(reader_, rank, policies_tensor);
    const Json json = parse_json(reader_.path(rank), {reinterpret_cast<const char*>(bytes.data()), bytes.size()});
    index_.policies.merge(interpret(reader_.path(rank), policies_tensor, [&] { return decode_policies(json); }));
  }

  /// One that was not saved, or was saved for other matrices, starts again from zero.
  void read_row_moments() {
    bool lost = false;
    for (std::size_t p = 0; p < core_.manifest().parameter_count(); ++p) {
      const ParamId param(p);
      if (fit_.source(p) == nullptr || core_.row_moment(param).empty()) continue;
      const SavedParameter& saved = *fit_.source(p);
      const std::int64_t count = count_matrix_rows(core_.manifest().spec(param));
      const bool fits = !saved.row_moment.empty() && saved.row_moment[1] == count;
      lost = lost || (!fits && count > 0 && saved.steps > 0);
      if (!core_.layout().chunk_of(param).held()) continue;
      std::vector<float>& rows = row_moments_.emplace_back(param, to_size(count)).second;
      if (!fits) continue;
      SavedParameter whole;
      whole.add_slice(saved.row_moment[0], count);
      read(whole, row_moment_prefix + saved.name, 0, rows);
    }
    if (lost) fit_.record.unrestored_policies.emplace_back("row_moment");
  }

  /// Keeps only the buffers that were saved, in their present shape.
  void read_buffers(std::int64_t rank) {
    const auto is_absent = [&](const ModelBuffer& buffer) {
      const Tensor* saved = reader_.find(rank, buffer_prefix + buffer.name);
      return saved == nullptr || saved->shape != buffer.shape || element_bytes(saved->dtype) == 0;
    };
    if (std::erase_if(buffers_, is_absent) > 0) fit_.record.unrestored_policies.emplace_back("buffers");
    for (const ModelBuffer& buffer : buffers_) {
      const std::string name = buffer_prefix + buffer.name;
      saved_buffers_.emplace_back(reader_.tensor(rank, name).dtype, read_whole(reader_, rank, name));
    }
  }

  /// Calls `visit(piece, field, fill)` for all that this rank holds and the checkpoint replaces.
  template <class Visit>
  void for_each_field(const Visit& visit) {
    for (std::size_t p = 0; p < core_.manifest().parameter_count(); ++p) {
      if (fit_.source(p) == nullptr || !fit_.source(p)->checksums.empty()) continue;
      const SavedParameter& saved = *fit_.source(p);
      const Chunk& chunk = core_.layout().chunk_of(ParamId(p));
      std::vector<StateField> fields = fields_in(core_.formats().of(chunk));
      if (has_working_weights(p)) fields.push_back(StateField::working());
      for (const StateField field : fields) {
        // An average that was not saved starts from the weights.
        const bool from_master = field.is_master() || (field.is_average() && !(index_.has_average && saved.trainable));
        const std::string name = tensor_name(core_.moments(chunk), from_master ? StateField{} : field, saved.name);
        const Piece held = own_.held(ParamId(p));
        const Interleaving& cut = interleaving(core_.manifest(), ParamId(p));
        const int part = own_.part(ParamId(p));
        const std::int64_t stored = from_master || saved.trainable ? cut.before(part, element_count(saved.shape)) : 0;
        visit(held, field, [&](std::int64_t first, std::span<float> values) {
          const auto count = to_size(std::clamp<std::int64_t>(stored - first, 0, std::ssize(values)));
          if (count < values.size()) {
            field.moment >= 0 ? void(std::ranges::fill(values, 0)) : own_.read_window(held, field, first, values);
          }
          read_part(cut, part, first, values.first(count),
                    [&](std::int64_t at, std::span<float> stretch) { read_row_major(saved, name, at, stretch); });
        });
      }
    }
  }

  void read_row_major(const SavedParameter& saved, const std::string& name, std::int64_t first,
                      std::span<float> values) {
    read_from_parts(saved.cut, first, values, [&](std::int64_t part, std::int64_t at, std::span<float> stretch) {
      read(saved, name, part * (element_count(saved.shape) / saved.cut.parts) + at, stretch);
    });
  }

  /// Gathers elements from the slices of the ranks that saved them.
  void read(const SavedParameter& saved, const std::string& name, std::int64_t first, std::span<float> values) {
    for (const Run& run : saved.runs) {
      while (!values.empty() && first < run.ranks * run.count) {
        const std::int64_t rank = run.rank + first / run.count * run.stride;
        const std::int64_t count = std::min(run.count - first % run.count, std::ssize(values));
        const Tensor& tensor = reader_.tensor(rank, name);
        require_shape(reader_.path(rank), name, tensor.shape, {run.count});
        converter_.widen(values.first(to_size(count)), float_type(reader_.path(rank), tensor), first % run.count,
                         [&](std::int64_t at, std::span<std::byte> to) { reader_.read(rank, tensor, at, to); });
        first += count;
        values = values.subspan(to_size(count));
      }
      if (values.empty()) return;
      first -= run.ranks * run.count;
    }
  }

  Core& core_;
  Disk& disk_;
  Path folder_;
  Index index_;
  Fit fit_;
  StateReader reader_;
  OwnState own_;
  Converter converter_;
  std::vector<std::pair<ParamId, std::vector<float>>> row_moments_;
  std::vector<ModelBuffer> buffers_;
  std::vector<std::pair<std::string, std::vector<std::byte>>> saved_buffers_;  ///< For each, its type and its bytes.
};

inline std::string describe(const LoadOptions& options) {
  return text(options.allow_missing ? ", allow_missing" : "", options.allow_extra ? ", allow_extra" : "",
              options.keep_group_settings ? ", keep_group_settings" : "", options.allow_grown ? ", allow_grown" : "",
              options.allow_other_rule ? ", allow_other_rule" : "",
              options.allow_lost_average ? ", allow_lost_average" : "", options.buffers ? "" : ", without buffers");
}

/// On all ranks. Throws Unusable on all if the files are at fault, and a plain CheckpointError if a rank has run out of
/// something.
inline void verify_together(Peers& peers, FunctionRef<void()> verify) {
  enum { sound, unreadable, damaged, exhausted };
  int own = sound;
  try {
    peers.together("verify its shards", [&] {
      try {
        verify();
      } catch (const IoError& error) {
        own = error.is_exhaustion() ? exhausted : error.is_absence() ? damaged : unreadable;
        throw;
      } catch (const CheckpointError&) {
        own = damaged;
        throw;
      }
    });
  } catch (const CheckpointError& error) {
    const int worst = std::ranges::max(peers.all_gather_one(own, {"verify its shards"}));
    if (worst == exhausted) throw;
    throw Unusable(error.what(), worst == damaged ? CheckpointState::damaged : CheckpointState::unreadable);
  }
}

/// `resuming` refuses weights that are not finite, which are otherwise loaded for a post-mortem.
inline LoadResult load(Core& core, Disk& disk, const Path& folder, const LoadOptions& options, bool resuming) {
  const std::string call = call_name("load", folder, describe(options));
  std::optional<LoadResult> result;
  core.collectively(call, Purpose::restore, [&] {
    Peers& peers = core.peers();
    require_shared(peers, folder / index_name);
    std::optional<Load> job;
    peers.together("read the index", [&] { job.emplace(core, disk, folder, options); });
    const std::vector<std::int64_t> stamps = peers.all_gather_one(job->index().stamp, {"verify its shards"});
    if (std::ranges::count(stamps, stamps.front()) != peers.size()) {
      refuse(folder,
             "is not the same checkpoint on all ranks: it is being replaced, or is not on a shared file system");
    }
    require_base_weights(core, job->index(), folder);
    std::pair<std::string, std::string> bad;
    verify_together(peers, [&] {
      bad = job->verify();
      if (resuming && !bad.first.empty()) refuse(folder, "cannot be resumed from: ", bad.first);
    });
    const auto write_working = [&] { job->write_tensors(true); };
    core.replace(
        call, [&] { job->apply(); }, job->has_working_weights() ? Core::Work(write_working) : Core::Work());
    if (!bad.first.empty()) warn(text(bad.first, " in the checkpoint ", folder, ", so training cannot go on from it"));
    if (bad.first.empty() && !bad.second.empty())
      warn(text(bad.second, " in the checkpoint ", folder, ": read() and write() that parameter to mend it"));
    result.emplace(job->record());
  });
  return *std::move(result);
}

ZEROCORE_DETAIL_CHECKPOINTS LoadResult load(Core& core, Disk& disk, const Path& folder, const LoadOptions& options) {
  return load(core, disk, folder, options, false);
}

}  // namespace zerocore::detail::checkpoint
