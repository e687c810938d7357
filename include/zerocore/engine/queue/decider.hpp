// Decides queued steps, in two host functions of the compute stream with an all-gather between them. So the policies
// are the same host code as in an ordinary step, and give the same bits, yet the caller's thread never waits.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <deque>
#include <limits>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <zerocore/binding/stream_control.hpp>
#include <zerocore/engine/queue/queued_report.hpp>
#include <zerocore/engine/queue/step_program.hpp>

namespace zerocore::detail {

/// One queued step, with all that the caller may change before it is decided.
struct Ticket {
  std::uint64_t number;  ///< Among this optimizer's queued steps, from 1. It is the same on all ranks.
  std::shared_ptr<StepProgram> program;
  std::shared_ptr<QueuedReport> report;
  double gradient_factor;
  std::uint64_t settings_hash;
  std::vector<double> limits;
  StepProgram::RuleSettings settings;
};

/// What queued steps have found, and an ordinary step would have thrown.
struct Trouble {
  struct Stall {
    StepRecord step;
    bool has_nan;
  };

  std::uint64_t since = 0;  ///< The number of the first such step.
  std::string refusal{};    ///< Perhaps only on the rank whose policy threw.
  std::optional<Stall> stall{};
};

class Decider {
 public:
  ZEROCORE_DETAIL_RARE Decider(Engine& engine, StreamControl& control)
      : e_(engine),
        control_(control),
        ranks_(e_.context.peers.size()),
        slot_bytes_(slot_bytes(e_.context.manifest)),
        on_host_(allocate(Memory::host, (ranks_ + 1) * slot_bytes_)),
        on_device_(allocate(Memory::device, ranks_ > 1 ? ranks_ * slot_bytes_ : 0)) {}
  Decider(const Decider&) = delete;
  Decider& operator=(const Decider&) = delete;

  /// A stream that is stuck may yet call its functions.
  ~Decider() {
    const auto held = lock();
    mailbox_->owner = nullptr;
    Owners pending{mailbox_};
    if (!undecided_.empty()) keep_for_ever(pending);
  }

  /// What each rank sends: a Tally, and a bit for each parameter that is to blame.
  static std::int64_t slot_bytes(const Manifest& manifest) {
    return round_up(static_cast<std::int64_t>(sizeof(Tally) + 8 * BitSet::words_for(manifest.parameter_count())), 16);
  }

  /// While steps are queued, hold it to use the policies, the Progress or the members below. Never call the device
  /// meanwhile, which could wait for a function that waits for this.
  [[nodiscard]] std::unique_lock<std::mutex> lock() const { return std::unique_lock(mailbox_->mutex); }

  std::optional<Trouble> trouble;
  [[nodiscard]] std::int64_t undecided() const { return std::ssize(undecided_); }
  /// The scale of the next step to be decided, in memory that kernels can read.
  [[nodiscard]] float& loss_scale() const { return *reinterpret_cast<float*>(slot(ranks_)); }
  /// Each decision takes the oldest ticket.
  void add(Ticket ticket) { undecided_.push_back(std::move(ticket)); }

  /// Queues one decision, after all the work on gradient sums.
  ZEROCORE_DETAIL_RARE void enqueue() {
    if (ranks_ == 1) return in_stream<&Decider::tally_and_decide>();
    in_stream<&Decider::tally>();
    Streams& streams = e_.context.streams;
    const int rank = e_.context.peers.rank();
    std::byte* const own = on_device_->data + rank * slot_bytes_;
    Exchange exchange{.memory = Memory::device,
                      .collective = {{Collective::Kind::all_gather, on_device_->data, own, slot_bytes_, 0, ranks_}}};
    for (int peer = 0; peer < ranks_; ++peer) {
      if (peer == rank) continue;
      exchange.sends.push_back({peer, own, slot_bytes_});
      exchange.receives.push_back({peer, on_device_->data + peer * slot_bytes_, slot_bytes_});
    }
    streams.copy({on_device_, rank * slot_bytes_}, {on_host_, rank * slot_bytes_}, slot_bytes_);
    streams.submit(StreamRole::network, {on_device_.get()},
                   [&](Launch) { e_.context.peers.run(exchange, {on_device_}, GradientSummary::awaiting); });
    streams.copy({on_host_}, {on_device_}, ranks_ * slot_bytes_);
    in_stream<&Decider::decide>();
  }

 private:
  struct Mailbox {
    explicit Mailbox(Decider* decider) : owner(decider) {}

    std::mutex mutex;
    Decider* owner;
  };

  struct Tally {
    /// An aborted transfer ends as if it had succeeded, and leaves an earlier step's number here.
    std::uint64_t number = 0;
    std::uint64_t settings_hash = 0;
    GradientTotals totals{};  ///< `discarded` says that this rank has found trouble.
  };

  [[nodiscard]] Buffer allocate(Memory memory, std::int64_t bytes) const {
    Buffer buffer = e_.context.allocator.allocate(memory, MemoryKind::buffers, bytes, "deciding steps");
    e_.context.streams.zero({buffer}, bytes, StreamRole::network);
    return buffer;
  }

  [[nodiscard]] std::byte* slot(int rank) const { return on_host_->data + rank * slot_bytes_; }
  [[nodiscard]] const Tally& tally_of(int rank) const { return *reinterpret_cast<const Tally*>(slot(rank)); }

  template <void (Decider::*Work)()>
  void in_stream() {
    const auto call = [](void* address) noexcept {
      Mailbox& mailbox = *static_cast<Mailbox*>(address);
      const std::scoped_lock held(mailbox.mutex);
      if (mailbox.owner != nullptr) (mailbox.owner->*Work)();
    };
    e_.context.streams.submit(StreamRole::compute, {&e_.sums.stats_allocation(), on_host_.get()},
                              [&](Launch) { control_.call_in_stream(call, mailbox_.get()); });
  }

  Trouble& note_trouble() { return trouble ? *trouble : trouble.emplace(Trouble{undecided_.front().number}); }

  void refuse(std::string reason) {
    if (note_trouble().refusal.empty()) trouble->refusal = std::move(reason);
  }

  [[nodiscard]] double unscale() const {
    return undecided_.front().gradient_factor / static_cast<double>(loss_scale());
  }

  void tally_and_decide() {
    tally();
    decide();
  }

  void tally() {
    const Ticket& ticket = undecided_.front();
    Tally own{ticket.number, mix_bits(ticket.settings_hash + bit_cast<std::uint32_t>(loss_scale()))};
    BitSet overflowing(e_.context.manifest.parameter_count()), too_large = overflowing;
    own.totals.discarded = e_.sums.non_finite_flag() != 0;
    try {
      ticket.program->prepare(ticket.settings);
      ticket.program->for_each_measured(unscale(), ticket.limits, [&](const MeasuredPiece& measured) {
        own.totals.add(*e_.context.policies.norm, measured);
        if (measured.overflows()) overflowing.insert(measured.piece.param.index());
        if (measured.excess() > 1) too_large.insert(measured.piece.param.index());
      });
    } catch (...) {
      own.totals.discarded = true;
      refuse(text("an earlier step was discarded, because a policy threw: ", current_error()));
    }
    const BitSet::Words blamed = (own.totals.non_finite ? overflowing : too_large).words();
    std::byte* const to = slot(e_.context.peers.rank());
    std::memcpy(to, &own, sizeof(Tally));
    std::ranges::copy(std::as_bytes(blamed), to + sizeof(Tally));
  }

  void decide() {
    const Ticket& ticket = undecided_.front();
    StepRecord& record = ticket.report->record;
    record.loss_scale = loss_scale();
    for (int rank = 0; rank < ranks_; ++rank) has_failed_ |= tally_of(rank).number != ticket.number;
    ticket.report->failure = has_failed_ ? "a transfer was aborted before this step, which was not applied: another "
                                           "rank or its GPU has failed or stalled, or the network has"
                                         : "";
    std::optional<double> factor;
    try {
      if (!has_failed_) factor = judge(record, ticket.program->present());
    } catch (...) {
      record.outcome = StepOutcome::discarded;
      refuse(text("an earlier step was discarded, because a policy threw: ", current_error()));
    }
    if (record.outcome == StepOutcome::discarded) {
      record = {record.manifest, record.loss_scale};
      note_trouble();
    }
    ticket.program->publish(factor);
    undecided_.pop_front();
  }

  /// Gives the factor that unscales and clips, if the step is to be applied.
  std::optional<double> judge(StepRecord& record, const BitSet& present) {
    const AnyNorm& norm = *e_.context.policies.norm;
    GradientTotals totals;
    for (int rank = 0; rank < ranks_; ++rank) {
      totals.merge(norm, tally_of(rank).totals);
      if (tally_of(rank).settings_hash == tally_of(0).settings_hash) continue;
      totals.discarded = true;
      refuse(text("an earlier step was discarded, because rank ", rank, " had other settings than rank 0, ",
                  "or another loss scale or graph. Make each change on all ranks"));
    }
    if (totals.discarded) return std::nullopt;

    record.grad_norm = totals.non_finite ? 0 : norm.finish(totals.partial_norm);
    const double clip = clip_for(e_.context.settings, record.grad_norm), factor = unscale() * clip;
    const bool applied = !totals.non_finite && !(totals.excess * clip > 1);
    count_step(*e_.context.policies.scaler, e_.progress, totals, applied, present);
    loss_scale() = e_.context.policies.scaler->scale();
    record.outcome = applied ? StepOutcome::applied : StepOutcome::overflowed;
    if (applied) return factor;

    record.grad_norm = std::numeric_limits<double>::infinity();
    record.too_large = !totals.non_finite;
    BitSet blamed(e_.context.manifest.parameter_count());
    for (int rank = 0; rank < ranks_; ++rank) {
      const GradientTotals& own = tally_of(rank).totals;
      if (totals.non_finite ? own.non_finite : own.excess * clip > 1)
        blamed.merge({reinterpret_cast<const std::uint64_t*>(slot(rank) + sizeof(Tally)), blamed.words().size()});
    }
    record.non_finite = blamed.list<ParamId>();
    if (e_.progress.futile_skips >= e_.context.settings.skip_limit) note_trouble().stall = {record, totals.has_nan};
    return std::nullopt;
  }

  Engine& e_;
  StreamControl& control_;
  int ranks_;
  std::int64_t slot_bytes_;
  Buffer on_host_;  ///< A slot for each rank, and then the loss scale.
  Buffer on_device_;
  std::shared_ptr<Mailbox> mailbox_ = std::make_shared<Mailbox>(this);
  std::deque<Ticket> undecided_;
  bool has_failed_ = false;
};

}  // namespace zerocore::detail
