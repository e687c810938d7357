#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include <zerocore/engine/context.hpp>
#include <zerocore/layout/matrix_schedule.hpp>

namespace zerocore::detail {

/// The one value for each row of each matrix that a rule such as NorMuon keeps. It stays with the rank that transforms
/// the matrix, where the model computes.
class RowMoments {
 public:
  ZEROCORE_DETAIL_RARE RowMoments(Context& context, const MatrixSchedules& schedules) : context_(context) {
    std::int64_t most = 0;
    for (const MatrixSchedule& schedule : schedules.each) {
      for (const Wave& wave : schedule.waves()) {
        for (const Bundle& bundle : wave.bundles) {
          if (bundle.moment_rows == 0) continue;
          runs_.resize(context.manifest.parameter_count());
          const int rank = schedule.holders().ranks[to_size(bundle.owner)];
          runs_[bundle.param.index()].push_back({rank, bundle.first_row, bundle.moment_rows, bundle.in_moments});
          if (rank == context.peers.rank()) most = std::max(most, bundle.moment_rows);
        }
      }
    }
    constexpr const char* purpose = "the update rule's moments of rows";
    values_ = context.allocator.allocate(context.streams.device_memory(), MemoryKind::moments,
                                         schedules.needs.row_moments, purpose);
    staged_ = context.allocator.allocate(Memory::host, MemoryKind::buffers, most * each, purpose);
    context.streams.zero({values_}, values_->bytes, StreamRole::compute);
  }

  [[nodiscard]] Place at(std::int64_t index) const { return {values_, index * each}; }

  /// On all ranks. Only the first rank that holds the parameter gets a result, unless all are to.
  ZEROCORE_DETAIL_RARE std::vector<float> read(ParamId param, bool on_all_ranks) {
    const int rank = context_.peers.rank(), first = context_.layout.chunk_of(param).holders->ranks.front();
    const auto rows = std::make_shared<std::vector<float>>(to_size(count_matrix_rows(context_.manifest.spec(param))));
    const auto message = [&](int peer, std::int64_t row, std::int64_t count) {
      return Message{peer, reinterpret_cast<std::byte*>(rows->data() + row), count * each};
    };
    Exchange collect, spread;
    for (const Run& run : runs_of(param)) {
      if (run.rank != rank && rank == first) collect.receives.push_back(message(run.rank, run.first, run.count));
      if (run.rank != rank) continue;
      context_.streams.copy({staged_}, at(run.index), run.count * each);
      context_.streams.order(StreamRole::host, *staged_);
      std::copy_n(reinterpret_cast<const float*>(staged_->data), run.count, rows->begin() + run.first);
      if (rank != first) collect.sends.push_back(message(first, run.first, run.count));
    }
    for (int peer = 0; on_all_ranks && !rows->empty() && peer < context_.peers.size(); ++peer) {
      if (rank == first && peer != first) spread.sends.push_back(message(peer, 0, std::ssize(*rows)));
      if (rank != first && peer == first) spread.receives.push_back(message(peer, 0, std::ssize(*rows)));
    }
    for (const Exchange& exchange : {collect, spread})
      context_.peers.run(exchange, {rows}, {"send its rows' moments of", context_.manifest.name(param)});
    return on_all_ranks || rank == first ? *rows : std::vector<float>();
  }

  /// Each rank takes its own from those of the whole parameter.
  ZEROCORE_DETAIL_RARE void write(ParamId param, std::span<const float> rows) {
    for (const Run& run : runs_of(param)) {
      if (run.rank != context_.peers.rank()) continue;
      context_.streams.order(StreamRole::host, *staged_);
      std::copy_n(rows.begin() + run.first, run.count, reinterpret_cast<float*>(staged_->data));
      context_.streams.copy(at(run.index), {staged_}, run.count * each);
    }
  }

 private:
  static constexpr std::int64_t each = sizeof(float);

  /// Rows of one parameter that one rank keeps.
  struct Run {
    int rank;
    std::int64_t first;
    std::int64_t count;
    std::int64_t index;  ///< Among that rank's.
  };

  [[nodiscard]] std::span<const Run> runs_of(ParamId param) const {
    return runs_.empty() ? std::span<const Run>() : runs_[param.index()];
  }

  Context& context_;
  std::vector<std::vector<Run>> runs_;  ///< For each parameter.
  Buffer values_;
  Buffer staged_;
};

}  // namespace zerocore::detail
