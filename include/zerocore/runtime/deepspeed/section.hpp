// Typed and checked reads of the keys in one section of a DeepSpeed file.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <initializer_list>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <zerocore/runtime/deepspeed/ledger.hpp>

namespace zerocore::detail::deepspeed {

/// DeepSpeed validates some sections with Pydantic, which takes "true" or 1 for true and "5e8" for a number. In those
/// it also takes "auto" for any key's default.
inline Json loosened(const Entry& entry) {
  const bool is_loose =
      entry.is_in("zero_optimization") || entry.is_in("fp16") || entry.is_in("bf16") || entry.is_in("bfloat16");
  if (!is_loose || !entry.value.is_string()) return entry.value;
  if (entry.is_auto()) return nullptr;
  const std::string spelt = lower_case(entry.value.get<std::string>());
  const Json inner = spelt.size() <= 32 ? Json::parse(spelt, nullptr, false) : Json();
  return inner.is_number() || inner.is_boolean() ? inner : entry.value;
}

/// Each read claims its key. It gives nothing if the key is absent or null, or if it has refused the value.
class Section {
 public:
  static constexpr double unbounded = std::numeric_limits<float>::max();
  static constexpr std::int64_t largest_count = 1'000'000'000'000'000;

  Section(Ledger& ledger, std::string prefix, Treatment treatment = Treatment::honoured, std::string_view note = "")
      : ledger_(&ledger), prefix_(std::move(prefix)), treatment_(treatment), note_(note) {}

  /// The same section, read under another treatment.
  [[nodiscard]] Section as(Treatment treatment, std::string_view note) const {
    return {*ledger_, prefix_, treatment, note};
  }

  std::optional<double> number(const char* name, double min = 0, double max = unbounded) const {
    const Json value = take(name);
    if (value.is_number() && value >= min && value <= max) return value.get<double>();
    if (max < unbounded) return reject(name, value, text("a number from ", min, " to ", max));
    return reject(name, value, min > -unbounded ? text("a number of at least ", min) : "a number");
  }

  std::optional<std::int64_t> integer(const char* name, std::int64_t min, std::int64_t max = largest_count) const {
    const Json value = take(name);
    const double x = value.is_number() ? value.get<double>() : 0.5;
    if (x == std::floor(x) && x >= static_cast<double>(min) && x <= static_cast<double>(max)) return std::llround(x);
    return reject(name, value, text("a whole number from ", min, " to ", static_cast<double>(max)));
  }

  std::optional<bool> flag(const char* name) const {
    const Json value = take(name);
    if (value.is_boolean()) return value.get<bool>();
    if (const double x = value.is_number() ? value.get<double>() : -1; x == 0 || x == 1) return x == 1;
    return reject(name, value, "true or false");
  }

  std::optional<std::array<double, 2>> betas(const char* name) const {
    const Json value = take(name);
    const auto is_beta = [](const Json& beta) { return beta.is_number() && beta >= 0 && beta < 1; };
    if (!value.is_array() || value.size() != 2 || !is_beta(value[0]) || !is_beta(value[1])) {
      return reject(name, value, "a list of two numbers, each at least 0 and below 1");
    }
    return std::array{value[0].get<double>(), value[1].get<double>()};
  }

  /// Empty, and the key is left unclaimed, if its value is no list.
  std::vector<double> numbers(const char* name) const {
    const Entry* entry = ledger_->find(path(name));
    if (entry == nullptr || !entry->value.is_array()) return {};
    const Json list = take(name);
    const auto fits = [](const Json& value) { return value.is_number() && value >= 0 && value <= unbounded; };
    if (!list.empty() && std::all_of(list.begin(), list.end(), fits)) return list.get<std::vector<double>>();
    refuse(name, "it must be a number of at least 0, or a list of one for each group");
    return {};
  }

  [[nodiscard]] std::string path(const char* name) const { return prefix_ + name; }

  /// Whether the key is there, and null.
  [[nodiscard]] bool is_null(const char* name) const {
    const Entry* entry = ledger_->find(path(name));
    return entry != nullptr && entry->value.is_null();
  }

  std::optional<std::string> words(const char* name) const {
    const Json value = take(name);
    if (value.is_string() && !value.get<std::string>().empty()) return value.get<std::string>();
    return reject(name, value, "text");
  }

  /// The one of `choices` that the value is, in any case of letters.
  std::optional<std::string_view> choice(const char* name, std::initializer_list<std::string_view> choices) const {
    const Json value = take(name);
    std::string list;
    for (const std::string_view one : choices) {
      if (value.is_string() && lower_case(value.get<std::string>()) == lower_case(one)) return one;
      list += text(list.empty() ? "one of " : ", ", one);
    }
    return reject(name, value, list);
  }

  /// Claims the key, if its value is an "auto" that is still unfilled.
  bool take_auto(const char* name) const {
    Entry* entry = ledger_->find(prefix_ + name);
    if (entry == nullptr || !entry->is_auto()) return false;
    entry->claim(treatment_, note_);
    return true;
  }

  /// Claims the keys, whatever their values.
  void accept(std::initializer_list<const char*> names) const {
    for (const char* name : names) take(name);
  }

  void require(const char* name) const {
    if (!ledger_->has(prefix_ + name)) refuse(name, "it must be given");
  }

  void refuse(const char* name, std::string_view reason) const { ledger_->refuse(prefix_ + name, reason); }

 private:
  Json take(const char* name) const {
    Entry* entry = ledger_->find(prefix_ + name);
    if (entry == nullptr) return nullptr;
    Json value = loosened(*entry);
    entry->claim(treatment_, value.is_null() && note_.empty() ? "the default applies" : note_);
    return value;
  }

  std::nullopt_t reject(const char* name, const Json& value, const std::string& wanted) const {
    if (!value.is_null())
      refuse(name, (value == "auto" ? "nothing fills it in, so it must be " : "it must be ") + wanted);
    return std::nullopt;
  }

  Ledger* ledger_;
  std::string prefix_;
  Treatment treatment_;
  std::string_view note_;
};

}  // namespace zerocore::detail::deepspeed
