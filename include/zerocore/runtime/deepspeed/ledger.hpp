// The record of what became of each key in a DeepSpeed file. A key that nothing claims is refused, so none is dropped.
#pragma once

#include <algorithm>
#include <numeric>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>
#include <zerocore/runtime/deepspeed.hpp>

#include <zerocore/runtime/deepspeed/json.hpp>

namespace zerocore::detail::deepspeed {

using Treatment = DeepSpeedFile::Treatment;

inline std::string lower_case(std::string_view name) {
  std::string lower(name);
  for (char& c : lower) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return lower;
}

inline std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0U);
  for (const char c : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 1; j < row.size(); ++j) {
      diagonal = std::exchange(row[j], std::min({row[j] + 1, row[j - 1] + 1, diagonal + (c == b[j - 1] ? 0 : 1)}));
    }
  }
  return row.back();
}

/// A key whose value is not a section of further keys.
struct Entry {
  DeepSpeedFile::Key key;
  Json value;
  bool claimed = false;

  void claim(Treatment treatment, std::string_view note) {
    claimed = true;
    key.treatment = treatment;
    key.note = note;
  }

  [[nodiscard]] bool is_auto() const { return value.is_string() && value == "auto"; }
  [[nodiscard]] bool is_empty_block() const { return value.is_null() || (value.is_object() && value.empty()); }
  [[nodiscard]] bool is_in(std::string_view block) const {
    return key.path.starts_with(block) && (key.path.size() == block.size() || key.path[block.size()] == '.');
  }
};

class Ledger {
 public:
  explicit Ledger(const Json& root) { flatten(root, ""); }

  [[nodiscard]] std::span<Entry> entries() { return entries_; }

  /// The entry at `path`, or null. Either way, `path` becomes a known key, which a misspelt one may be near to.
  Entry* find(const std::string& path) {
    for (auto dot = path.find('.'); dot != path.npos; dot = path.find('.', dot + 1))
      blocks_.insert(path.substr(0, dot));
    known_.insert(path);
    const auto found = std::ranges::find_if(entries_, [&](const Entry& entry) { return entry.key.path == path; });
    return found == entries_.end() ? nullptr : &*found;
  }

  [[nodiscard]] bool has(std::string_view block) const {
    return std::ranges::any_of(entries_,
                               [&](const Entry& entry) { return entry.is_in(block) && !entry.value.is_null(); });
  }

  void fill_auto(const std::string& path, const Json& value) {
    if (Entry* entry = find(path); entry != nullptr && entry->is_auto()) entry->value = value;
  }

  /// Claims what is left in a section, whatever its names.
  void claim_block(const std::string& block, Treatment treatment, std::string_view note) {
    find(block);
    for (Entry& entry : entries_) {
      if (!entry.claimed && entry.is_in(block)) entry.claim(treatment, note);
    }
  }

  void refuse(const std::string& path, std::string_view reason) {
    if (!refused_.insert(path).second) return;
    const Entry* entry = find(path);
    problems_ += text("\n  ", path, entry != nullptr ? " is " + brief(entry->value) : "", ": ", reason);
    claim_block(path, Treatment::needless, "");
  }

  /// The account of the keys, or a UsageError that names all that were refused or never claimed.
  std::vector<DeepSpeedFile::Key> close() {
    std::vector<DeepSpeedFile::Key> keys;
    for (Entry& entry : entries_) {
      if (!entry.claimed) settle(entry);
      keys.push_back(entry.key);
      keys.back().value = entry.value.dump();
    }
    if (!problems_.empty()) throw UsageError("the DeepSpeed configuration cannot be used as it is:" + problems_);
    return keys;
  }

 private:
  static constexpr std::size_t longest_name = 80;

  static std::string brief(const Json& value) {
    const std::string whole = value.dump(-1, ' ', true);
    return whole.size() <= longest_name ? whole : whole.substr(0, longest_name) + "...";
  }

  void flatten(const Json& block, const std::string& prefix) {
    for (const auto& [name, value] : block.items()) {
      // Quotes keep a name with a dot in it from passing for a nested key, which DeepSpeed would not take it for.
      const auto is_odd = [](char c) { return c == '.' || c <= ' ' || c > '~'; };
      const bool is_plain = !name.empty() && name.size() <= longest_name && std::ranges::none_of(name, is_odd);
      const std::string path = prefix + (is_plain ? name : brief(name));
      if (value.is_object() && !value.empty()) {
        flatten(value, path + '.');
      } else {
        entries_.push_back({{.path = path, .was_auto = value == "auto"}, value});
      }
    }
  }

  void settle(Entry& entry) {
    const std::string& path = entry.key.path;
    std::size_t end = path.find('.');
    while (end != path.npos && blocks_.contains(path.substr(0, end))) end = path.find('.', end + 1);
    const std::string head = path.substr(0, end);

    if (path.starts_with('_')) {
      entry.claim(Treatment::needless, "a comment");
    } else if (blocks_.contains(head) && entry.is_empty_block()) {
      entry.claim(Treatment::needless, "empty");
    } else if (blocks_.contains(head)) {
      refuse(head, "it must be a block of keys, in braces");
    } else if (known_.contains(path)) {
      refuse(path, "this type takes no such parameter");
    } else if (known_.contains(head)) {
      refuse(head, "it must be a value, and not a block of keys");
    } else if (const std::string name = head.ends_with('"') || head.find('"') == head.npos ? head : path;
               refused_.insert(name).second) {
      problems_ += text("\n  ", name, ": DeepSpeed has no such key here", suggestion(name));
    }
  }

  /// Names are compared without their sections, so that a key in the wrong section is found too. Its own section wins a
  /// tie.
  [[nodiscard]] std::string suggestion(std::string_view path) const {
    const auto start = [](std::string_view whole) { return whole.rfind('.') + 1; };
    if (path.ends_with('"')) path.remove_suffix(1);
    const std::string name = lower_case(path.substr(start(path)));
    std::size_t least = 2 * (name.size() / 3 + 2);
    std::string best;
    if (refused_.size() > 100) return best;  // no one's typing, and each search takes time
    for (const std::set<std::string>* paths : {&known_, &blocks_}) {
      for (const std::string_view known : *paths) {
        const bool same_block = known.substr(0, start(known)) == path.substr(0, start(path));
        const std::size_t cost = 2 * edit_distance(name, known.substr(start(known))) + (same_block ? 0 : 3);
        if (cost >= least) continue;
        least = cost;
        best = text("; did you mean ", known, "?");
      }
    }
    return best;
  }

  std::vector<Entry> entries_;
  std::set<std::string> known_, blocks_, refused_;
  std::string problems_;
};

}  // namespace zerocore::detail::deepspeed
