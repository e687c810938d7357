#pragma once

#include <algorithm>
#include <utility>

namespace zerocore {
namespace detail {

inline std::int64_t count_elements(const ParamSpec& spec, std::int64_t room) {
  const auto refuse = [&](const auto&... cause) {
    fail<UsageError>("the shape of parameter ", Quoted{spec.name}, cause...);
  };
  for (const std::int64_t extent : spec.shape) {
    if (extent < 0) refuse(" has the negative extent ", extent);
  }
  if (std::ranges::find(spec.shape, 0) != spec.shape.end()) return 0;
  std::int64_t size = 1;
  for (const std::int64_t extent : spec.shape) {
    if (extent > room / size) refuse(" overflows the limit of 2^56 elements in a model");
    size *= extent;
  }
  return size;
}

ZEROCORE_DETAIL_RARE inline void require_matrices_fit(const ParamSpec& spec, std::int64_t size) {
  const auto refuse = [&](const auto&... cause) {
    fail<UsageError>("the matrices of parameter ", Quoted{spec.name}, cause...);
  };
  std::int64_t left = size;
  for (const auto& [rows, columns, count] : spec.matrices) {
    if (rows < 1 || columns < 1 || count < 1) refuse(" need positive rows, columns and counts");
    if (spec.along_columns && (spec.shape.size() != 2 || rows != spec.shape[0]))
      refuse(" lie along its columns, so it needs two dimensions and each of them all its rows");
    if (count > left / rows / columns) refuse(" hold more than its ", size, " elements");
    left -= rows * columns * count;
  }
  if (left > 0) refuse(" hold only ", size - left, " of its ", size, " elements");
}

/// Also sorts them.
ZEROCORE_DETAIL_RARE inline void check_owners(const std::string& name, UnitOptions& options) {
  const auto refuse = [&](const auto&... cause) { fail<UsageError>("unit ", Quoted{name}, cause...); };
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

inline Interleaving check_part(const ParamSpec& spec, std::int64_t size) {
  const auto refuse = [&](const auto&... cause) { fail<UsageError>("parameter ", Quoted{spec.name}, cause...); };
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

ZEROCORE_DETAIL_RARE_CORE std::string list_names(const Manifest& manifest, std::span<const ParamId> params,
                                                 std::size_t most) {
  std::string list;
  for (const ParamId param : params.first(std::min(most, params.size())))
    list += (list.empty() ? "" : ", ") + in_quotes(manifest.name(param));
  return params.size() > most ? text(list, " and ", params.size() - most, " more") : list;
}

}  // namespace detail

ZEROCORE_DETAIL_RARE_CORE Manifest::Manifest() : owner_lists_(1) {}
ZEROCORE_DETAIL_RARE_CORE Manifest::Manifest(const Manifest&) = default;
ZEROCORE_DETAIL_RARE_CORE Manifest::Manifest(Manifest&&) noexcept = default;
ZEROCORE_DETAIL_RARE_CORE Manifest& Manifest::operator=(const Manifest&) = default;
ZEROCORE_DETAIL_RARE_CORE Manifest& Manifest::operator=(Manifest&&) noexcept = default;
ZEROCORE_DETAIL_RARE_CORE Manifest::~Manifest() = default;

ZEROCORE_DETAIL_RARE_CORE UnitId Manifest::add_unit(std::string name, UnitOptions options) {
  if (name.empty()) detail::fail<UsageError>("unit number ", units_.size(), " has an empty name");
  detail::check_owners(name, options);
  if (!unit_names_.try_emplace(std::string(name), units_.size()).second)
    detail::fail<UsageError>("duplicate unit name ", detail::Quoted{name}, ": give each unit its own");
  const std::size_t list =
      options.ranks ? 1 + detail::number_of(list_numbers_, std::span<const int>(*options.ranks)) : 0;
  if (options.ranks && list == owner_lists_.size()) owner_lists_.push_back(*std::move(options.ranks));
  units_.push_back({std::move(name), {}, list, options.max_stage});
  return UnitId(units_.size() - 1);
}

ZEROCORE_DETAIL_RARE_CORE ParamId Manifest::add(UnitId unit, ParamSpec spec) {
  Unit& home = units_[checked(unit)];
  require_new(spec.name);
  if (spec.group < 0)
    detail::fail<UsageError>("parameter ", detail::Quoted{spec.name}, " has the negative group ", spec.group);
  const std::int64_t size = detail::count_elements(spec, max_elements - elements_);
  if (!spec.matrices.empty()) detail::require_matrices_fit(spec, size);
  const int summed_parts = spec.sum_over_parts ? std::exchange(spec.part, {}).parts : 1;
  if (summed_parts < 1)
    detail::fail<UsageError>("parameter ", detail::Quoted{spec.name}, " has ", summed_parts, " parts");
  const detail::Interleaving cut = detail::check_part(spec, size);
  const std::size_t holders =
      detail::number_of(holder_numbers_, home.owners, cut.parts, cut.parts > 1 ? spec.part.grouping : 0);
  const ParamId id(params_.size());
  names_.try_emplace(std::string(spec.name), id.index());
  params_.push_back({std::move(spec), unit, size / cut.parts, {}, cut, holders, summed_parts});
  home.params.push_back(id);
  elements_ += size;
  return id;
}

ZEROCORE_DETAIL_RARE_CORE void Manifest::alias(std::string name, ParamId param) {
  const std::size_t index = checked(param);
  require_new(name);
  names_.try_emplace(std::string(name), index);
  params_[index].aliases.push_back(std::move(name));
}

ZEROCORE_DETAIL_RARE_CORE void Manifest::set_pipeline_stages(int stages) {
  if (stages < 1) detail::fail<UsageError>("a pipeline needs at least 1 stage, but was given ", stages);
  pipeline_stages_ = stages;
}

ZEROCORE_DETAIL_CORE bool Manifest::lives_on(UnitId unit, int rank) const {
  return owners(unit).empty() || std::binary_search(owners(unit).begin(), owners(unit).end(), rank);
}

ZEROCORE_DETAIL_CORE std::optional<ParamId> Manifest::find(std::string_view name) const {
  const auto found = names_.find(name);
  return found == names_.end() ? std::nullopt : std::optional(ParamId(found->second));
}

ZEROCORE_DETAIL_RARE_CORE void Manifest::require_new(const std::string& name) const {
  if (name.empty()) detail::fail<UsageError>("an empty name was given after ", params_.size(), " parameters");
  if (!names_.contains(name)) return;
  detail::fail<UsageError>("duplicate parameter name ", detail::Quoted{name},
                           ": add each tensor once, and give tied weights their other names with alias()");
}

}  // namespace zerocore
