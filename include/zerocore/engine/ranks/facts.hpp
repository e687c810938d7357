#pragma once

#include <array>
#include <charconv>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <type_traits>

#include <zerocore/errors.hpp>
#include <zerocore/numeric/scalars.hpp>

namespace zerocore::detail {

/// Statements that must hold alike on all ranks. They are only hashed, unless the hashes differ and the first
/// difference has to be put in words.
class Facts {
 public:
  static constexpr char separator = '\0';

  explicit Facts(bool in_words) : in_words_(in_words) {}

  /// Each part is text or a number.
  template <class... Parts>
  void add(const Parts&... parts) {
    (add_part(parts), ...);
    if (in_words_) words_ += separator;
  }

  [[nodiscard]] std::uint64_t hash() const { return hash_; }
  [[nodiscard]] const std::string& words() const { return words_; }

 private:
  template <class Part>
  void add_part(const Part& part) {
    if constexpr (std::is_floating_point_v<Part>) {
      add_number(static_cast<double>(part) + 0.0);  // the sum turns -0 into 0
    } else if constexpr (std::is_integral_v<Part>) {
      add_number(static_cast<std::int64_t>(part));
    } else {
      add_text(part);
    }
  }

  template <class T>
  void add_number(T number) {
    std::array<char, 32> digits{};
    char* end = in_words_ ? std::to_chars(digits.begin(), digits.end(), number).ptr
                          : static_cast<char*>(memcpy(digits.data(), &number, sizeof(T))) + sizeof(T);
    add_text({digits.data(), end});
  }

  void add_text(std::string_view part) {
    if (in_words_) words_ += part;
    hash_ = hash_ * 0x9e3779b97f4a7c15 + std::hash<std::string_view>()(part);
  }

  bool in_words_;
  std::uint64_t hash_ = 0;
  std::string words_;
};

}  // namespace zerocore::detail
