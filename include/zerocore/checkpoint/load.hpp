#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <zerocore/checkpoint/elements.hpp>
#include <zerocore/checkpoint/folder.hpp>
#include <zerocore/checkpoint/options.hpp>
#include <zerocore/checkpoint/own_state.hpp>
#include <zerocore/checkpoint/results.hpp>
#include <zerocore/checkpoint/settings.hpp>

namespace zerocore::detail::checkpoint {

inline std::vector<std::byte> read_whole(StateReader& reader, std::int64_t rank, const char* name) {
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

/// A checkpoint that fits the model, but whose files fail their checks.
class Damaged : public CheckpointError {
 public:
  using CheckpointError::CheckpointError;
};

/// One rank's work in a load. Construction checks that the checkpoint fits the model, and `verify` all that `apply`
/// will read. Neither changes anything.
class Load {
 public:
  Load(Core& core, Disk& disk, const Path& folder, const LoadOptions& options)
      : core_(core),
        disk_(disk),
        options_(options),
        path_(folder / index_name),
        index_(find_index(disk, folder)),
        reader_(disk, folder, index_.stamp),
        own_(core) {
    check_moments();
    check_settings();
    match_parameters();
  }

  /// Describes the first master that is not finite, if any.
  std::string verify() {
    const std::int64_t saved_ranks = std::ssize(index_.file_bytes);
    record_.saved_ranks = static_cast<int>(saved_ranks);
    for (std::int64_t rank = core_.peers().rank(); rank < saved_ranks; rank += core_.peers().size()) {
      check_file_size(disk_, path_.parent_path(), {index_.stamp, rank}, index_.file_bytes[to_size(rank)]);
    }
    if (core_.peers().rank() < saved_ranks) read_own_extras(core_.peers().rank());
    std::string bad;
    for_each_field([&](const Piece& piece, StateField field, const auto& fill) {
      own_.for_each_window(piece, [&](std::int64_t first, std::span<float> values) {
        fill(first, values);
        if (field.is_master() && bad.empty())
          bad = describe_non_finite(core_.manifest().spec(piece.param), first, values);
      });
    });
    return bad;
  }

  [[nodiscard]] std::int64_t stamp() const { return index_.stamp; }
  [[nodiscard]] const LoadRecord& record() const { return record_; }

  void apply() {
    for_each_field([&](const Piece& piece, StateField field, const auto& fill) { own_.write(piece, field, fill); });
    restore_progress();
    restore_settings();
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

  void check_moments() const {
    for (const SavedParameter& saved : index_.parameters) {
      const auto param = core_.manifest().find(saved.name);
      if (!param || !saved.trainable || !core_.manifest().spec(*param).trainable) continue;
      const std::vector<std::string>& found = saved.moments ? *saved.moments : index_.moments;
      const std::vector<std::string> wanted = names_of(core_.moments(core_.layout().chunk_of(*param)));
      if (std::ranges::is_permutation(found, wanted)) continue;
      refuse(path_, "is of another update rule: its moments for ", in_quotes(saved.name), " are ", some_names(found),
             ", and this rule's are ", some_names(wanted), ". To change rules, export the weights and import them");
    }
  }

  void check_settings() const {
    for (std::size_t group = 0; group < restored_groups(); ++group) {
      if (const auto misfit = find_misfit(index_.groups[group], core_.policies().update->group_fields(group))) {
        refuse(path_, "is of another update rule: this one has no setting like ", in_quotes(*misfit),
               " (see keep_group_settings)");
      }
    }
  }

  [[nodiscard]] std::size_t restored_groups() const {
    return options_.keep_group_settings ? 0 : std::min(index_.groups.size(), core_.policies().update->group_count());
  }

  void match_parameters() {
    const Manifest& manifest = core_.manifest();
    sources_.resize(manifest.parameter_count());
    for (const SavedParameter& saved : index_.parameters) {
      const auto param = manifest.find(saved.name);
      if (!param) {
        record_.unmatched.extra.push_back(saved.name);
        continue;
      }
      if (const SavedParameter* other = std::exchange(sources_[param->index()], &saved)) {
        refuse(path_, "holds ", in_quotes(other->name), " and ", in_quotes(saved.name),
               " apart, but the model ties them");
      }
      const ParamSpec& spec = manifest.spec(*param);
      match_shape(saved, spec);
      if (saved.group != spec.group && spec.trainable && !options_.keep_group_settings) {
        refuse(path_, "has ", in_quotes(saved.name), " in group ", saved.group, ", but the model has it in group ",
               spec.group, " (see keep_group_settings)");
      }
    }
    for (std::size_t p = 0; p < sources_.size(); ++p) {
      if (sources_[p] == nullptr) record_.unmatched.missing.push_back(manifest.name(ParamId(p)));
    }
    record_.unmatched.require_allowed(path_, options_.allow_missing, options_.allow_extra);
    for (const auto* partial : {&record_.unmatched.missing, &record_.grown}) {
      if (core_.partly_loaded_by().empty() || partial->empty()) continue;
      refuse(path_, "cannot repair what ", core_.partly_loaded_by(), " left: it lacks all or part of ",
             some_names(*partial));
    }
  }

  void match_shape(const SavedParameter& saved, const ParamSpec& spec) {
    const bool grown = !spec.shape.empty() && spec.shape.size() == saved.shape.size() &&
                       spec.shape[0] > saved.shape[0] &&
                       std::equal(spec.shape.begin() + 1, spec.shape.end(), saved.shape.begin() + 1);
    if (grown && options_.allow_grown) return record_.grown.push_back(spec.name);
    try {
      require_shape(path_, saved.name, saved.shape, spec.shape);
    } catch (const CheckpointError& error) {
      fail<CheckpointError>(error.what(), grown ? " (see allow_grown)" : "");
    }
  }

  void read_own_extras(std::int64_t rank) {
    record_.user_data = read_whole(reader_, rank, user_data_tensor);
    const std::vector<std::byte> bytes = read_whole(reader_, rank, policies_tensor);
    const Json json = parse_json(reader_.path(rank), {reinterpret_cast<const char*>(bytes.data()), bytes.size()});
    index_.policies.merge(interpret(reader_.path(rank), policies_tensor, [&] { return decode_policies(json); }));
  }

  /// Calls `visit(piece, field, fill)` for all that this rank holds and the checkpoint replaces.
  template <class Visit>
  void for_each_field(const Visit& visit) {
    for (std::size_t p = 0; p < sources_.size(); ++p) {
      if (sources_[p] == nullptr) continue;
      const SavedParameter& saved = *sources_[p];
      const Chunk& chunk = core_.layout().chunk_of(ParamId(p));
      for (const StateField field : fields_in(core_.formats().of(chunk))) {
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

  void restore_progress() {
    Progress& progress = core_.progress();
    progress.futile_skips = index_.futile_skips;
    progress.checkpoint_stamps.push_back(index_.stamp);
    for (std::size_t p = 0; p < sources_.size(); ++p) {
      if (sources_[p] == nullptr || !core_.manifest().spec(ParamId(p)).trainable) continue;
      progress.steps[p] = sources_[p]->steps;
      sources_[p]->frozen ? progress.frozen.insert(p) : progress.frozen.erase(p);
    }
  }

  /// Another precision has another scaler, so a policy that does not fit is no error.
  void restore_settings() {
    for (std::size_t group = 0; group < restored_groups(); ++group) {
      restore(index_.groups[group], core_.policies().update->group_fields(group));
    }
    for (const PolicyState& policy : core_.policies().states()) {
      const Scalars& values = index_.policies[std::string(policy.slot)];
      if (values.empty() != policy.fields.empty() || find_misfit(values, policy.fields)) {
        record_.unrestored_policies.emplace_back(policy.slot);
      } else {
        restore(values, policy.fields);
      }
    }
    if (index_.has_average != core_.formats().averages) record_.unrestored_policies.emplace_back("average");
  }

  Core& core_;
  Disk& disk_;
  LoadOptions options_;
  Path path_;
  Index index_;
  StateReader reader_;
  OwnState own_;
  Converter converter_;
  std::vector<const SavedParameter*> sources_;  ///< For each of the model's parameters; null if it is missing.
  LoadRecord record_;
};

inline std::string describe(const LoadOptions& options) {
  return text(options.allow_missing ? ", allow_missing" : "", options.allow_extra ? ", allow_extra" : "",
              options.keep_group_settings ? ", keep_group_settings" : "", options.allow_grown ? ", allow_grown" : "");
}

ZEROCORE_DETAIL_CHECKPOINTS LoadResult load(Core& core, Disk& disk, const Path& folder, const LoadOptions& options) {
  const std::string call = call_name("load", folder, describe(options));
  std::optional<LoadResult> result;
  core.collectively(call, Purpose::restore, [&] {
    Peers& peers = core.peers();
    require_shared(peers, folder / index_name);
    std::optional<Load> job;
    peers.together("read the index", [&] { job.emplace(core, disk, folder, options); });
    const std::vector<std::int64_t> stamps = peers.all_gather_one(job->stamp(), {"verify its shards"});
    if (std::ranges::count(stamps, stamps.front()) != peers.size()) {
      refuse(folder,
             "is not the same checkpoint on all ranks: it is being replaced, or is not on a shared file system");
    }
    std::string bad;
    try {
      peers.together("verify its shards", [&] { bad = job->verify(); });
    } catch (const CheckpointError& error) {
      throw Damaged(error.what());
    }
    core.replace(call, [&] { job->apply(); });
    if (!bad.empty()) warn(text(bad, " in the checkpoint ", folder, ", so training cannot go on from it"));
    result.emplace(job->record());
  });
  return *std::move(result);
}

}  // namespace zerocore::detail::checkpoint
