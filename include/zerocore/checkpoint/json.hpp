#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <nlohmann/json.hpp>
#include <set>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include <zerocore/checkpoint/file.hpp>

namespace zerocore::detail::checkpoint {

using Json = nlohmann::json;

// What a header or an index may hold. Together these bound the time and memory that any file can cost.
inline constexpr std::int64_t max_json_bytes = 100'000'000;
inline constexpr std::size_t max_json_depth = 16;
inline constexpr std::size_t max_json_members = 1'000'000;  ///< of one object or array, so also tensors in a file
inline constexpr std::size_t max_json_values = 16'000'000;

/// Scans a text for broken limits and repeated keys, before any memory is spent on its tree.
class JsonScan : public Json::json_sax_t {
 public:
  explicit JsonScan(const Path& path) : path_(path) {}

  bool null() override { return value(); }
  bool boolean(bool) override { return value(); }
  bool number_integer(std::int64_t) override { return value(); }
  bool number_unsigned(std::uint64_t) override { return value(); }
  bool number_float(double, const std::string&) override { return value(); }
  bool string(std::string&) override { return value(); }
  bool binary(Json::binary_t&) override { return value(); }
  bool start_object(std::size_t) override { return enter(); }
  bool start_array(std::size_t) override { return enter(); }
  bool end_object() override { return leave(); }
  bool end_array() override { return leave(); }

  bool key(std::string& name) override {
    if (!open_.back().keys.insert(name).second) refuse(path_, "has the key ", in_quotes(name), " twice");
    return true;
  }

  bool parse_error(std::size_t at, const std::string&, const Json::exception&) override {
    refuse(path_, "is damaged or of another format: its JSON is invalid at byte ", at);
  }

 private:
  struct Container {
    std::size_t members = 0;
    std::set<std::string> keys;
  };

  bool value() {
    if (++values_ > max_json_values) refuse(path_, "has more than ", max_json_values, " JSON values");
    if (!open_.empty() && ++open_.back().members > max_json_members) {
      refuse(path_, "has more than ", max_json_members, " tensors or other members in one list");
    }
    return true;
  }

  bool enter() {
    if (open_.size() == max_json_depth) refuse(path_, "nests its JSON more than ", max_json_depth, " deep");
    value();
    open_.emplace_back();
    return true;
  }

  bool leave() {
    open_.pop_back();
    return true;
  }

  const Path& path_;
  std::vector<Container> open_;
  std::size_t values_ = 0;
};

inline void check_json_bytes(const Path& path, std::uint64_t bytes) {
  if (bytes > max_json_bytes) {
    refuse(path, "has ", bytes, " bytes of JSON, and at most ", max_json_bytes, " are allowed");
  }
}

/// Writers call this too, so that nothing is saved that could not be loaded.
inline void check_json(const Path& path, std::string_view json) {
  check_json_bytes(path, json.size());
  JsonScan scan(path);
  Json::sax_parse(json, &scan);
}

inline Json parse_json(const Path& path, std::string_view json) {
  check_json(path, json);
  return Json::parse(json);
}

inline std::string read_json_text(const File& file) {
  const std::int64_t bytes = file.size();
  check_json_bytes(file.path(), static_cast<std::uint64_t>(bytes));
  return file.read_text(0, bytes);
}

/// A name as a JSON string.
inline std::string json_string(const std::string& name) {
  try {
    return Json(name).dump();
  } catch (const Json::type_error&) {
    fail<CheckpointError>("the name ", in_quotes(name), " cannot be stored, because it is not UTF-8");
  }
}

/// Runs `read`, which takes a JSON value apart, and turns its complaints into an error that names the file and `what`.
template <class Read>
auto interpret(const Path& path, std::string_view what, Read read) -> decltype(read()) {
  try {
    return read();
  } catch (const Json::exception& error) {
    refuse(path, "has a malformed entry for ", in_quotes(what), ": ", error.what());
  } catch (const std::invalid_argument& error) {
    refuse(path, "has a malformed entry for ", in_quotes(what), ": ", error.what());
  }
}

// These are for use inside `interpret`. Json's own conversions would truncate fractions and wrap negative numbers.

inline void require(bool condition, const char* complaint) {
  if (!condition) throw std::invalid_argument(complaint);
}

inline const Json::array_t& as_array(const Json& json) { return json.get_ref<const Json::array_t&>(); }
inline const Json::object_t& as_object(const Json& json) { return json.get_ref<const Json::object_t&>(); }

inline std::int64_t as_count(const Json& json) {
  require(json.is_number_unsigned() && json.get<std::uint64_t>() <= std::numeric_limits<std::int64_t>::max(),
          "a number is not a whole one from 0 to 2^63 - 1");
  return json.get<std::int64_t>();
}

inline std::vector<std::int64_t> as_counts(const Json& json) {
  std::vector<std::int64_t> counts;
  for (const Json& count : as_array(json)) counts.push_back(as_count(count));
  return counts;
}

inline std::int64_t checked_product(std::int64_t a, std::int64_t b) {
  std::int64_t product = 0;
  require(!__builtin_mul_overflow(a, b, &product), "its size overflows 64 bits");
  return product;
}

}  // namespace zerocore::detail::checkpoint
