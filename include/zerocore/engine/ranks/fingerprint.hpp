#pragma once

#include <array>
#include <charconv>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <string>
#include <string_view>
#include <type_traits>

#include <zerocore/function_ref.hpp>

namespace zerocore::detail {

/// Statements that must hold alike on all ranks. They are only hashed, unless the hashes differ and the first
/// difference has to be put in words.
class Fingerprint {
 public:
  static constexpr char separator = '\0';

  explicit Fingerprint(bool in_words) : in_words_(in_words) {}

  /// Text or a number.
  class Term {
   public:
    Term(const char* words) : words_(words) {}
    Term(std::string_view words) : words_(words) {}
    Term(const std::string& words) : words_(words) {}
    template <class T>
    requires std::is_arithmetic_v<T> Term(T number) : number_(static_cast<double>(number) + 0.0), is_number_(true) {}

   private:
    friend Fingerprint;
    std::string_view words_;
    double number_ = 0;  ///< Never -0.
    bool is_number_ = false;
  };

  __attribute__((noinline)) void add(std::initializer_list<Term> terms) {
    for (const Term& term : terms) {
      std::array<char, 32> digits{};
      std::string_view words = term.words_;
      if (term.is_number_ && in_words_) {
        words = {digits.data(), std::to_chars(digits.begin(), digits.end(), term.number_).ptr};
      }
      if (in_words_) words_ += words;
      hash_ = hash_ * 0x9e3779b97f4a7c15 + std::hash<std::string_view>()(words) + std::hash<double>()(term.number_);
    }
    if (in_words_) words_ += separator;
  }

  [[nodiscard]] std::uint64_t hash() const { return hash_; }
  [[nodiscard]] const std::string& words() const { return words_; }

 private:
  bool in_words_;
  std::uint64_t hash_ = 0;
  std::string words_;
};

inline std::uint64_t hash_of(FunctionRef<void(Fingerprint&)> state) {
  Fingerprint hashed(false);
  state(hashed);
  return hashed.hash();
}

}  // namespace zerocore::detail
