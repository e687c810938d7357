#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include <zerocore/errors.hpp>
#include <zerocore/model/ids.hpp>
#include <zerocore/model/tensor_part.hpp>

namespace zerocore {

/// `count` row-major matrices, end to end.
struct MatrixShape {
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t count = 1;
};

/// Describes one parameter.
struct ParamSpec {
  std::string name{};
  std::vector<std::int64_t> shape{};  ///< Of the whole tensor. Empty for a scalar.
  int group = 0;                      ///< An index into Options::groups.
  bool trainable = true;              ///< If false, it is frozen for good, and has no master or moments.
  bool keep_fp32 = false;             ///< If true, its weights and gradients are float in every precision.
  /// For a rule such as Muon: the matrices that its elements make up, in order. One of two dimensions needs none.
  std::vector<MatrixShape> matrices{};
  TensorPart part{};  ///< By default, all of it.
};

/// For a unit that is an expert, or belongs to a pipeline's stage.
struct UnitOptions {
  /// Its owners: the ranks that hold it. By default, all.
  std::optional<std::vector<int>> ranks{};
  /// At 1, its owners never wait for each other before the step, which suits a weight that is tied between two stages.
  int max_stage = 3;
};

/// The list of a model's parameters, by unit. A call that throws leaves it unchanged.
class Manifest {
 public:
  /// The most elements that a model may have. It keeps every count of bytes within 64 bits.
  static constexpr std::int64_t max_elements = std::int64_t{1} << 56;

  ZEROCORE_DETAIL_RARE UnitId add_unit(std::string name, UnitOptions options = {}) {
    if (name.empty()) throw UsageError(detail::text("unit number ", units_.size(), " has an empty name"));
    check_owners(name, options);
    if (!unit_names_.insert(name).second) {
      throw UsageError("duplicate unit name " + detail::in_quotes(name) + ": give each unit its own");
    }
    std::size_t list = 0;
    if (options.ranks) {
      const auto [entry, is_new] = list_numbers_.try_emplace(*options.ranks, owner_lists_.size());
      if (is_new) owner_lists_.push_back(*options.ranks);
      list = entry->second;
    }
    units_.push_back({std::move(name), {}, list, options.max_stage});
    return UnitId(units_.size() - 1);
  }

  ZEROCORE_DETAIL_RARE ParamId add(UnitId unit, ParamSpec spec) {
    const std::size_t home = checked(unit);
    require_new(spec.name);
    if (spec.group < 0) {
      throw UsageError(
          detail::text("parameter ", detail::in_quotes(spec.name), " has the negative group ", spec.group));
    }
    const std::int64_t size = count_elements(spec);
    if (!spec.matrices.empty()) require_matrices_fit(spec, size);
    const detail::Interleaving cut = check_part(spec, size);
    const ParamId id(params_.size());
    names_.emplace(spec.name, id);
    params_.push_back({std::move(spec), unit, size / cut.parts, {}, cut});
    units_[home].params.push_back(id);
    elements_ += size;
    return id;
  }

  /// Gives a parameter one more name, as tied weights have. It stays one parameter, of one unit.
  ZEROCORE_DETAIL_RARE void alias(std::string name, ParamId param) {
    const std::size_t index = checked(param);
    require_new(name);
    names_.emplace(name, param);
    params_[index].aliases.push_back(std::move(name));
  }

  /// Makes the optimizer ask rank 0 alone for the first values, and send them to the other ranks. It is for a model
  /// that only rank 0 has loaded. It takes time in proportion to the whole model, and not to a shard.
  void initialize_on_rank_0() { on_rank_0_ = true; }
  [[nodiscard]] bool initializes_on_rank_0() const { return on_rank_0_; }

  [[nodiscard]] std::size_t unit_count() const { return units_.size(); }
  [[nodiscard]] std::size_t parameter_count() const { return params_.size(); }
  /// Of the whole model, on whichever ranks.
  [[nodiscard]] std::int64_t element_count() const { return elements_; }

  [[nodiscard]] const std::string& name(UnitId unit) const { return units_[checked(unit)].name; }
  [[nodiscard]] std::span<const ParamId> parameters(UnitId unit) const { return units_[checked(unit)].params; }
  /// In order. It is empty for a unit that lives on all ranks.
  [[nodiscard]] std::span<const int> owners(UnitId unit) const { return owner_lists_[units_[checked(unit)].owners]; }
  [[nodiscard]] bool lives_on(UnitId unit, int rank) const {
    return owners(unit).empty() || std::ranges::binary_search(owners(unit), rank);
  }
  [[nodiscard]] int max_stage(UnitId unit) const { return units_[checked(unit)].max_stage; }

  [[nodiscard]] const ParamSpec& spec(ParamId param) const { return params_[checked(param)].spec; }
  [[nodiscard]] const std::string& name(ParamId param) const { return spec(param).name; }
  /// The elements of a view: of one part, if the parameter has several.
  [[nodiscard]] std::int64_t size(ParamId param) const { return params_[checked(param)].size; }
  [[nodiscard]] std::int64_t whole_size(ParamId param) const { return size(param) * spec(param).part.parts; }
  [[nodiscard]] UnitId unit(ParamId param) const { return params_[checked(param)].unit; }
  [[nodiscard]] std::span<const std::string> aliases(ParamId param) const { return params_[checked(param)].aliases; }

  /// The parameter that has this name or alias.
  [[nodiscard]] std::optional<ParamId> find(std::string_view name) const {
    const auto found = names_.find(std::string(name));
    return found == names_.end() ? std::nullopt : std::optional(found->second);
  }

  // For the engine.

  /// Units with the same owners have the same number.
  friend std::size_t owner_list(const Manifest& manifest, UnitId unit) { return manifest.units_[unit.index()].owners; }
  friend const detail::Interleaving& interleaving(const Manifest& manifest, ParamId param) {
    return manifest.params_[param.index()].cut;
  }

 private:
  struct Unit {
    std::string name;
    std::vector<ParamId> params;
    std::size_t owners;
    int max_stage;
  };

  struct Param {
    ParamSpec spec;
    UnitId unit;
    std::int64_t size;
    std::vector<std::string> aliases;
    detail::Interleaving cut;
  };

  [[nodiscard]] std::size_t checked(UnitId unit) const {
    if (unit.index() >= units_.size()) throw UsageError("unknown unit: use a UnitId that this model's add_unit gave");
    return unit.index();
  }

  [[nodiscard]] std::size_t checked(ParamId param) const {
    if (param.index() >= params_.size())
      throw UsageError("unknown parameter: use a ParamId that this model's add gave");
    return param.index();
  }

  ZEROCORE_DETAIL_RARE void require_new(const std::string& name) const {
    if (name.empty()) throw UsageError(detail::text("an empty name was given after ", params_.size(), " parameters"));
    if (names_.contains(name)) {
      throw UsageError("duplicate parameter name " + detail::in_quotes(name) +
                       ": add each tensor once, and give tied weights their other names with alias()");
    }
  }

  [[nodiscard]] std::int64_t count_elements(const ParamSpec& spec) const {
    const auto refuse = [&](const auto&... cause) {
      throw UsageError(detail::text("the shape of parameter ", detail::in_quotes(spec.name), cause...));
    };
    for (const std::int64_t extent : spec.shape) {
      if (extent < 0) refuse(" has the negative extent ", extent);
    }
    if (std::ranges::find(spec.shape, 0) != spec.shape.end()) return 0;
    std::int64_t size = 1;
    for (const std::int64_t extent : spec.shape) {
      if (extent > (max_elements - elements_) / size) refuse(" overflows the limit of 2^56 elements in a model");
      size *= extent;
    }
    return size;
  }

  ZEROCORE_DETAIL_RARE static void require_matrices_fit(const ParamSpec& spec, std::int64_t size) {
    const auto refuse = [&](const auto&... cause) {
      throw UsageError(detail::text("the matrices of parameter ", detail::in_quotes(spec.name), cause...));
    };
    std::int64_t left = size;
    for (const auto& [rows, columns, count] : spec.matrices) {
      if (rows < 1 || columns < 1 || count < 1) refuse(" need positive rows, columns and counts");
      if (count > left / rows / columns) refuse(" hold more than its ", size, " elements");
      left -= rows * columns * count;
    }
    if (left > 0) refuse(" hold only ", size - left, " of its ", size, " elements");
  }

  /// Also sorts them.
  ZEROCORE_DETAIL_RARE static void check_owners(const std::string& name, UnitOptions& options) {
    const auto refuse = [&](const auto&... cause) {
      throw UsageError(detail::text("unit ", detail::in_quotes(name), cause...));
    };
    if (options.max_stage < 0 || options.max_stage > 3)
      refuse(" has max_stage ", options.max_stage, ", but stages are 0 to 3");
    if (!options.ranks) return;
    std::vector<int>& ranks = *options.ranks;
    std::sort(ranks.begin(), ranks.end());
    if (ranks.empty()) refuse(" lives on no rank: name at least one, or leave `ranks` unset for all");
    if (ranks.front() < 0) refuse(" lives on the negative rank ", ranks.front());
    if (const auto twice = std::ranges::adjacent_find(ranks); twice != ranks.end())
      refuse(" names rank ", *twice, " twice");
  }

  static detail::Interleaving check_part(const ParamSpec& spec, std::int64_t size) {
    const auto refuse = [&](const auto&... cause) {
      throw UsageError(detail::text("parameter ", detail::in_quotes(spec.name), cause...));
    };
    const TensorPart& part = spec.part;
    if (part.segments < 1) refuse(" has ", part.segments, " segments, but needs at least 1");
    if (part.index < 0 || part.index >= part.parts) refuse(" has no part ", part.index, " among its ", part.parts);
    if (part.parts == 1) return {1, std::max<std::int64_t>(size, 1)};
    if (part.axis < 0 || part.axis >= std::ssize(spec.shape))
      refuse(" is cut along axis ", part.axis, ", but has ", spec.shape.size(), " dimensions");
    const std::int64_t extent = spec.shape[static_cast<std::size_t>(part.axis)];
    const std::int64_t stretches = std::int64_t{part.parts} * part.segments;
    if (extent % stretches != 0)
      refuse(" has the extent ", extent, " on axis ", part.axis, ", which cannot be cut into ", stretches,
             " equal stretches: pad it");
    std::int64_t run = size / stretches;
    for (std::size_t axis = 0; size > 0 && axis < static_cast<std::size_t>(part.axis); ++axis) run /= spec.shape[axis];
    return {part.parts, std::max<std::int64_t>(run, 1)};
  }

  std::vector<Unit> units_;
  std::vector<std::vector<int>> owner_lists_ = std::vector<std::vector<int>>(1);  ///< The first is empty.
  std::map<std::vector<int>, std::size_t> list_numbers_;
  std::vector<Param> params_;
  std::unordered_set<std::string> unit_names_;
  std::unordered_map<std::string, ParamId> names_;
  std::int64_t elements_ = 0;
  bool on_rank_0_ = false;
};

namespace detail {

/// The first few names of a list, for a message.
ZEROCORE_DETAIL_RARE inline std::string list_names(const Manifest& manifest, std::span<const ParamId> params,
                                                   std::size_t most = 8) {
  std::string list;
  for (const ParamId param : params.first(std::min(most, params.size()))) {
    list += (list.empty() ? "" : ", ") + in_quotes(manifest.name(param));
  }
  return params.size() > most ? text(list, " and ", params.size() - most, " more") : list;
}

ZEROCORE_DETAIL_RARE inline void check_groups(const Manifest& manifest, std::size_t groups) {
  if (groups == 0) throw UsageError("the options have no groups: give at least one");
  for (std::size_t index = 0; index < manifest.parameter_count(); ++index) {
    const ParamSpec& spec = manifest.spec(ParamId(index));
    if (static_cast<std::size_t>(spec.group) < groups) continue;
    throw UsageError(text("parameter ", in_quotes(spec.name), " is in the unknown group ", spec.group,
                          ": the options have groups 0 to ", groups - 1));
  }
}

}  // namespace detail
}  // namespace zerocore
