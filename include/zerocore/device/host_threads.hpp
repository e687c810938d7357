#pragma once

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <functional>
#include <span>
#include <string_view>
#include <thread>
#include <vector>

#if defined(_OPENMP)
#include <omp.h>
#endif

#include <zerocore/numeric/affinity.hpp>

namespace zerocore::detail {

/// The cores that a rank may run on.
struct Cores {
  static constexpr std::size_t most = CoreSet().size();

  std::size_t machine = 0;
  CoreSet allowed;

  static Cores of_this_thread() {
    std::array<char, 256> name{};
    gethostname(name.data(), name.size() - 1);
    Cores cores{std::hash<std::string_view>()(name.data()), {}};
#if defined(_OPENMP)
    // With OMP_PROC_BIND, the runtime has pinned this thread to the first of the process's places.
    for (int place = 0; place < omp_get_num_places(); ++place) {
      std::vector<int> ids(static_cast<std::size_t>(omp_get_place_num_procs(place)));
      omp_get_place_proc_ids(place, ids.data());
      for (const int id : ids) cores.allowed[static_cast<std::size_t>(id) % most] = true;
    }
    if (cores.allowed.any()) return cores;
#endif
#if defined(__linux__)
    if (cpu_set_t set; sched_getaffinity(0, sizeof(set), &set) == 0) {
      for (std::size_t core = 0; core < most; ++core) cores.allowed[core] = CPU_ISSET(core, &set);
      return cores;
    }
#endif
    for (std::size_t core = 0; core < std::min<std::size_t>(most, std::thread::hardware_concurrency()); ++core) {
      cores.allowed[core] = true;
    }
    return cores;
  }
};

/// A rank's even share of its cores, among all the ranks that may run on any of them.
inline int cores_for_rank(const Cores& mine, std::span<const Cores> all) {
  const auto rivals = std::ranges::count_if(
      all, [&](const Cores& other) { return other.machine == mine.machine && (other.allowed & mine.allowed).any(); });
  return std::max(1, static_cast<int>(mine.allowed.count()) / std::max(1, static_cast<int>(rivals)));
}

/// How many ranks each machine has, if those are consecutive and only the last machine has fewer. Otherwise all ranks
/// count as one node.
inline int find_ranks_per_node(std::span<const Cores> all) {
  const auto is_elsewhere = [&](const Cores& other) { return other.machine != all.front().machine; };
  const auto width = static_cast<std::size_t>(std::ranges::find_if(all, is_elsewhere) - all.begin());
  for (std::size_t rank = 1; rank < all.size(); ++rank) {
    if ((all[rank].machine != all[rank - 1].machine) != (rank % width == 0)) return static_cast<int>(all.size());
  }
  return static_cast<int>(width);
}

/// OpenMP's own limit, which OMP_NUM_THREADS sets.
inline int most_threads() {
#if defined(_OPENMP)
  return omp_get_max_threads();
#else
  return 1;
#endif
}

}  // namespace zerocore::detail
