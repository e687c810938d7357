#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include <zerocore/comm/nccl_session.hpp>
#include <zerocore/comm/transport.hpp>

namespace zerocore {

/// Ranks with one GPU each. Weights and gradients go through NCCL, on a stream beside the model's. The small messages
/// by which ranks agree go through a host communicator, such as MpiComm, that has the same ranks.
class NcclComm {
 public:
  struct Options {
    /// Sums fp32 gradients with NCCL's reduce-scatter, in place of an all-to-all and a local sum. NCCL then
    /// chooses the route and the order of the sum, and so its last bits.
    bool reduce_scatter = false;
  };

  /// A transfer in device memory is complete once it is queued. One in host memory is the host communicator's.
  class Transfer {
   public:
    [[nodiscard]] std::optional<int> awaited() {
      if (session_) session_->check();
      return on_host_ ? on_host_->awaited() : std::nullopt;
    }

    /// The ranks are out of step from here on, so transfers on the GPU might wait for ever. A transfer that only
    /// receives may just have been listening, and has left no rank waiting.
    bool cancel() {
      if (session_ && !only_receives_) session_->abort("NCCL was aborted after a failure among the ranks");
      return !on_host_ || on_host_->cancel();
    }

   private:
    friend NcclComm;

    std::shared_ptr<detail::NcclSession> session_;
    std::unique_ptr<detail::Transfer> on_host_;
    bool only_receives_ = false;
  };

  static constexpr bool moves_device_memory = true;

  /// Each optimizer that is given this creates an NCCL communicator of its own, on its device.
  template <class Host>
  requires(!std::same_as<Host, NcclComm> &&
           Communicator<Host>) explicit NcclComm(Host host, const Options& options = Options{false})
      : options_(options), copy_host_([host] { return detail::own_transport(host); }), host_(copy_host_()) {}

  /// Takes over `comm`, and destroys or aborts it with the last copy of this object. Create it with `blocking = 0`:
  /// a call that blocks inside NCCL cannot be timed out. It may still be initialising.
  template <Communicator Host>
  NcclComm(ncclComm_t comm, Host host, const Options& options = Options{false}) : NcclComm(std::move(host), options) {
    if (comm == nullptr) throw UsageError("NcclComm was given a null ncclComm_t");
    if (detail::nccl_state(comm) != ncclInProgress) require_same_ranks(detail::NcclIdentity::of(comm));
    session_ = detail::NcclSession::own(comm);
    adopted_ = true;
  }

  /// For one optimizer, whose host communicator is bound already.
  explicit NcclComm(const std::shared_ptr<detail::Transport>& host)
      : options_{}, copy_host_([host] { return host; }), host_(host) {}

  [[nodiscard]] int rank() const { return host_->rank(); }
  [[nodiscard]] int size() const { return host_->size(); }
  [[nodiscard]] bool sums() const { return options_.reduce_scatter; }

  void connect(const ConnectContext& context) {
    host_ = copy_host_();
    host_->connect(context);
    if (!context.network || (size() == 1 && !adopted_)) return;
    const int device = context.network->device;
    if (!adopted_) session_ = create_session(device, context.timeout);
    const detail::NcclIdentity identity = session_->identify(context.timeout);
    require_same_ranks(identity);
    if (size() == 1) return;
    if (identity.device != device) {
      detail::fail<UsageError>("the NCCL communicator is on GPU ", identity.device, ", but CudaDevice on GPU ", device);
    }
    stream_ = static_cast<cudaStream_t>(context.network->stream);
    session_->watch(device, context.timeout);
  }

  /// All communicators queue their work on one stream, in an order that the ranks have agreed, so they cannot deadlock.
  void split(std::span<const int> ranks) {
    if (stream_ == nullptr) throw UsageError("NcclComm is split only by an optimizer");
    groups_.push_back({session_->split(ranks, rank()), {ranks.begin(), ranks.end()}});
  }

  [[nodiscard]] Transfer start(const Exchange& exchange) {
    Transfer transfer;
    transfer.session_ = session_;
    if (exchange.memory == Memory::device) {
      if (stream_ == nullptr) throw UsageError("NcclComm moves device memory only for an optimizer");
      const int number = exchange.collective ? exchange.collective->group : exchange.group;
      const Group* const group = number == 0 ? nullptr : &groups_.at(detail::to_size(number - 1));
      session_->launch(stream_, group != nullptr ? group->comm : nullptr,
                       [&](ncclComm_t comm) { return call(exchange, comm, group); });
    } else {
      if (session_) session_->check();
      transfer.on_host_ = host_->start(exchange, {});
      transfer.only_receives_ = exchange.sends.empty();
    }
    return transfer;
  }

 private:
  struct Group {
    ncclComm_t comm;  ///< The session owns it.
    std::vector<int> ranks;

    [[nodiscard]] int position_of(int rank) const {
      return static_cast<int>(std::ranges::find(ranks, rank) - ranks.begin());
    }
  };

  void require_same_ranks(const detail::NcclIdentity& identity) const {
    if (identity.rank == rank() && identity.ranks == size()) return;
    detail::fail<UsageError>("this is rank ", identity.rank, " of ", identity.ranks,
                             " in the NCCL communicator, but rank ", rank(), " of ", size(),
                             " in the host's: they must have the same ranks");
  }

  std::shared_ptr<detail::NcclSession> create_session(int device, Seconds timeout) {
    const detail::OnDevice current(device);
    const auto id = std::make_shared<ncclUniqueId>();
    if (rank() == 0) detail::check_nccl(ncclGetUniqueId(id.get()), "creating an id");
    Exchange exchange;
    const auto message = [&](int peer) { return Message{peer, reinterpret_cast<std::byte*>(id.get()), sizeof(*id)}; };
    for (int peer = 1; rank() == 0 && peer < size(); ++peer) exchange.sends.push_back(message(peer));
    if (rank() != 0) exchange.receives.push_back(message(0));
    const auto sharing = host_->start(exchange, {id});
    if (std::optional<int> peer; !detail::poll_until(timeout, [&] { return !(peer = sharing->awaited()); })) {
      detail::fail<CommError>("rank ", rank(), " timed out after ", timeout.count(), " s, waiting for rank ",
                              peer.value_or(-1), " to construct its optimizer");
    }

    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclComm_t comm = nullptr;
    const ncclResult_t result = ncclCommInitRankConfig(&comm, size(), *id, rank(), &config);
    auto session = detail::NcclSession::own(comm);
    detail::check_nccl(result, "connecting the ranks, each of which needs a GPU of its own");
    return session;
  }

  [[nodiscard]] ncclResult_t call(const Exchange& exchange, ncclComm_t comm, const Group* group) const {
    using detail::to_size;
    if (const std::optional<Collective>& all = exchange.collective) {
      return all->kind == Collective::Kind::all_gather
                 ? ncclAllGather(all->share, all->whole, to_size(all->share_bytes), ncclUint8, comm, stream_)
                 : ncclReduceScatter(all->whole, all->share, to_size(all->share_bytes) / sizeof(float), ncclFloat32,
                                     ncclSum, comm, stream_);
    }
    for (const bool sending : {true, false}) {
      for (const auto& [other, data, bytes] : sending ? exchange.sends : exchange.receives) {
        const int peer = group != nullptr ? group->position_of(other) : other;
        const ncclResult_t result = sending ? ncclSend(data, to_size(bytes), ncclUint8, peer, comm, stream_)
                                            : ncclRecv(data, to_size(bytes), ncclUint8, peer, comm, stream_);
        if (result != ncclSuccess && result != ncclInProgress) return result;
      }
    }
    return ncclSuccess;
  }

  Options options_;
  bool adopted_ = false;
  cudaStream_t stream_ = nullptr;
  std::vector<Group> groups_;
  /// It outlives the host's side, through which the others learn of a parting.
  std::shared_ptr<detail::NcclSession> session_;
  std::function<std::shared_ptr<detail::Transport>()> copy_host_;
  std::shared_ptr<detail::Transport> host_;
};

static_assert(Communicator<NcclComm>);

}  // namespace zerocore
