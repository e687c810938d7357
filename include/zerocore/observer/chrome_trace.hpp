#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include <nlohmann/json.hpp>

#include <zerocore/observer/event_observer.hpp>
#include <zerocore/text.hpp>

namespace zerocore {
namespace detail {

/// The activities of one rank, laid out in tracks within which none overlap.
class TraceLog {
 public:
  using Clock = std::chrono::steady_clock;

  explicit TraceLog(std::size_t most_events) : most_(most_events) {}

  void begin(const Event& event) {
    if (spans_.size() == most_) return;
    std::vector<bool>& busy = busy_tracks_[event.activity];
    const auto track = static_cast<std::size_t>(std::find(busy.begin(), busy.end(), false) - busy.begin());
    busy.resize(std::max(busy.size(), track + 1));
    busy[track] = true;
    open_[event.id] = spans_.size();
    spans_.push_back(
        {event.activity, track, std::string(event.unit), event.bytes, Clock::now(), Clock::time_point::max()});
  }

  void end(const Event& event) {
    const auto found = open_.find(event.id);
    if (found == open_.end()) return;
    Span& span = spans_[found->second];
    span.end = Clock::now();
    busy_tracks_[span.activity][span.track] = false;
    open_.erase(found);
  }

  /// Microseconds from the first event until `now`.
  [[nodiscard]] double age(Clock::time_point now) const { return spans_.empty() ? 0 : micros(now - spans_[0].begin); }

  /// Its events as JSON objects with commas between, on a time line where `now` stands at `now_micros`.
  [[nodiscard]] std::string to_json(int rank, Clock::time_point now, double now_micros) const {
    std::string events;
    const auto add = [&](nlohmann::json event) {
      event["pid"] = rank;
      events += (events.empty() ? "" : ",\n") + event.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
    };
    const std::string process = text("rank ", rank, spans_.size() == most_ ? text(" (first ", most_, " events)") : "");
    add({{"ph", "M"}, {"name", "process_name"}, {"args", {{"name", process}}}});
    for (const auto& [activity, tracks] : busy_tracks_) {
      for (std::size_t track = 0; track < tracks.size(); ++track) {
        add({{"ph", "M"},
             {"name", "thread_name"},
             {"tid", id(activity, track)},
             {"args", {{"name", to_string(activity)}}}});
      }
    }
    for (const Span& span : spans_) {
      add({{"ph", "X"},
           {"name", span.unit.empty() ? to_string(span.activity) : span.unit},
           {"cat", to_string(span.activity)},
           {"tid", id(span.activity, span.track)},
           {"ts", now_micros - micros(now - span.begin)},
           {"dur", micros(std::min(span.end, now) - span.begin)},
           {"args", {{"bytes", span.bytes}}}});
    }
    return events;
  }

 private:
  struct Span {
    Activity activity;
    std::size_t track;
    std::string unit;
    std::int64_t bytes;
    Clock::time_point begin;
    Clock::time_point end;
  };

  static double micros(Clock::duration time) { return std::chrono::duration<double, std::micro>(time).count(); }
  static std::size_t id(Activity activity, std::size_t track) {
    return 1000 * (static_cast<std::size_t>(activity) + 1) + track;
  }

  std::size_t most_;
  std::vector<Span> spans_;
  std::map<std::uint64_t, std::size_t> open_;
  std::map<Activity, std::vector<bool>> busy_tracks_;
};

}  // namespace detail

/// Records one optimizer's first `most_events` activities on this rank, at about 80 bytes each. See write_trace.
class ChromeTrace {
 public:
  ChromeTrace() : ChromeTrace(1'000'000) {}
  explicit ChromeTrace(std::size_t most_events) : log_(most_events) {}

  void begin(const Event& event) { log_.begin(event); }
  void end(const Event& event) { log_.end(event); }

  friend const detail::TraceLog& log_of(const ChromeTrace& trace) { return trace.log_; }

 private:
  detail::TraceLog log_;
};

static_assert(EventObserver<ChromeTrace>);

}  // namespace zerocore
