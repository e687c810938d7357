#pragma once

namespace zerocore::detail {

template <class Signature>
class FunctionRef;

/// A parameter that takes any callable, which must outlive it. Unlike std::function it never allocates, and each lambda
/// costs the compiler one small function.
template <class Result, class... Arguments>
class FunctionRef<Result(Arguments...)> {
 public:
  FunctionRef() = default;
  template <class Callable>
  FunctionRef(const Callable& callable) : callable_(&callable), call_(call<Callable>) {}

  explicit operator bool() const { return call_ != nullptr; }
  Result operator()(Arguments... arguments) const { return call_(callable_, static_cast<Arguments&&>(arguments)...); }

 private:
  template <class Callable>
  static Result call(const void* callable, Arguments... arguments) {
    return static_cast<Result>((*static_cast<const Callable*>(callable))(static_cast<Arguments&&>(arguments)...));
  }

  const void* callable_ = nullptr;
  Result (*call_)(const void*, Arguments...) = nullptr;
};

}  // namespace zerocore::detail
