#include "common/text.hpp"

#include <array>
#include <cmath>
#include <iomanip>
#include <nlohmann/json.hpp>
#include <sstream>

namespace example {

std::string with_commas(std::int64_t count) {
  std::string digits = std::to_string(count);
  for (std::size_t end = digits.size(); end > 3; end -= 3) digits.insert(end - 3, ",");
  return digits;
}

std::string as_size(std::int64_t bytes) {
  if (bytes < 1000) return std::to_string(bytes) + " B";
  constexpr std::array units{" kB", " MB", " GB", " TB", " PB", " EB"};
  std::size_t unit = 0;
  double size = static_cast<double>(bytes) / 1000;
  for (; size >= 999.5; ++unit) size /= 1000;
  return with_decimals(size, size < 9.995 ? 2 : size < 99.95 ? 1 : 0) + units.at(unit);
}

std::string as_duration(double seconds) {
  const auto whole = std::llround(seconds);
  std::ostringstream out;
  out << std::setfill('0');
  if (whole >= 3600) out << whole / 3600 << ':' << std::setw(2);
  out << whole / 60 % 60 << ':' << std::setw(2) << whole % 60;
  return out.str();
}

std::string with_decimals(double value, int decimals) {
  std::ostringstream out;
  out << std::fixed << std::setprecision(decimals) << value;
  return out.str();
}

std::string printable(const std::string& bytes) {
  using nlohmann::json;
  const auto utf8 = json::parse(json(bytes).dump(-1, ' ', false, json::error_handler_t::replace)).get<std::string>();
  std::string text;
  for (std::size_t i = 0; i < utf8.size(); ++i) {
    const auto byte = static_cast<unsigned char>(utf8[i]);
    const bool c0_control = (byte < 0x20 && byte != '\n' && byte != '\t') || byte == 0x7f;
    const bool c1_control = byte == 0xc2 && static_cast<unsigned char>(utf8[i + 1]) < 0xa0;
    if (c1_control) ++i;
    if (byte != '\r') text += c0_control || c1_control ? "\uFFFD" : utf8.substr(i, 1);
  }
  return text;
}

}  // namespace example
