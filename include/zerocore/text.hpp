// Builds messages. None of it is on a hot path, so it is written to compile quickly.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <ostream>
#include <string>
#include <string_view>

#include <zerocore/linkage.hpp>

namespace zerocore::detail {

/// Refers to anything that can be streamed, so that the code for a message is compiled once and not at every use.
class Printable {
 public:
  template <class T>
  Printable(const T& value) : value_(&value), print_(print<T>) {}
  Printable(const char* value) : value_(value), print_(print_characters) {}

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

ZEROCORE_DETAIL_CORE std::string join_text(std::initializer_list<Printable> items);

/// Streams its arguments into a string.
template <class... Items>
std::string text(const Items&... items) {
  return join_text({items...});
}

/// A user's name as it stands in a message.
struct Quoted {
  std::string_view name;
};

/// A number of bytes, which prints in a unit that suits it.
struct ByteCount {
  std::int64_t bytes;
};

ZEROCORE_DETAIL_CORE std::ostream& operator<<(std::ostream& out, Quoted quoted);
ZEROCORE_DETAIL_CORE std::ostream& operator<<(std::ostream& out, ByteCount count);

inline std::string in_quotes(std::string_view name) { return text(Quoted{name}); }

}  // namespace zerocore::detail

#if defined(ZEROCORE_DETAIL_DEFINES_CORE)
#include <zerocore/text.ipp>
#endif
