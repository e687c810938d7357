#pragma once

// A time line of what the optimizer does on each rank. It needs nlohmann-json.

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include <zerocore/engine/ranks/peers.hpp>
#include <zerocore/observer/chrome_trace.hpp>
#include <zerocore/zerocore.hpp>

namespace zerocore {
namespace detail {

inline void write_trace(Peers& peers, const TraceLog& log, const std::filesystem::path& file) {
  const Awaiting awaiting{"send its trace"};
  // Machines' clocks differ, but all ranks leave a collective call at about the same moment.
  const auto now = TraceLog::Clock::now();
  const double oldest = std::ranges::max(peers.all_gather_one(log.age(now), awaiting));
  const std::vector<std::string> ranks = peers.all_gather_text(log.to_json(peers.rank(), now, oldest), awaiting, 0);
  peers.together("write the trace", [&] {
    if (peers.rank() != 0) return;
    std::ofstream out(file);
    for (std::size_t rank = 0; rank < ranks.size(); ++rank)
      out << (rank == 0 ? "{\"traceEvents\":[\n" : ",\n") << ranks[rank];
    out << "\n]}\n";
    out.close();
    if (!out) fail<UsageError>("cannot write the trace to ", in_quotes(file.string()), ": ", std::strerror(errno));
  });
}

}  // namespace detail

/// Collective. Rank 0 writes all ranks' events so far to one file, in the JSON trace format that Perfetto opens.
/// The optimizer's observer must be a ChromeTrace.
inline void write_trace(OptimizerBase& optimizer, const std::filesystem::path& file) {
  const detail::TraceLog& log = log_of(optimizer.policy<ChromeTrace>());
  detail::Core& core = detail::core_of(optimizer);
  core.collectively("write_trace(" + detail::in_quotes(file.string()) + ")", detail::Purpose::other,
                    [&] { detail::write_trace(core.peers(), log, file); });
}

}  // namespace zerocore
