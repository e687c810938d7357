// From the text of a DeepSpeed file to JSON values.
#pragma once

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>
#include <string>
#include <string_view>
#include <vector>
#include <zerocore/errors.hpp>

namespace zerocore::detail::deepspeed {

using Json = nlohmann::ordered_json;

inline constexpr std::size_t max_file_bytes = 64 << 10;
inline constexpr int max_depth = 16;

/// The length of the comment, quoted string or single character that `rest` begins with.
inline std::size_t token_length(std::string_view rest) {
  if (rest.starts_with('#') || rest.starts_with("//")) return std::min(rest.find_first_of("\r\n"), rest.size());
  if (const std::size_t end = rest.starts_with("/*") ? rest.find("*/", 2) : rest.npos; end != rest.npos) return end + 2;
  if (!rest.starts_with('"')) return 1;
  std::size_t end = 1;
  while (end < rest.size() && rest[end] != '"') end += rest[end] == '\\' ? 2U : 1U;
  return std::min(end + 1, rest.size());
}

/// DeepSpeed reads Hjson, and the documented files rely on that: they have comments, spare commas, lines that end with
/// no comma, and no outer braces. This rewrites those as JSON, and keeps every token on its line.
inline std::string as_strict_json(std::string_view rest) {
  const auto among = [](char c, std::string_view set) { return set.find(c) != set.npos; };
  std::string json;
  std::string gap;  // the white space since the last token
  bool braceless = false;
  while (!rest.empty()) {
    const std::string_view token = rest.substr(0, token_length(rest));
    rest.remove_prefix(token.size());
    if (among(token[0], " \t\r\n#") || (token[0] == '/' && token.size() > 1)) {
      for (const char c : token) gap += among(c, "\r\n") ? c : ' ';
      continue;
    }
    if (json.empty()) {
      braceless = token[0] == '"';
      if (braceless) json = "{";
    } else if (among(token[0], "}]")) {
      if (json.back() == ',') json.back() = ' ';
    } else if (gap.find_first_of("\r\n") != gap.npos && !among(json.back(), "{[:,") && !among(token[0], ":,")) {
      json += ',';
    }
    json.append(gap).append(token);
    gap.clear();
  }
  if (braceless && json.back() == ',') json.pop_back();
  return braceless ? json + '}' : json;
}

inline Json parse(std::string_view file) {
  const auto error = [](const auto&... parts) { return UsageError(text("the DeepSpeed configuration ", parts...)); };
  if (file.size() > max_file_bytes) throw error("has ", file.size(), " bytes, but may have ", max_file_bytes);
  if (file.find('\0') != file.npos) throw error("is not UTF-8 text: save it as that");
  if (file.starts_with("\xEF\xBB\xBF")) file.remove_prefix(3);

  struct OpenObject {
    std::string prefix, last;
    std::set<std::string> names;
  };
  std::vector<OpenObject> open;
  const auto check = [&](int depth, Json::parse_event_t event, const Json& parsed) {
    if (depth > max_depth) throw error("is nested more than ", max_depth, " deep");
    if (event == Json::parse_event_t::object_start) {
      open.push_back({open.empty() ? "" : open.back().prefix + open.back().last + '.', "", {}});
    } else if (event == Json::parse_event_t::object_end) {
      open.pop_back();
    } else if (event == Json::parse_event_t::key) {
      OpenObject& object = open.back();
      object.last = parsed.get<std::string>();
      if (!object.names.insert(object.last).second) throw error("gives ", object.prefix, object.last, " twice");
    }
    return true;
  };
  try {
    Json root = Json::parse(as_strict_json(file), check);
    if (!root.is_object()) throw error("must be a JSON object");
    return root;
  } catch (const Json::exception& cause) {
    const std::string_view what = cause.what();
    const char* hint = file.ends_with(".json") ? " (pass the file's text, not its path)" : "";
    throw error("is not JSON", hint, ": ", what.substr(what.find(' ') + 1, 300));
  }
}

}  // namespace zerocore::detail::deepspeed
