// The record of what became of each key in a DeepSpeed file. A key that nothing claims is refused, or listed as one
// that DeepSpeed ignores too, so none is dropped.
#pragma once

#include <algorithm>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>
#include <zerocore/runtime/deepspeed.hpp>

#include <zerocore/runtime/deepspeed/json.hpp>
#include <zerocore/runtime/deepspeed/spelling.hpp>

namespace zerocore::detail::deepspeed {

using Treatment = DeepSpeedFile::Treatment;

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

  /// Marks a section in which DeepSpeed ignores the keys that it does not know.
  void tolerate(const std::string& block) { tolerant_.insert(block + '.'); }

  void refuse(const std::string& path, std::string_view reason) {
    if (!refused_.insert(path).second) return;
    const Entry* entry = find(path);
    problems_ += text("\n  ", path, entry != nullptr ? " is " + brief(entry->value) : "", ": ", reason);
    claim_block(path, Treatment::needless, "");
  }

  /// The account of the keys, or a UsageError that names all that were refused.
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
    } else {
      settle_unknown(entry, head.ends_with('"') || head.find('"') == head.npos ? head : path);
    }
  }

  /// `name` is the entry's path, as far as its first part that DeepSpeed does not know.
  void settle_unknown(Entry& entry, const std::string& name) {
    if (refused_.contains(name)) return;
    const std::string block = block_of(name.substr(0, name.find('"')));
    // Pydantic's sections drop each "auto" before they look at the names.
    const bool is_dropped = entry.is_auto() && entry.key.path == name && !block.ends_with(".params.");
    const bool is_ignored = is_dropped || tolerant_.contains(block);
    const bool wraps_a_file = entry.is_in(name + ".zero_optimization");
    const std::string meant = wraps_a_file              ? "zero_optimization"
                              : ignored_.contains(name) ? ""
                                                        : near_miss(name, block);
    if (is_ignored && meant.empty()) {
      ignored_.insert(name);
      return entry.claim(Treatment::for_caller, "DeepSpeed ignores it, so it may be the framework's");
    }
    refused_.insert(name);
    problems_ += text("\n  ", name, wraps_a_file ? ".zero_optimization" : "", ": DeepSpeed has no such key here",
                      meant.empty() ? suggestion(name) : text("; did you mean ", meant, "?"));
  }

  static std::string block_of(const std::string& path) { return path.substr(0, path.rfind('.') + 1); }

  /// Whether a key's name, seen in another section, can only be a mistake. A framework may well have a "project", a
  /// "debug" or a "device" of its own.
  static bool is_telling(const std::string& block, const std::string& name) {
    const auto among = [](const std::string& word, std::string_view list) {
      return list.find(' ' + word + ' ') != list.npos;
    };
    return !among(name, " type enabled device ratio profile pinmemory buffersize ") &&
           (block.empty() || among(block,
                                   " zero_optimization. zero_optimization.offload_optimizer. fp16. bf16. data_types. "
                                   "optimizer. optimizer.params. scheduler.params. activation_checkpointing. "));
  }

  /// The real key that `path` misspells or misplaces, if any. One in its own section, `block`, comes first.
  [[nodiscard]] std::string near_miss(const std::string& path, const std::string& block) const {
    const std::string name = squeezed(path.substr(block.size()));
    std::string best;
    std::size_t least = path.npos;
    for (const std::set<std::string>* paths : {&known_, &blocks_}) {
      for (const std::string& known : *paths) {
        const std::string home = block_of(known), real = squeezed(known.substr(home.size()));
        if (home != block && known.starts_with(block) && name == squeezed(known.substr(block.size()))) return known;
        const bool is_meant = home == block
                                  ? is_near(name, real)
                                  : (real.size() < 10 ? name == real : is_near(name, real)) && is_telling(home, real);
        if (!is_meant) continue;
        const std::size_t cost = 2 * edit_distance(name, real) + (home == block ? 0 : 3);
        if (cost <= least) best = known;  // on a tie, fp16's key and not bf16's
        least = std::min(least, cost);
      }
    }
    return best;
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
  std::set<std::string> known_, blocks_, refused_, ignored_;
  std::set<std::string> tolerant_{""};
  std::string problems_;
};

}  // namespace zerocore::detail::deepspeed
