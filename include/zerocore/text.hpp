#pragma once

#include <cstdint>
#include <initializer_list>
#include <iomanip>
#include <locale>
#include <sstream>
#include <string>
#include <string_view>

/// Marks code that runs at most once in a step. Compilers keep it small and out of line, which they do much faster.
#define ZEROCORE_DETAIL_RARE __attribute__((cold, noinline))

namespace zerocore::detail {

/// Refers to anything that can be streamed, so that the code for a message is compiled once and not at every use.
class TextPart {
 public:
  template <class T>
  TextPart(const T& value) : value_(&value), print_(print<T>) {}
  TextPart(const char* value) : value_(value), print_(print_characters) {}

  void print_to(std::ostream& out) const { print_(out, value_); }

 private:
  template <class T>
  static void print(std::ostream& out, const void* value) {
    out << *static_cast<const T*>(value);
  }
  static void print_characters(std::ostream& out, const void* value) { out << static_cast<const char*>(value); }

  const void* value_;
  void (*print_)(std::ostream&, const void*);
};

ZEROCORE_DETAIL_RARE inline std::string join_text(std::initializer_list<TextPart> parts) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  for (const TextPart& part : parts) part.print_to(out);
  return out.str();
}

/// Streams its arguments into a string.
template <class... Parts>
std::string text(const Parts&... parts) {
  return join_text({parts...});
}

/// A user's name as it stands in a message.
ZEROCORE_DETAIL_RARE inline std::string in_quotes(std::string_view name) { return text(std::quoted(name, '\'')); }

/// Marks a number of bytes, so that it prints in a unit that suits it.
struct ByteCount {
  std::int64_t bytes;

  friend std::ostream& operator<<(std::ostream& out, ByteCount count) {
    constexpr double mebibyte = 1 << 20;
    out << count.bytes << " bytes";
    if (const auto size = static_cast<double>(count.bytes); size >= mebibyte) {
      out << text(" (", std::setiosflags(std::ios::fixed), std::setprecision(1), size / mebibyte, " MiB)");
    }
    return out;
  }
};

}  // namespace zerocore::detail
