// Parameters that grew by some rows during training. Those rows have step counts of their own, or Adam would move them
// by several times its rate.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include <zerocore/engine/state/windows.hpp>
#include <zerocore/engine/step/updater.hpp>

namespace zerocore::detail {

/// Calls `see(begin, end, lag)` for each stretch of a piece that has one step count. Positions are in its parameter.
ZEROCORE_DETAIL_RARE inline void for_each_age(const Context& context, const Progress& progress, const Piece& piece,
                                              FunctionRef<void(std::int64_t, std::int64_t, std::int64_t)> see) {
  const Manifest& manifest = context.manifest;
  const int part = context.layout.chunk_of(piece.param).holders->own_part();
  const std::int64_t row_size = manifest.whole_size(piece.param) / manifest.spec(piece.param).shape.front();
  const std::int64_t end = piece.in_param + piece.size;
  std::int64_t begin = piece.in_param, lag = 0;
  for (const LateRows& rows : progress.late[piece.param.index()]) {
    const std::int64_t next =
        std::clamp(interleaving(manifest, piece.param).before(part, rows.first_row * row_size), begin, end);
    if (begin < next) see(begin, next, lag);
    begin = next;
    lag = rows.lag;
  }
  if (begin < end) see(begin, end, lag);
}

/// Phase::apply for a piece of such a parameter. Kernels write whole blocks, so a block in which the step count changes
/// is updated once for each count, from the same state, and the results are put together.
ZEROCORE_DETAIL_RARE inline void update_by_age(Context& context, Homes& homes, Windows& windows, Updater& updater,
                                               const Progress& progress, const Shard& shard, const Piece& piece) {
  const auto update = [&](const Piece& stretch, std::int64_t lag) {
    const UpdateTarget target{.chunk = shard.index, .pieces = {&stretch, 1}, .lag = lag};
    if (stretch.size > 0) updater.run(Phase::apply, {&target, 1});
  };
  const std::vector<StateField> fields = fields_in(shard.format);
  const auto copy = [&](const Piece& block, std::vector<float>& values, bool reading) {
    values.resize(fields.size() * to_size(block.size));
    for (std::size_t f = 0; f < fields.size(); ++f) {
      const std::span<float> field = std::span(values).subspan(f * to_size(block.size), to_size(block.size));
      reading ? windows.read(shard, fields[f], block.in_shard, field)
              : windows.write(shard, fields[f], block.in_shard, field);
    }
  };
  const auto update_mixed = [&](const Piece& block) {
    std::vector<float> before, after, merged;
    copy(block, before, true);
    merged = before;
    for_each_age(context, progress, block, [&](std::int64_t begin, std::int64_t end, std::int64_t lag) {
      copy(block, before, false);
      update(block, lag);
      copy(block, after, true);
      for (std::int64_t at = begin - block.in_param; at < std::ssize(merged); at += block.size)
        std::copy_n(after.begin() + at, end - begin, merged.begin() + at);
    });
    copy(block, merged, false);
    if (!shard.chunk.has_working_weights()) homes.upload_weights(shard, block.in_shard, block.in_shard + block.size);
  };

  std::int64_t done = piece.in_param;
  for_each_age(context, progress, piece, [&](std::int64_t, std::int64_t end, std::int64_t lag) {
    const std::int64_t aligned_end = end == piece.in_param + piece.size ? end : end - end % element_alignment;
    update(piece.within(done, aligned_end), lag);
    if (aligned_end < end && done < end) update_mixed(piece.within(aligned_end, aligned_end + element_alignment));
    done = round_up(end, element_alignment);
  });
}

}  // namespace zerocore::detail
