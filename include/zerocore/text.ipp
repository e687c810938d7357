// The end of text.hpp.
#pragma once

#include <sstream>

namespace zerocore::detail {

ZEROCORE_DETAIL_RARE_CORE std::string join_text(std::initializer_list<Printable> items) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  for (const Printable& item : items) item.print_to(out);
  return out.str();
}

ZEROCORE_DETAIL_RARE_CORE std::ostream& operator<<(std::ostream& out, Quoted quoted) {
  out << '\'';
  for (const char letter : quoted.name) out << (letter == '\'' || letter == '\\' ? "\\" : "") << letter;
  return out << '\'';
}

ZEROCORE_DETAIL_RARE_CORE std::ostream& operator<<(std::ostream& out, ByteCount count) {
  constexpr std::int64_t mebibyte = 1 << 20;
  out << count.bytes << " bytes";
  if (count.bytes < mebibyte) return out;
  const std::int64_t tenths = count.bytes / mebibyte * 10 + (count.bytes % mebibyte * 10 + mebibyte / 2) / mebibyte;
  return out << " (" << tenths / 10 << '.' << tenths % 10 << " MiB)";
}

}  // namespace zerocore::detail
