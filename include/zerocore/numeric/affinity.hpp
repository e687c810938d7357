// Keeps threads on the cores that are nearest to a GPU.
#pragma once

#include <sched.h>

#include <bitset>
#include <cstddef>
#include <cstdio>
#include <memory>
#include <string>

namespace zerocore::detail {

using CoreSet = std::bitset<1024>;

/// Reads a file that lists cores as Linux does: "0-3,8". The set is empty if there is no such file.
inline CoreSet read_core_list(const std::string& path) {
  CoreSet cores;
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(std::fopen(path.c_str(), "re"), &std::fclose);
  for (std::size_t first = 0, last = 0; file;) {
    const int found = std::fscanf(file.get(), "%zu-%zu", &first, &last);
    if (found < 1) break;
    for (std::size_t core = first; core <= (found == 2 ? last : first) && core < cores.size(); ++core)
      cores[core] = true;
    if (std::fgetc(file.get()) != ',') break;
  }
  return cores;
}

inline CoreSet cores_of_numa_node(int node) {
  return read_core_list("/sys/devices/system/node/node" + std::to_string(node) + "/cpulist");
}

/// While it lives, this thread runs only on those of its cores that are in a set. If none are, it stays where it may.
class OnCores {
 public:
  OnCores(const OnCores&) = delete;
  OnCores& operator=(const OnCores&) = delete;

#if defined(__linux__)
  explicit OnCores(const CoreSet& wanted) {
    if (wanted.none() || sched_getaffinity(0, sizeof(before_), &before_) != 0) return;
    cpu_set_t near = before_;
    for (std::size_t core = 0; core < wanted.size(); ++core) {
      if (!wanted[core]) CPU_CLR(core, &near);
    }
    moved_ = CPU_COUNT(&near) > 0 && !CPU_EQUAL(&near, &before_) && sched_setaffinity(0, sizeof(near), &near) == 0;
  }
  ~OnCores() {
    if (moved_) sched_setaffinity(0, sizeof(before_), &before_);
  }

 private:
  cpu_set_t before_;
  bool moved_ = false;
#else
  explicit OnCores(const CoreSet&) {}
#endif
};

}  // namespace zerocore::detail
