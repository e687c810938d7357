#pragma once

#include <memory>
#include <string_view>
#include <utility>

#include <zerocore/core/core.hpp>

namespace zerocore::detail {

namespace handles {  // with no functions, so that argument-dependent lookup brings none into a user's calls

/// What all handles share: they move but do not copy, and end exactly once, by `Derived::drop` if by nothing else.
template <class Derived>
class Handle {
 public:
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;

 protected:
  explicit Handle(std::shared_ptr<Core> core) : core_(std::move(core)) {}
  Handle(Handle&&) noexcept = default;
  ~Handle() = default;

  Handle& operator=(Handle&& other) noexcept {
    if (this != &other) end();
    std::swap(core_, other.core_);
    return *this;
  }

  /// Derived's destructor calls it, while its members still live.
  void end() noexcept {
    if (!core_) return;
    {
      const ThreadGate::Call inside(core_->gate(), {});
      static_cast<Derived&>(*this).drop(*core_);
    }
    core_.reset();
  }

  /// Ends the handle in good order.
  void detach() { core_.reset(); }

  [[nodiscard]] const std::shared_ptr<Core>& core(std::string_view call) const {
    if (!core_) fail<UsageError>(call, " was called on a handle that has ended, or was moved from: take a new one");
    return core_;
  }

 private:
  std::shared_ptr<Core> core_;
};

}  // namespace handles

using handles::Handle;

}  // namespace zerocore::detail
