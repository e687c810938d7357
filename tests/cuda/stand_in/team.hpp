#pragma once

#include <ucontext.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>

namespace stand_in {

/// Neighbouring GPU threads that exchange values. Each runs on a stack of its own, up to its next exchange.
class Team {
 public:
  /// Calls `body(thread)` for the `size` threads from `first`. It must be a kernel's local variable: see `touch`.
  void run(int first, int size, const std::function<void(int)>& body) {
    running = this;
    first_ = first;
    body_ = &body;
    const auto count = static_cast<std::size_t>(size);
    for (std::size_t i = 0; i < count; ++i) {
      Member& member = members_.at(i);
      getcontext(&member.context);
      member.context.uc_stack = {.ss_sp = member.stack.data(), .ss_flags = 0, .ss_size = member.stack.size()};
      member.context.uc_link = &scheduler_;
      makecontext(&member.context, start, 0);
    }
    for (ended_ = 0; ended_ == 0; ++round_) {
      for (current_ = count; current_-- > 0;) swapcontext(&scheduler_, &members_[current_].context);
    }
    if (ended_ != count) __builtin_trap();  // some wait for an exchange that others have left out
    running = nullptr;
  }

  static int thread() { return running->first_ + static_cast<int>(running->current_); }

  static std::uint32_t swap(std::uint32_t value, int distance) {
    Team& team = *running;
    const std::size_t own = team.current_, slot = team.round_ % 2;
    team.members_[own].given[slot] = value;
    swapcontext(&team.members_[own].context, &team.scheduler_);
    return team.members_.at(own ^ static_cast<std::size_t>(distance)).given[slot];
  }

 private:
  struct Member {
    ucontext_t context;
    std::array<std::uint32_t, 2> given;
    alignas(16) std::array<std::byte, 32 << 10> stack;
  };

  static void start() {
    (*running->body_)(thread());
    ++running->ended_;
  }

  static inline Team* running = nullptr;  // kernels run one at a time

  std::array<Member, 32> members_;
  ucontext_t scheduler_;
  const std::function<void(int)>* body_ = nullptr;
  int first_ = 0;
  std::size_t current_ = 0, ended_ = 0, round_ = 0;
};

}  // namespace stand_in
