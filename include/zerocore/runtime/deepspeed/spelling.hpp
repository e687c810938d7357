// How near a name in a DeepSpeed file is to a real key's.
#pragma once

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace zerocore::detail::deepspeed {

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

/// Without capitals and separators, so that "gradientClipping" and "gradient-clipping" are alike.
inline std::string squeezed(std::string_view name) {
  std::string letters = lower_case(name);
  std::erase_if(letters, [](char c) { return c == '_' || c == '-' || c == ' ' || c == '"'; });
  return letters;
}

/// Whether `name` is `real`, mistyped or cut short. Both are squeezed. It is strict, since frameworks keep keys such as
/// "eval_batch_size" and "api" beside "train_batch_size" and "aio".
inline bool is_near(const std::string& name, const std::string& real) {
  if (name.size() >= 10 && real.starts_with(name) && 4 * name.size() >= 3 * real.size()) return true;
  if (real.size() < 4 || name.size() > real.size() + 3 || real.size() > name.size() + 3) return name == real;
  const std::size_t slips = edit_distance(name, real);
  const bool is_swap = slips == 2 && std::ranges::is_permutation(name, real);
  return is_swap || slips <= std::clamp<std::size_t>(real.size() / 5, 1, 3);
}

}  // namespace zerocore::detail::deepspeed
