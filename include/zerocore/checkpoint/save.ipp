#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <zerocore/checkpoint/base_weights.hpp>
#include <zerocore/checkpoint/elements.hpp>
#include <zerocore/checkpoint/folder.hpp>
#include <zerocore/checkpoint/options.hpp>
#include <zerocore/checkpoint/own_state.hpp>
#include <zerocore/checkpoint/settings.hpp>
#include <zerocore/function_ref.hpp>
#include <zerocore/layout/bundle.hpp>
#include <zerocore/model/adapter_hooks.hpp>

namespace zerocore::detail::checkpoint {

/// What a rank puts in its state file.
class StateContents {
 public:
  /// On all ranks.
  StateContents(Core& core, const SaveOptions& options)
      : core_(core),
        own_(core),
        user_data_(options.user_data.bytes()),
        allow_non_finite_(options.allow_non_finite),
        policies_(
            encode_policies(values_of(core.policies(), false)).dump(-1, ' ', false, Json::error_handler_t::replace)),
        named_(name_base_weights(core, options.base_weights)) {
    for (std::size_t p = 0; p < core.manifest().parameter_count(); ++p) {
      if (core.row_moment(ParamId(p)).empty()) continue;
      std::vector<float> rows = core.read_row_moment(ParamId(p), false);
      if (!rows.empty()) row_moments_.emplace_back(ParamId(p), std::move(rows));
    }
  }

  [[nodiscard]] const std::vector<WeightChecksums>& named() const { return named_; }

  [[nodiscard]] Header header(StateFileId id) const {
    Header header(id.metadata());
    for_each_tensor([&](const Piece& slice, StateField field, DataType type) {
      const std::span<const Moment> moments = core_.moments(core_.layout().chunk_of(slice.param));
      header.add(tensor_name(moments, field, core_.manifest().name(slice.param)), dtype_of(type), {slice.size});
    });
    for (const auto& [param, rows] : row_moments_)
      header.add(row_moment_prefix + core_.manifest().name(param), "F32", {std::ssize(rows)});
    for (const ModelBuffer& buffer : buffers_) header.add(buffer_prefix + buffer.name, buffer.dtype, buffer.shape);
    header.add(policies_tensor, "U8", {std::ssize(policies_)});
    header.add(user_data_tensor, "U8", {std::ssize(user_data_)});
    return header;
  }

  /// Gives `take` the data that the header describes, in order.
  void produce(FunctionRef<void(Bytes)> take) {
    Converter converter;
    for_each_tensor([&](const Piece& slice, StateField field, DataType type) {
      own_.read(slice, field, [&](std::int64_t first, std::span<const float> values) {
        core_.require_sound(false);
        if (!allow_non_finite_)
          require_finite(core_.manifest().spec(slice.param), first, values, field_name(core_, slice.param, field));
        take(converter.narrow(values, type));
      });
    });
    for (const auto& [param, rows] : row_moments_) {
      if (!allow_non_finite_) require_finite(core_.manifest().spec(param), 0, rows, core_.row_moment(param));
      take(std::as_bytes(std::span(rows)));
    }
    for (const ModelBuffer& buffer : buffers_) take(text_bytes(buffer.read()));
    take(text_bytes(policies_));
    take(user_data_);
  }

 private:
  /// fp32 is exact for every storage. An untrainable parameter has only its weight, which needs no more than its type.
  template <class Visit>
  void for_each_tensor(const Visit& visit) const {
    for (const Chunk& chunk : core_.layout().chunks()) {
      const std::vector<StateField> fields = fields_in(core_.formats().of(chunk));
      for (const ParamId param : chunk.params) {
        const Piece slice = own_.written(param);
        if (slice.size == 0 || !named_[param.index()].empty()) continue;
        for (const StateField field : fields) visit(slice, field, chunk.trainable ? DataType::f32 : chunk.type);
        if (chunk.has_working_weights()) visit(slice, StateField::working(), chunk.type);
      }
    }
  }

  Core& core_;
  OwnState own_;
  Bytes user_data_;
  bool allow_non_finite_;
  std::string policies_;
  std::vector<WeightChecksums> named_;
  std::vector<std::pair<ParamId, std::vector<float>>> row_moments_;
  std::vector<ModelBuffer> buffers_ = core_.model_buffers();
};

/// All of the index but the stamp and the sizes of the files.
inline Index describe_state(Core& core, const std::vector<WeightChecksums>& named) {
  Index index;
  index.seed = core.progress().seed;
  index.lineage = core.progress().history.earlier_runs;
  index.lineage.push_back({core.progress().history.run});
  index.futile_skips = core.progress().futile_skips;
  index.applied_steps = core.progress().applied_steps;
  index.expected_passes = core.progress().expected_passes;
  index.moments = all_moment_names(*core.policies().arithmetic);
  index.has_average = core.formats().averages;
  index.policies = values_of(core.policies(), true);
  for (std::size_t group = 0; group < core.policies().update->group_count(); ++group) {
    index.groups.push_back(values_of(core.policies().update->group_fields(group)));
    index.rules.push_back(rule_name(core.policies(), group));
  }
  for (std::size_t p = 0; p < core.manifest().parameter_count(); ++p) {
    const ParamId param(p);
    const ParamSpec& spec = core.manifest().spec(param);
    SavedParameter& saved = index.parameters.emplace_back(SavedParameter{spec.name,
                                                                         spec.shape,
                                                                         spec.group,
                                                                         spec.trainable,
                                                                         core.progress().frozen.contains(p),
                                                                         core.progress().steps[p],
                                                                         {}});
    saved.late = core.progress().late[p];
    saved.checksums = named[p];
    if (!saved.checksums.empty()) continue;
    const Chunk& chunk = core.layout().chunk_of(param);
    const std::vector<std::string> moments = names_of(core.moments(chunk));
    if (spec.trainable && moments != index.moments) saved.moments = moments;
    if (chunk.has_working_weights()) saved.working = dtype_of(chunk.type);
    if (spec.trainable && core.formats().rule_of(chunk).on_matrices && !is_one_matrix(spec)) {
      for (const MatrixShape& shape : spec.matrices) saved.matrices += shape.count;
    }
    if (!core.row_moment(param).empty() && count_matrix_rows(spec) > 0)
      saved.row_moment = {chunk.holders->ranks.front(), count_matrix_rows(spec)};
    for (int part = 0; part < chunk.holders->parts; ++part) {
      for_each_slice(core.layout(), param, part,
                     [&](std::int64_t rank, const Piece& slice) { saved.add_slice(rank, slice.size); });
    }
    if (const Interleaving& cut = interleaving(core.manifest(), param); cut.run < core.layout().size(param))
      saved.cut = cut;
  }
  return index;
}

/// A save that the ranks have agreed on. What remains is for each to fill its file, and for rank 0 to commit.
struct BegunSave {
  std::unique_ptr<Draft> draft;  ///< On rank 0 only.
  std::unique_ptr<StateWriter> writer;
};

/// A checkpoint that appeared during this optimizer's life, and that it neither saved nor loaded, is another running
/// optimizer's. An older one is an earlier run's, and one from the future is that of a clock which was set back.
inline void require_not_anothers(const RunHistory& history, const Path& folder, std::optional<std::int64_t> stamp) {
  if (!stamp || std::ranges::count(history.stamps, *stamp) > 0) return;
  constexpr std::int64_t clocks_may_differ = 60'000'000;
  if (*stamp < history.began || *stamp > stamp_now() + clocks_may_differ) return;
  refuse(folder, "holds a checkpoint that another optimizer has saved since this one was constructed. ",
         "Give each optimizer, or each part of a model, a folder of its own");
}

inline void require_savable(const Composition& policies) {
  for (const PolicyState& policy : policies.states()) {
    if (policy.names_its_state || !policy.same_on_all_ranks) continue;
    fail<UsageError>("the ", policy.slot, " ", policy.type,
                     " has state that a checkpoint would lose: name it in a member `void fields(Fields&)`");
  }
}

inline std::string describe(const SaveOptions& options) {
  constexpr const char* choices[] = {"", ", base weights named", ", base weights named if large"};
  return choices[static_cast<int>(options.base_weights)];
}

/// In a collective call with Purpose::save.
inline BegunSave begin_save(Core& core, Disk& disk, const Path& folder, const StateContents& contents) {
  Peers& peers = core.peers();
  BegunSave save;
  std::vector<std::int64_t>& stamps = core.progress().history.stamps;
  peers.together("prepare the checkpoint's folder", [&] {
    if (peers.rank() != 0) return;
    save.draft = std::make_unique<Draft>(disk, folder, stamps.empty() ? 0 : std::ranges::max(stamps));
    require_not_anothers(core.progress().history, folder, save.draft->replaced());
    save.draft->begin();
  });
  require_shared(peers, folder);
  const std::int64_t stamp = peers.all_gather_one(save.draft ? save.draft->stamp() : 0, {"begin the save"}).front();
  stamps.push_back(stamp);
  peers.together("create its file", [&] {
    const StateFileId id{stamp, peers.rank()};
    save.writer = std::make_unique<StateWriter>(disk, folder, id, contents.header(id));
  });
  std::vector<std::int64_t> file_bytes = peers.all_gather_one(save.writer->file_bytes(), {"begin the save"});
  peers.together("describe the checkpoint", [&] {
    if (save.draft) save.draft->describe(describe_state(core, contents.named()), std::move(file_bytes));
  });
  return save;
}

ZEROCORE_DETAIL_CHECKPOINTS void save(Core& core, Disk& disk, const Path& folder, const SaveOptions& options) {
  const std::string call = call_name("save", folder, describe(options));
  require_savable(core.policies());
  core.collectively(call, Purpose::save, [&] {
    StateContents contents(core, options);
    BegunSave begun = begin_save(core, disk, folder, contents);
    core.peers().together("write its shards", [&] {
      contents.produce([&](Bytes bytes) { begun.writer->append(bytes); });
      begun.writer->finish();
    });
    core.peers().together("commit the checkpoint", [&] {
      if (const auto draft = std::move(begun.draft)) draft->commit();
    });
    core.progress().history.resumed_from = -1;
  });
}

}  // namespace zerocore::detail::checkpoint
