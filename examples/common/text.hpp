// Numbers and bytes, as people like to read them.
#pragma once

#include <cstdint>
#include <string>

namespace example {

/// "1,234,567"
std::string with_commas(std::int64_t count);

/// "1.23 MB", in powers of 1000.
std::string as_size(std::int64_t bytes);

/// "1:05", or "2:01:05".
std::string as_duration(double seconds);

/// "3.14"
std::string with_decimals(double value, int decimals);

/// Valid UTF-8 that can't disturb a terminal. Carriage returns are dropped. Stray bytes, and controls other than
/// newline and tab, become U+FFFD.
std::string printable(const std::string& bytes);

}  // namespace example
