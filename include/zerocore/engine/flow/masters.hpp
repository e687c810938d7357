#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <zerocore/engine/flow/weight_flow.hpp>
#include <zerocore/engine/state/progress.hpp>
#include <zerocore/engine/state/windows.hpp>
#include <zerocore/function_ref.hpp>

namespace zerocore::detail {

/// Sets and gets whole parameters, across the ranks. All ranks make each call together, in a collective call.
class Masters {
 public:
  using Values = std::shared_ptr<std::vector<float>>;

  Masters(Context& context, Shards& shards, Homes& homes, Windows& windows, WeightFlow& weights, Progress& progress)
      : context_(context), shards_(shards), homes_(homes), windows_(windows), weights_(weights), progress_(progress) {}

  ZEROCORE_DETAIL_RARE void read(ParamId param, const Values& values, StateField field = {}) {
    gather(param, values, [&](const Shard& shard, std::int64_t in_shard, std::span<float> own) {
      windows_.read(shard, field, in_shard, own);
    });
  }

  /// From a complete sum, which has this type.
  ZEROCORE_DETAIL_RARE void read_gradient(ParamId param, const Values& values, DataType type, double unscale) {
    gather(param, values, [&](const Shard& shard, std::int64_t in_shard, std::span<float> own) {
      windows_.read_sum(shard, type, in_shard, std::ssize(own), [&](std::int64_t at, std::span<const float> sums) {
        for (const float sum : sums)
          own[to_size(at++)] = static_cast<float>(double{sum} * unscale * shard.chunk.mean_factor);
      });
    });
  }

  /// The values must be finite, and the same on all ranks. `source` says where they come from.
  ZEROCORE_DETAIL_RARE void write(ParamId param, std::span<const float> values, const std::string& source,
                                  StateField field = {}) {
    require_same_and_finite(param, values, source);
    progress_.own_weights.insert(param.index());
    const Shard& shard = shards_.of(param);
    const Piece own = context_.layout.own_piece(param);
    weights_.forget();
    std::vector<float> held;
    for (std::int64_t at = 0; at < own.size; at += Windows::size) {
      held.resize(to_size(std::min(Windows::size, own.size - at)));
      interleaving(context_.manifest, param)
          .extract(shard.chunk.holders->own_part(), own.in_param + at, held, values.data());
      field.is_master() && progress_.steps[param.index()] == 0 ? windows_.start_from(shard, own.in_shard + at, held)
                                                               : windows_.write(shard, field, own.in_shard + at, held);
      if (field.is_master()) windows_.mend(shard, own.in_shard + at, held);
    }
    if (field.is_master() && shard.chunk.held() && shard.chunk.weights_resident()) publish(shard, own);
    homes_.require_sound();
  }

 private:
  ZEROCORE_DETAIL_RARE void require_same_and_finite(ParamId param, std::span<const float> values,
                                                    const std::string& source) {
    const std::size_t hash =
        std::hash<std::string_view>()({reinterpret_cast<const char*>(values.data()), values.size_bytes()});
    context_.peers.require_same(
        [&](Fingerprint& fingerprint) {
          fingerprint.add({"the values for ", source, " hash to ", text(hash)});
        },
        "Give the same values on all ranks");
    const std::size_t bad = find_non_finite(values, context_.manifest.spec(param).trainable);
    if (bad == values.size()) return;
    fail<UsageError>("element ", bad, " of the values for ", source, " is ", values[bad], ", but must be finite");
  }

  ZEROCORE_DETAIL_RARE void gather(ParamId param, const Values& values,
                                   FunctionRef<void(const Shard&, std::int64_t, std::span<float>)> read_own) {
    const Shard& shard = shards_.of(param);
    const Interleaving& cut = interleaving(context_.manifest, param);
    const std::int64_t size = context_.layout.size(param);
    const auto by_part = cut.run >= size ? values : std::make_shared<std::vector<float>>(values->size());
    const auto place = [&](int part, const Piece& piece) {
      return std::span(*by_part).subspan(to_size(part * size + piece.in_param), to_size(piece.size));
    };
    const Piece own = context_.layout.own_piece(param);
    if (own.size > 0) read_own(shard, own.in_shard, place(shard.chunk.holders->own_part(), own));
    context_.peers.run(to_all_ranks(shard.chunk, own, place), {by_part},
                       {"send its part of", context_.manifest.name(param)});
    homes_.require_sound();
    for (int part = 0; by_part != values && part < cut.parts; ++part)
      cut.insert(part, 0, place(part, {param, 0, 0, 0, size}), values->data());
  }

  /// Every rank gets a parameter from one replica of each shard: from its own, or else they take turns.
  template <class Find>
  Exchange to_all_ranks(const Chunk& chunk, const Piece& own, const Find& place) const {
    const RankGroup& holders = *chunk.holders;
    const int rank = context_.peers.rank();
    std::vector<int> replica_for(to_size(context_.peers.size()));
    for (int other = 0; other < context_.peers.size(); ++other) replica_for[to_size(other)] = other % chunk.replicas;
    for (int position = 0; position < std::ssize(holders.ranks); ++position)
      replica_for[to_size(holders.ranks[to_size(position)])] = position % holders.members() / chunk.shards;

    Exchange exchange;
    const auto add = [&](std::vector<Message>& messages, int peer, int part, const Piece& piece) {
      const std::span<std::byte> bytes = std::as_writable_bytes(place(part, piece));
      if (peer != rank && !bytes.empty()) messages.push_back({peer, bytes.data(), std::ssize(bytes)});
    };
    for (int part = 0; part < holders.parts; ++part) {
      for (int shard = 0; shard < chunk.shards; ++shard)
        add(exchange.receives, chunk.rank_of(part, replica_for[to_size(rank)], shard), part,
            context_.layout.piece(own.param, shard));
    }
    for (int other = 0; other < context_.peers.size(); ++other) {
      if (replica_for[to_size(other)] == chunk.own_replica()) add(exchange.sends, other, holders.own_part(), own);
    }
    return exchange;
  }

  /// Fills in the other ranks' pieces of a parameter that starts at `whole`, and sends them this rank's.
  ZEROCORE_DETAIL_RARE Exchange gather_pieces(const Shard& shard, ParamId param, std::byte* whole,
                                              std::int64_t element_bytes) const {
    const Partition& partition = shard.among_shards;
    const auto add = [&](std::vector<Message>& messages, int peer, int owner) {
      const Piece piece = context_.layout.piece(param, owner);
      if (piece.size == 0) return;
      messages.push_back({partition.rank_of(peer), whole + piece.in_param * element_bytes, piece.size * element_bytes});
    };
    Exchange exchange;
    for (int member = 0; member < partition.members(); ++member) {
      if (member == partition.own()) continue;
      add(exchange.sends, member, partition.own());
      add(exchange.receives, member, member);
    }
    return exchange;
  }

  /// Only the one parameter travels: spreading its chunk would make writing all of a chunk's parameters quadratic.
  ZEROCORE_DETAIL_RARE void publish(const Shard& shard, const Piece& own) {
    const std::int64_t bytes = shard.weight_bytes();
    homes_.upload_weights(shard, own.in_shard, own.in_shard + own.size);
    if (shard.chunk.shards == 1) return;
    std::byte* const whole = shard.whole->data + context_.layout.locate(own.param).offset * bytes;
    context_.transfers.start({Activity::gather, context_.unit_name(shard.chunk),
                              gather_pieces(shard, own.param, whole, bytes), nullptr, shard.whole});
    context_.transfers.finish_all();
  }

  Context& context_;
  Shards& shards_;
  Homes& homes_;
  Windows& windows_;
  WeightFlow& weights_;
  Progress& progress_;
};

}  // namespace zerocore::detail
