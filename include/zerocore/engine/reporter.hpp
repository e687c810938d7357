#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

#include <zerocore/binding/policy_bindings.hpp>

namespace zerocore::detail {

/// Tells the observer, if there is one, what the engine does.
class Reporter {
  struct End {
    Event event;
    void operator()(Listener* listener) const { listener->end(event); }
  };

 public:
  /// The activity lasts as long as this does.
  using Scope = std::unique_ptr<Listener, End>;

  Reporter(Listener* listener, int rank) : listener_(listener), rank_(rank) {}

  [[nodiscard]] Scope begin(Activity activity, std::string_view unit = {}, std::int64_t bytes = 0,
                            std::int64_t host_bytes = 0) {
    if (listener_ == nullptr) return {};
    const Event event{activity, ++count_, rank_, unit, bytes, host_bytes};
    listener_->begin(event);
    return {listener_, End{event}};
  }

 private:
  Listener* listener_;
  int rank_;
  std::uint64_t count_ = 0;
};

}  // namespace zerocore::detail
