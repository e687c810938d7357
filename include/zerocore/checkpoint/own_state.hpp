#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <zerocore/binding/arithmetic.hpp>
#include <zerocore/checkpoint/file.hpp>
#include <zerocore/checkpoint/parts.hpp>
#include <zerocore/core/core.hpp>
#include <zerocore/engine/ranks/peers.hpp>
#include <zerocore/engine/state/progress.hpp>
#include <zerocore/layout/layout.hpp>
#include <zerocore/update/update_rule.hpp>

// Which elements a rank writes to files, and how they pass between the engine and a file.

namespace zerocore::detail::checkpoint {

/// Calls `visit(rank, piece)` for each slice of one shard of a parameter's part, in order. The shard's replicas take
/// one each, so that every element is written once and every rank helps.
template <class Visit>
void for_each_slice(const Layout& layout, ParamId param, int part, int shard, const Visit& visit) {
  const Chunk& chunk = layout.chunk_of(param);
  for (Piece rest = layout.piece(param, shard); rest.size > 0;) {
    const std::int64_t replica = rest.in_shard / chunk.replica_slice();
    const std::int64_t size = std::min(rest.size, (replica + 1) * chunk.replica_slice() - rest.in_shard);
    visit(chunk.rank_of(part, static_cast<int>(replica), shard),
          Piece{param, rest.in_param, rest.in_chunk, rest.in_shard, size});
    rest = {param, rest.in_param + size, rest.in_chunk + size, rest.in_shard + size, rest.size - size};
  }
}

/// The same for all its shards.
template <class Visit>
void for_each_slice(const Layout& layout, ParamId param, int part, const Visit& visit) {
  for (int shard = 0; shard < layout.chunk_of(param).shards; ++shard) for_each_slice(layout, param, part, shard, visit);
}

inline std::string call_name(const char* function, const Path& path, const std::string& options = {}) {
  if (path.empty()) fail<UsageError>(function, " was given an empty path");
  return text(function, "(", path, options, ")");
}

/// On all ranks. Throws unless all of them see what they are to work on, or none does.
inline void require_shared(Peers& peers, const Path& path, bool seen) {
  const std::vector<char> all = peers.all_gather_one<char>(seen ? 1 : 0, {"look for its files"});
  const auto [blind, seeing] = std::pair(std::ranges::find(all, 0), std::ranges::find(all, 1));
  if (blind == all.end() || seeing == all.end()) return;
  fail<CheckpointError>("rank ", seeing - all.begin(), " can see ", path, ", but rank ", blind - all.begin(),
                        " cannot: it must be on a shared file system that all ranks can see");
}

inline void require_shared(Peers& peers, const Path& path) {
  require_shared(peers, path, identity_of(path).has_value());
}

/// For a message. A master needs no name.
inline std::string_view field_name(const Core& core, ParamId param, StateField field) {
  if (field.is_master()) return {};
  if (field.is_working()) return "the working weights";
  return field.is_average() ? "the average" : core.moments(core.layout().chunk_of(param))[to_size(field.moment)].name;
}

/// Describes the first of a window's values that no state may have. It is empty if there is none.
inline std::string describe_non_finite(const ParamSpec& spec, std::int64_t first, std::span<const float> values,
                                       std::string_view field = {}) {
  const std::size_t bad = find_non_finite(values, spec.trainable);
  if (bad == values.size()) return {};
  return text("element ", to_size(first) + bad, " of ", field, field.empty() ? "" : " of ", in_quotes(spec.name),
              " is ", values[bad]);
}

inline void require_finite(const ParamSpec& spec, std::int64_t first, std::span<const float> values,
                           std::string_view field = {}) {
  const std::string bad = describe_non_finite(spec, first, values, field);
  if (!bad.empty()) throw CheckpointError(bad + ", so nothing was changed. To go ahead anyway, set allow_non_finite");
}

/// Moves one rank's state through a buffer that stays in the processor's cache.
class OwnState {
 public:
  explicit OwnState(Core& core) : core_(core), layout_(core.layout()) {}

  /// What this rank holds of a parameter, and so must read from files.
  [[nodiscard]] Piece held(ParamId param) const { return layout_.own_piece(param); }
  [[nodiscard]] int part(ParamId param) const { return layout_.chunk_of(param).holders->own_part(); }

  /// What it writes to files.
  [[nodiscard]] Piece written(ParamId param) const {
    Piece own{param};
    for_each_slice(layout_, param, part(param), layout_.chunk_of(param).own_shard(),
                   [&](std::int64_t rank, const Piece& slice) {
                     if (rank == core_.peers().rank()) own = slice;
                   });
    return own;
  }

  /// Calls `visit(offset in the parameter, buffer)` for each window of a piece.
  template <class Visit>
  void for_each_window(const Piece& piece, const Visit& visit) {
    buffer_.resize(std::max(buffer_.size(), to_size(std::min(window, piece.size))));
    for (std::int64_t at = 0; at < piece.size; at += window) {
      visit(piece.in_param + at, std::span(buffer_).first(to_size(std::min(window, piece.size - at))));
    }
  }

  void read_window(const Piece& piece, StateField field, std::int64_t first, std::span<float> values) {
    core_.read_state(piece, field, first, values);
  }

  /// The masters of any stretch of a slice. They are valid until the next call.
  std::span<float> read_within(const Piece& slice, const Piece& stretch) {
    const std::int64_t skipped = stretch.in_param % element_alignment;
    const std::int64_t first = stretch.in_param - skipped;
    stretch_.resize(
        to_size(std::min(round_up(skipped + stretch.size, element_alignment), slice.in_param + slice.size - first)));
    read_window(slice, {}, first, stretch_);
    return std::span(stretch_).subspan(to_size(skipped), to_size(stretch.size));
  }

  /// As `for_each_window`, with the windows holding the field's values.
  template <class Take>
  void read(const Piece& piece, StateField field, const Take& take) {
    for_each_window(piece, [&](std::int64_t first, std::span<float> values) {
      read_window(piece, field, first, values);
      take(first, values);
    });
  }

  /// The same, with what `fill` puts in the windows becoming the field's values. Only for use in Core::replace.
  template <class Fill>
  void write(const Piece& piece, StateField field, const Fill& fill) {
    for_each_window(piece, [&](std::int64_t first, std::span<float> values) {
      fill(first, values);
      core_.write_state(piece, field, first, values);
    });
  }

  /// The same for masters that have no history. See Windows::start_from.
  template <class Fill>
  void start_from(const Piece& piece, const Fill& fill) {
    for_each_window(piece, [&](std::int64_t first, std::span<float> values) {
      fill(first, values);
      core_.start_from(piece, first, values);
    });
  }

 private:
  static constexpr std::int64_t window = 1 << 16;

  Core& core_;
  const Layout& layout_;
  std::vector<float> buffer_;
  std::vector<float> stretch_;
};

}  // namespace zerocore::detail::checkpoint
