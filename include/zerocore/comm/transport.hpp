#pragma once

#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include <zerocore/comm/communicator.hpp>
#include <zerocore/text.hpp>

namespace zerocore::detail {

/// Owners of the memory that a transfer reads and writes.
using Owners = std::vector<std::shared_ptr<void>>;

/// For memory that a failed transfer may yet write to: it is never freed.
ZEROCORE_DETAIL_CORE void keep_for_ever(Owners& owners);

/// An exchange in flight. Destroying it gives up what has not completed.
class Transfer {
 public:
  virtual ~Transfer() = default;
  virtual std::optional<int> awaited() = 0;
  /// Gives up now, and says whether its buffers are safe to free.
  virtual bool cancel() = 0;
};

/// A Communicator, as the engine sees it.
class Transport {
 public:
  virtual ~Transport() = default;
  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;
  [[nodiscard]] virtual bool sums() const { return false; }
  [[nodiscard]] virtual bool splits() const { return false; }
  virtual void split(std::span<const int>) {}
  [[nodiscard]] virtual bool progresses_in_background() const = 0;
  virtual void connect(const ConnectContext&) {}
  virtual std::unique_ptr<Transfer> start(const Exchange& exchange, Owners owners) = 0;
};

template <class C>
class BoundTransport final : public Transport {
 public:
  explicit BoundTransport(C& comm) : comm_(comm) {}

  [[nodiscard]] int rank() const override { return comm_.rank(); }
  [[nodiscard]] int size() const override { return comm_.size(); }

  [[nodiscard]] bool sums() const override {
    if constexpr (requires { comm_.sums(); }) return comm_.sums();
    return false;
  }

  [[nodiscard]] bool splits() const override { return can_split; }

  void split([[maybe_unused]] std::span<const int> ranks) override {
    if constexpr (can_split) comm_.split(ranks);
  }

  [[nodiscard]] bool progresses_in_background() const override {
    if constexpr (requires { comm_.progresses_in_background(); }) return comm_.progresses_in_background();
    return true;
  }

  void connect([[maybe_unused]] const ConnectContext& context) override {
    if constexpr (requires { comm_.connect(context); }) comm_.connect(context);
  }

  std::unique_ptr<Transfer> start(const Exchange& exchange, Owners owners) override {
    try {
      return std::make_unique<Started>(comm_, exchange, owners);
    } catch (...) {
      // Some of its messages may have started, and there is no transfer to cancel. On a device, freeing waits for them.
      if (exchange.memory == Memory::host) keep_for_ever(owners);
      throw;
    }
  }

 private:
  static constexpr bool can_split = requires(C & comm, std::span<const int> ranks) { comm.split(ranks); };

  class Started final : public Transfer {
   public:
    Started(C& comm, const Exchange& exchange, Owners& owners) : transfer_(comm.start(exchange)) {
      owners_.swap(owners);
    }
    Started(const Started&) = delete;
    Started& operator=(const Started&) = delete;

    ~Started() override {
      if (!cancel()) keep_for_ever(owners_);
    }

    bool cancel() override {
      if (!complete_ && !safe_) safe_ = transfer_.cancel();
      return safe_.value_or(true);
    }

    std::optional<int> awaited() override {
      const std::optional<int> peer = complete_ ? std::nullopt : transfer_.awaited();
      complete_ = !peer;
      return peer;
    }

   private:
    Owners owners_;
    decltype(std::declval<C&>().start(std::declval<const Exchange&>())) transfer_;
    bool complete_ = false;
    std::optional<bool> safe_;  ///< Once it is cancelled.
  };

  C& comm_;
};

/// A transport that owns its communicator.
template <class C>
std::shared_ptr<Transport> own_transport(C comm) {
  struct Owner {
    explicit Owner(C given) : comm(std::move(given)) {}

    C comm;
    BoundTransport<C> transport{comm};
  };
  const auto owner = std::make_shared<Owner>(std::move(comm));
  return {owner, &owner->transport};
}

}  // namespace zerocore::detail

#if defined(ZEROCORE_DETAIL_DEFINES_CORE)
#include <zerocore/comm/transport.ipp>
#endif
