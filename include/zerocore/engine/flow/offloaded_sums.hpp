#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include <zerocore/engine/flow/host_norm.hpp>
#include <zerocore/engine/state/homes.hpp>

namespace zerocore::detail {

/// A gradient for the whole of an offloaded sum.
struct Contribution {
  enum class Action {
    copy,     ///< It becomes the sum, in its own type.
    convert,  ///< It becomes the sum, in the sum's type.
    add,
    widen_and_add,  ///< The sum is narrow so far. See SumState.
  };

  const Shard* shard;
  Place gradient;
  DataType type;
  Action action;
  Terms rounding{};                ///< Only its random bits count.
  GradientStats* stats = nullptr;  ///< Where the statistics of the new sum go, if anywhere. Not for a copy.
};

/// Works on the gradient sums that live on the host or the disk. Each gradient crosses the bus once, and the host adds
/// it later, when it needs the staging buffer again: the GPU then has other units' work in its stream meanwhile.
class OffloadedSums {
 public:
  OffloadedSums(Context& context, Shards& shards, Homes& homes) : context_(context), shards_(shards), homes_(homes) {}

  /// Its gradient is in the memory that the model computes in.
  void take(Contribution given) {
    const Shard& shard = *given.shard;
    const bool direct = given.action == Contribution::Action::copy && !shard.on_disk();
    if (direct || !context_.streams.accelerated()) return apply(given);
    const std::int64_t bytes = shard.chunk.sum_size() * bytes_of(given.type);
    while (used_ + bytes > shards_.gradient_staging()[slot_]->bytes) turn();
    const Place staged{shards_.gradient_staging()[slot_], std::exchange(used_, used_ + bytes)};
    context_.copy(shard.chunk, staged, given.gradient, bytes);
    given.gradient = staged;
    waiting_[slot_].push_back(std::move(given));
  }

  /// Brings every sum up to date.
  void finish() {
    for (std::size_t turns = 0; turns < waiting_.size(); ++turns) turn();
  }

  /// For a step that is dropped.
  void forget() {
    waiting_ = {};
    used_ = 0;
  }

  void copy_out(const Shard& shard, const Buffer& to) {
    finish();
    homes_.visit_sum(shard, Use::read, shard.format.sum_type, 0, shard.chunk.sum_size(),
                     [&](const Place& sum, std::int64_t first, std::int64_t count) {
                       context_.copy(shard.chunk, {to, first * shard.sum_bytes()}, sum, count * shard.sum_bytes());
                     });
  }

  void zero(const Shard& shard) {
    homes_.visit_sum(shard, Use::replace, shard.format.sum_type, 0, shard.chunk.sum_size(),
                     [&](const Place& sum, std::int64_t, std::int64_t count) {
                       context_.streams.zero(sum, count * shard.sum_bytes(), StreamRole::host);
                     });
  }

  /// `from` is laid out as the whole sum.
  void copy_in(const Shard& shard, const Place& from, DataType type, std::int64_t begin, std::int64_t end) {
    homes_.visit_sum(shard, Use::replace, type, begin, end,
                     [&](const Place& sum, std::int64_t first, std::int64_t count) {
                       context_.copy(shard.chunk, sum, from + first * bytes_of(type), count * bytes_of(type));
                     });
  }

  /// Of a sum that is one shard, which no other rank holds.
  void measure(const Shard& shard, DataType type, GradientStats* stats) {
    const std::int64_t size = shard.chunk.shard_size;
    const auto scope =
        context_.reporter.begin(Activity::add, context_.unit_name(shard.chunk), 0, size * bytes_of(type));
    HostNorm norm(context_, shard, type, stats);
    homes_.visit_sum(shard, Use::read, type, 0, size, [&](const Place& sum, std::int64_t first, std::int64_t count) {
      context_.streams.submit(StreamRole::host, {sum.buffer.get()},
                              [&](Launch launch) { norm.take(launch, sum.data(), first, count); });
    });
  }

 private:
  using Action = Contribution::Action;

  /// Goes on to the other slot, once its gradients have been added.
  void turn() {
    slot_ = 1 - slot_;
    used_ = 0;
    for (const Contribution& staged : std::exchange(waiting_[slot_], {})) apply(staged);
  }

  void apply(const Contribution& given) {
    const Shard& shard = *given.shard;
    const std::int64_t size = shard.chunk.sum_size();
    if (given.action == Action::copy) return copy_in(shard, given.gradient, given.type, 0, size);

    const bool keep = given.action != Action::convert;
    context_.streams.order(StreamRole::host, *given.gradient.buffer);
    const auto scope =
        context_.reporter.begin(Activity::add, context_.unit_name(shard.chunk), 0, size * traffic(given));
    HostNorm norm(context_, shard, shard.format.sum_type, given.stats);
    homes_.visit_sum(shard, keep ? Use::change : Use::replace, shard.format.sum_type, 0, size,
                     [&](const Place& sum, std::int64_t first, std::int64_t count) {
                       context_.streams.submit(StreamRole::host, {sum.buffer.get()}, [&](Launch launch) {
                         if (given.action == Action::widen_and_add) widen(launch, shard, sum.data(), count);
                         Terms terms = given.rounding;
                         terms.counter = counter_after(terms.counter, first);
                         add(launch, shard, sum.data(), given.gradient.data() + first * bytes_of(given.type),
                             given.type, count, keep, terms);
                         if (given.stats != nullptr) norm.take(launch, sum.data(), first, count);
                       });
                     });
  }

  /// The bytes that the host reads and writes for each element.
  static std::int64_t traffic(const Contribution& given) {
    const std::int64_t sum = given.shard->sum_bytes(), gradient = bytes_of(given.type);
    return gradient + (given.action == Action::convert ? sum : 2 * sum) +
           (given.action == Action::widen_and_add ? gradient + sum : 0) + (given.stats != nullptr ? sum : 0);
  }

  void add(Launch launch, const Shard& shard, std::byte* sum, const std::byte* gradient, DataType type,
           std::int64_t count, bool keep, Terms terms = {}) {
    terms.own = gradient;
    terms.own_position = 0;
    terms.count = 1;
    const Row all{0, count};
    context_.code(shard.chunk).on_host().sum(launch, sum, terms, type != shard.chunk.type, keep, {&all, 1}, nullptr);
  }

  /// In place. From the end down, a run's fp32 values cover only 16-bit ones that have been read.
  void widen(Launch launch, const Shard& shard, std::byte* sum, std::int64_t count) {
    for (std::int64_t end = count; end > element_alignment;) {
      const std::int64_t begin = round_up(end / 2, element_alignment);
      add(launch, shard, sum + 4 * begin, sum + 2 * begin, shard.chunk.type, end - begin, false);
      end = begin;
    }
    std::array<std::uint16_t, element_alignment> first{};
    std::memcpy(first.data(), sum, sizeof(first));
    add(launch, shard, sum, reinterpret_cast<const std::byte*>(first.data()), shard.chunk.type, element_alignment,
        false);
  }

  Context& context_;
  Shards& shards_;
  Homes& homes_;
  std::array<std::vector<Contribution>, 2> waiting_;  ///< For each slot of the staging.
  std::size_t slot_ = 0;
  std::int64_t used_ = 0;
};

}  // namespace zerocore::detail
