#pragma once

#include <cinttypes>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include <zerocore/checkpoint/checksum.hpp>
#include <zerocore/checkpoint/json.hpp>
#include <zerocore/checkpoint/safetensors.hpp>
#include <zerocore/engine/state/progress.hpp>
#include <zerocore/model/tensor_part.hpp>

// The index of a checkpoint, as docs/checkpoint-format.md specifies it.

namespace zerocore::detail::checkpoint {

inline constexpr const char* index_name = "zerocore.index.json";
inline constexpr const char* format_name = "zerocore-checkpoint";
inline constexpr std::int64_t format_version = 3;

/// Leaves room to count on from any stamp or step count that is accepted.
inline constexpr std::int64_t max_tally = 999'999'999'999'999'999;

using Scalar = std::variant<bool, std::int64_t, double>;
using Scalars = std::map<std::string, Scalar>;
using PolicyValues = std::map<std::string, Scalars>;  ///< By slot.

/// `ranks` ranks, `stride` apart from `rank` on, each saved the parameter's next `count` elements. With runs, the index
/// does not grow with the product of parameters and ranks.
struct Run {
  std::int64_t rank = 0;
  std::int64_t stride = 1;
  std::int64_t ranks = 0;
  std::int64_t count = 0;
};

using WeightChecksums = std::map<std::string, std::uint64_t>;  ///< By dtype.

struct SavedParameter {
  std::string name;
  Shape shape;
  std::int64_t group = 0;
  bool trainable = true;
  bool frozen = false;
  std::int64_t steps = 0;
  std::vector<Run> runs;
  std::optional<std::vector<std::string>> moments{};  ///< Where they are not the index's.
  Interleaving cut{};  ///< If it has several parts, the runs give those one after the other.
  std::vector<LateRows> late{};
  WeightChecksums checksums{};  ///< If it has any, it has no runs. See base_weights.hpp.
  std::string working{};        ///< The dtype of its working weights, if the files hold any.
  std::int64_t matrices = 0;    ///< How many a MatrixRule took it for, unless it took it as it is.
  /// The rank whose file has its row moment, and its length. It is empty if there is none.
  std::vector<std::int64_t> row_moment{};

  void add_slice(std::int64_t rank, std::int64_t count) {
    if (!runs.empty() && runs.back().count == count && runs.back().rank < rank) {
      Run& run = runs.back();
      if (run.ranks == 1) run.stride = rank - run.rank;
      if (rank == run.rank + run.ranks * run.stride) {
        ++run.ranks;
        return;
      }
    }
    runs.push_back({rank, 1, 1, count});
  }
};

struct Index {
  std::int64_t stamp = 0;                ///< orders saves, and names this one's files
  std::vector<std::int64_t> file_bytes;  ///< one for each rank
  std::vector<std::string> moments;
  std::vector<SavedParameter> parameters;
  std::vector<Scalars> groups;
  PolicyValues policies;
  std::int64_t futile_skips = 0;
  std::int64_t applied_steps = 0;
  std::int64_t expected_passes = 0;
  bool has_average = false;
  std::vector<std::string> rules;  ///< For each group. It is empty where the rule is not known.
  Lineage lineage;                 ///< It ends with this checkpoint.
  std::optional<std::uint64_t> seed;
};

/// Written by a later zerocore. Unlike damage, this is no reason to fall back on an older checkpoint.
class NewerVersion : public CheckpointError {
 public:
  using CheckpointError::CheckpointError;
};

inline Json encode_scalars(const Scalars& scalars) {
  Json json = Json::object();
  for (const auto& [name, scalar] : scalars) {
    const double* real = std::get_if<double>(&scalar);
    if (real != nullptr && !std::isfinite(*real)) {
      json[name] = std::isnan(*real) ? "nan" : *real > 0 ? "inf" : "-inf";
    } else {
      json[name] = std::visit([](auto value) { return Json(value); }, scalar);
    }
  }
  return json;
}

inline Scalar decode_scalar(const Json& json) {
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_float()) return json.get<double>();
  if (json.is_number_unsigned()) return as_count(json);
  if (json.is_number_integer()) return json.get<std::int64_t>();
  const auto word = json.get<std::string>();
  if (word == "nan") return std::numeric_limits<double>::quiet_NaN();
  require(word == "inf" || word == "-inf", "a value is not a number");
  return (word == "inf" ? 1 : -1) * std::numeric_limits<double>::infinity();
}

inline Scalars decode_scalars(const Json& json) {
  Scalars scalars;
  for (const auto& [name, value] : as_object(json)) scalars.emplace(name, decode_scalar(value));
  return scalars;
}

inline Json encode_policies(const PolicyValues& policies) {
  Json json = Json::object();
  for (const auto& [slot, values] : policies) json[slot] = encode_scalars(values);
  return json;
}

inline PolicyValues decode_policies(const Json& json) {
  PolicyValues policies;
  for (const auto& [slot, values] : as_object(json)) policies.emplace(slot, decode_scalars(values));
  return policies;
}

inline std::int64_t as_tally(const Json& json) {
  require(as_count(json) <= max_tally, "it is too large");
  return as_count(json);
}

inline Json encode_parameter(const SavedParameter& parameter) {
  Json runs = Json::array();
  for (const Run& run : parameter.runs) runs.push_back({run.rank, run.stride, run.ranks, run.count});
  Json json;
  json["shape"] = parameter.shape;
  json["group"] = parameter.group;
  json["trainable"] = parameter.trainable;
  json["frozen"] = parameter.frozen;
  json["steps"] = parameter.steps;
  json["runs"] = std::move(runs);
  if (parameter.moments) json["moments"] = *parameter.moments;
  if (parameter.cut.parts > 1) json["parts"] = {parameter.cut.parts, parameter.cut.run};
  for (const LateRows& rows : parameter.late)
    json["later_rows"].push_back({rows.first_row, parameter.steps - rows.lag});
  if (!parameter.checksums.empty()) json["checksums"] = parameter.checksums;
  if (!parameter.working.empty()) json["working"] = parameter.working;
  if (parameter.matrices > 0) json["matrices"] = parameter.matrices;
  if (!parameter.row_moment.empty()) json["row_moment"] = parameter.row_moment;
  return json;
}

inline std::vector<std::int64_t> as_pair(const Json& json) {
  require(as_array(json).size() == 2, "it is not a pair of numbers");
  return {as_tally(json[0]), as_tally(json[1])};
}

inline SavedParameter decode_parameter(const std::string& name, const Json& json, std::int64_t ranks) {
  SavedParameter parameter{.name = name,
                           .shape = as_counts(json.at("shape")),
                           .group = as_count(json.at("group")),
                           .trainable = json.at("trainable").get<bool>(),
                           .frozen = json.at("frozen").get<bool>(),
                           .steps = as_tally(json.at("steps")),
                           .runs = {}};
  if (json.contains("moments")) parameter.moments = json.at("moments").get<std::vector<std::string>>();
  if (json.contains("working")) parameter.working = json.at("working").get<std::string>();
  if (json.contains("matrices")) parameter.matrices = as_tally(json.at("matrices"));
  if (json.contains("row_moment")) {
    parameter.row_moment = as_pair(json.at("row_moment"));
    require(parameter.row_moment[0] < ranks, "its row moment is on a rank that has no file");
  }
  std::int64_t uncovered = element_count(parameter.shape);
  if (json.contains("checksums")) {
    parameter.checksums = json.at("checksums").get<WeightChecksums>();
    require(!parameter.trainable && !parameter.checksums.empty(), "only an untrainable one is named by checksums");
    uncovered = 0;
  }
  if (json.contains("parts")) {
    const std::vector<std::int64_t> cut = as_counts(json.at("parts"));
    require(cut.size() == 2 && cut[0] > 0 && cut[0] <= ranks && cut[1] > 0 &&
                uncovered % checked_product(cut[0], cut[1]) == 0,
            "its parts do not add up to its shape");
    parameter.cut = {cut[0], cut[1]};
  }
  for (const Json& entry : as_array(json.at("runs"))) {
    const std::vector<std::int64_t> numbers = as_counts(entry);
    require(numbers.size() == 4, "a run is not four numbers");
    const Run& run = parameter.runs.emplace_back(Run{numbers[0], numbers[1], numbers[2], numbers[3]});
    const std::int64_t covered = checked_product(run.ranks, run.count);
    require(covered > 0 && covered <= uncovered, "its runs do not add up to its shape");
    require(run.stride > 0 && checked_product(run.ranks - 1, run.stride) < ranks - run.rank,
            "a run names a rank that has no file");
    uncovered -= covered;
  }
  require(uncovered == 0, "its runs do not add up to its shape");
  const Json later_rows = json.value("later_rows", Json::array());
  for (const Json& entry : as_array(later_rows)) {
    const std::vector<std::int64_t> pair = as_pair(entry);
    const LateRows rows{pair[0], parameter.steps - pair[1]},
        last = parameter.late.empty() ? LateRows{} : parameter.late.back();
    require(rows.first_row > last.first_row && rows.lag >= last.lag && !parameter.shape.empty() &&
                rows.first_row < parameter.shape[0],
            "its later rows are out of order");
    parameter.late.push_back(rows);
  }
  return parameter;
}

/// The index's first bytes, which hold the checksum of the `rest`.
inline std::string index_opening(std::string_view rest) {
  char opened[40];
  std::snprintf(opened, sizeof opened, R"({"checksum":"%016)" PRIx64 R"(",)", checksum(text_bytes(rest)));
  return opened;
}

inline std::string encode_index(const Path& path, const Index& index) {
  Json json;
  json["format"] = format_name;
  json["version"] = format_version;
  json["stamp"] = index.stamp;
  json["file_bytes"] = index.file_bytes;
  json["moments"] = index.moments;
  Json& parameters = json["parameters"] = Json::object();
  for (const SavedParameter& parameter : index.parameters) {
    json_string(parameter.name);  // for its error, which says which name is not text
    parameters[parameter.name] = encode_parameter(parameter);
  }
  Json& groups = json["groups"] = Json::array();
  for (const Scalars& group : index.groups) groups.push_back(encode_scalars(group));
  json["policies"] = encode_policies(index.policies);
  json["futile_skips"] = index.futile_skips;
  json["applied_steps"] = index.applied_steps;
  if (index.expected_passes > 0) json["expected_passes"] = index.expected_passes;
  if (index.has_average) json["average"] = true;
  Json& rules = json["rules"] = Json::array();
  for (const std::string& rule : index.rules) rules.push_back(rule.empty() ? Json() : Json(rule));
  for (const Ancestor& ancestor : index.lineage) json["lineage"].push_back({ancestor.run, ancestor.stamp});
  if (index.seed) json["seed"] = *index.seed;

  std::string encoded = interpret(path, "the name of a field", [&] { return json.dump().substr(1); });
  encoded.insert(0, index_opening(encoded));
  check_json(path, encoded);
  return encoded;
}

/// The parameters come out sorted by name.
inline Index decode_index(const Path& path, std::string_view encoded) {
  const Json json = parse_json(path, encoded);
  const auto member = [&](const char* key, auto read) { interpret(path, key, [&] { read(json.at(key)); }); };

  member("format", [](const Json& name) { require(name == format_name, "this is not a zerocore checkpoint"); });
  const std::size_t opening_bytes = index_opening("").size();
  const bool sound =
      encoded.size() >= opening_bytes && encoded.starts_with(index_opening(encoded.substr(opening_bytes)));
  const auto require_sound = [&] {
    if (!sound) refuse(path, "is damaged or was edited: its checksum is wrong");
  };
  if (json.contains("checksum")) require_sound();  // or one flipped digit would pass for a later version
  member("version", [&](const Json& version) {
    if (as_count(version) > format_version) {
      fail<NewerVersion>(path, " has format version ", as_count(version), ", and this zerocore reads up to version ",
                         format_version, ": use a newer zerocore");
    }
    require(as_count(version) >= 1, "there is no such version");
  });
  require_sound();

  Index index;
  member("stamp", [&](const Json& stamp) { index.stamp = as_tally(stamp); });
  member("file_bytes", [&](const Json& sizes) {
    index.file_bytes = as_counts(sizes);
    require(!index.file_bytes.empty(), "it is empty");
  });
  member("moments", [&](const Json& names) { index.moments = names.get<std::vector<std::string>>(); });
  member("groups", [&](const Json& groups) {
    for (const Json& group : as_array(groups)) index.groups.push_back(decode_scalars(group));
  });
  member("policies", [&](const Json& policies) { index.policies = decode_policies(policies); });
  member("futile_skips", [&](const Json& count) { index.futile_skips = as_tally(count); });
  if (json.contains("average")) member("average", [&](const Json& kept) { index.has_average = kept.get<bool>(); });
  index.rules.resize(index.groups.size());
  index.lineage = {{index.stamp, index.stamp}};
  if (json.at("version") >= 3) {
    member("rules", [&](const Json& rules) {
      require(as_array(rules).size() == index.rules.size(), "it is not one for each group");
      for (std::size_t i = 0; i < rules.size(); ++i)
        index.rules[i] = rules[i].is_null() ? "" : rules[i].get<std::string>();
    });
    member("lineage", [&](const Json& lineage) {
      index.lineage.clear();
      for (const Json& entry : as_array(lineage)) {
        const std::vector<std::int64_t> pair = as_pair(entry);
        index.lineage.push_back({pair[0], pair[1]});
      }
      require(!index.lineage.empty() && index.lineage.back().stamp == index.stamp,
              "it does not end with this checkpoint");
    });
    if (json.contains("seed")) {
      member("seed", [&](const Json& seed) {
        require(seed.is_number_unsigned(), "it is not a whole number from 0 to 2^64 - 1");
        index.seed = seed.get<std::uint64_t>();
      });
    }
  }
  member("parameters", [&](const Json& parameters) {
    for (const auto& entry : as_object(parameters)) {
      index.parameters.push_back(interpret(path, entry.first, [&] {
        return decode_parameter(entry.first, entry.second, std::ssize(index.file_bytes));
      }));
      index.applied_steps = std::max(index.applied_steps, index.parameters.back().steps);
    }
  });
  if (json.contains("expected_passes"))
    member("expected_passes", [&](const Json& count) { index.expected_passes = as_tally(count); });
  if (json.contains("applied_steps"))
    member("applied_steps", [&](const Json& count) { index.applied_steps = as_tally(count); });
  return index;
}

inline Index read_index(Disk& disk, const Path& folder) {
  const File file(disk, folder / index_name, O_RDONLY);
  return decode_index(file.path(), read_json_text(file));
}

}  // namespace zerocore::detail::checkpoint
