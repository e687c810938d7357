#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace zerocore::detail {

/// A set of indices, in a form that ranks can exchange.
class BitSet {
 public:
  using Words = std::span<const std::uint64_t>;

  explicit BitSet(std::size_t size) : words_(words_for(size)) {}

  static std::size_t words_for(std::size_t size) { return (size + 63) / 64; }
  static bool contains(Words words, std::size_t index) { return (words[index / 64] & bit(index)) != 0; }

  [[nodiscard]] bool contains(std::size_t index) const { return contains(words_, index); }
  void insert(std::size_t index) { words_[index / 64] |= bit(index); }
  void erase(std::size_t index) { words_[index / 64] &= ~bit(index); }
  [[nodiscard]] Words words() const { return words_; }

  /// Adds the members of another set of the same size.
  void merge(Words other) {
    for (std::size_t i = 0; i < other.size(); ++i) words_[i] |= other[i];
  }

  template <class Id>
  [[nodiscard]] std::vector<Id> list() const {
    std::vector<Id> members;
    for (std::size_t i = 0; i < words_.size(); ++i) {
      for (std::uint64_t rest = words_[i]; rest != 0; rest &= rest - 1) {
        members.emplace_back(i * 64 + static_cast<std::size_t>(std::countr_zero(rest)));
      }
    }
    return members;
  }

 private:
  static std::uint64_t bit(std::size_t index) { return std::uint64_t{1} << index % 64; }

  std::vector<std::uint64_t> words_;
};

}  // namespace zerocore::detail
