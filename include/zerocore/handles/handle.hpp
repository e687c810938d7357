#pragma once

#include <memory>
#include <string_view>
#include <utility>

#include <zerocore/engine/interfaces/handle_calls.hpp>

namespace zerocore::detail {

namespace handles {  // with no functions, so that argument-dependent lookup brings none into a user's calls

/// What all handles share: they move but do not copy, and end exactly once, by `Derived::drop` if by nothing else.
template <class Derived>
class Handle {
 public:
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;

 protected:
  explicit Handle(std::shared_ptr<HandleCalls> engine) : engine_(std::move(engine)) {}
  Handle(Handle&&) noexcept = default;
  ~Handle() = default;

  Handle& operator=(Handle&& other) noexcept {
    if (this != &other) end();
    std::swap(engine_, other.engine_);
    return *this;
  }

  /// Derived's destructor calls it, while its members still live.
  void end() noexcept {
    if (!engine_) return;
    {
      const ThreadGate::Call inside(engine_->gate(), {});
      static_cast<Derived&>(*this).drop(*engine_);
    }
    engine_.reset();
  }

  /// Ends the handle in good order.
  void detach() { engine_.reset(); }

  [[nodiscard]] const std::shared_ptr<HandleCalls>& engine(std::string_view call) const {
    if (!engine_)
      throw UsageError(text(call, " was called on a handle that has ended, or was moved from: take a new one"));
    return engine_;
  }

 private:
  std::shared_ptr<HandleCalls> engine_;
};

}  // namespace handles

using handles::Handle;

}  // namespace zerocore::detail
