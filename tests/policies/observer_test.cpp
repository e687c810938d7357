#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <map>

#include <zerocore/nvtx.hpp>
#include <zerocore/trace.hpp>

#include "policies/flat_model.hpp"

namespace {

using TracedOptimizer = FlatOptimizer<zc::Sharding<zc::Zero3>, zc::Observer<zc::ChromeTrace>>;

nlohmann::json trace_of_three_steps(const std::string& unit, std::size_t most_events) {
  const auto file = std::filesystem::temp_directory_path() / ("zerocore trace " + std::to_string(getpid()));
  zc::run_on_threads(2, [&](zc::ThreadComm comm) {
    Flat model{{256, 256}, unit};
    TracedOptimizer opt(model, {.chunk_bytes = 1}, comm, zc::ChromeTrace(most_events));
    for (int step = 0; step < 3; ++step) {
      give(opt, {std::vector<float>(256), std::vector<float>(256)});
      opt.step();
    }
    CHECK_THROWS_WITH_AS(write_trace(opt, file / "below"), doctest::Contains("cannot write the trace"), zc::UsageError);
    write_trace(opt, file);
  });
  nlohmann::json trace = nlohmann::json::parse(std::ifstream(file));
  std::filesystem::remove(file);
  return trace.at("traceEvents");
}

}  // namespace

TEST_CASE("a trace holds each rank's activities, under the user's own names, in tracks that do not overlap") {
  const std::string unit = "say \"слой\"\\\n";
  std::map<std::pair<int, std::string>, int> counts;
  std::map<std::pair<int, int>, double> track_ends;
  for (const nlohmann::json& event : trace_of_three_steps(unit, 1000)) {
    if (event.at("ph") != "X") continue;
    const std::string activity = event.at("cat");
    ++counts[{event.at("pid"), activity}];
    CHECK(event.at("name") == (activity == "step" ? "step" : unit));
    CHECK(event.at("args").at("bytes") == (activity == "gather" || activity == "reduce" ? 128 * sizeof(float) : 0));
    double& end = track_ends[{event.at("pid"), event.at("tid")}];
    CHECK(event.at("ts").get<double>() >= end - 1e-3);
    end = event.at("ts").get<double>() + event.at("dur").get<double>();
  }
  for (const int rank : {0, 1}) {
    for (const char* activity : {"gather", "reduce", "update"}) CHECK(counts[{rank, activity}] == 6);
    CHECK(counts[{rank, "step"}] == 3);
  }
}

TEST_CASE("a trace stops at its limit and says so, and survives a name that is not UTF-8") {
  const nlohmann::json events = trace_of_three_steps("\xff", 5);
  CHECK(std::ranges::count_if(events, [](const nlohmann::json& event) { return event.at("ph") == "X"; }) == 10);
  CHECK(events.at(0).at("args").at("name") == "rank 0 (first 5 events)");
}

TEST_CASE("NVTX ranges end as their activities do, in any order") {
  nvtx_calls.clear();
  zc::NvtxRanges ranges;
  const zc::Event gather{zc::Activity::gather, 1, 0, "h.0"};
  const zc::Event step{zc::Activity::step, 2};
  ranges.begin(gather);
  ranges.begin(step);
  ranges.end(gather);
  ranges.end(step);
  CHECK(nvtx_calls == std::vector<std::string>{"zerocore gather h.0", "zerocore step", "end of zerocore gather h.0",
                                               "end of zerocore step"});
}
