#pragma once

#include <algorithm>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include <zerocore/engine/flow/weight_flow.hpp>
#include <zerocore/engine/state/windows.hpp>

namespace zerocore::detail {

using Initializer = std::function<void(ParamId, std::int64_t, std::span<float>)>;

/// Sets and gets whole parameters, across the ranks. All ranks make each call together, at a meeting.
class Masters {
 public:
  Masters(Context& context, Shards& shards, Windows& windows, WeightFlow& weights)
      : context_(context), shards_(shards), windows_(windows), weights_(weights) {}

  /// A failing initializer is asked no more, but its rank goes on to the end, so that no other is left waiting.
  ZEROCORE_DETAIL_RARE void initialize(const Initializer& initializer) {
    std::exception_ptr failure;
    const auto fill = [&](ParamId param, std::int64_t offset, std::span<float> out) {
      try {
        if (!failure) initializer(param, offset, out);
      } catch (...) {
        failure = std::current_exception();
      }
    };
    const auto values = std::make_shared<std::vector<float>>();
    for (std::size_t chunk = 0; chunk < shards_.size(); ++chunk) {
      for (const Piece& piece : shards_[chunk].pieces) initialize(shards_[chunk], piece, fill, values);
      weights_.publish(shards_[chunk]);
    }
    context_.transfers.finish_all();
    context_.peers.together("initialize the model", [&] {
      if (failure) std::rethrow_exception(failure);
    });
  }

  ZEROCORE_DETAIL_RARE void read(ParamId param, const std::shared_ptr<std::vector<float>>& values) {
    const Shard& shard = shards_[context_.layout.locate(param).chunk];
    const Piece own = context_.layout.piece(param, shard.among_shards.own());
    windows_.read(shard, {}, own.in_shard, std::span(*values).subspan(to_size(own.in_param), to_size(own.size)));
    context_.peers.run(gather_pieces(shard, param, reinterpret_cast<std::byte*>(values->data()), sizeof(float)),
                       {values}, {"send its part of", context_.manifest.name(param)});
  }

  ZEROCORE_DETAIL_RARE void write(ParamId param, std::span<const float> values) {
    const Shard& shard = shards_[context_.layout.locate(param).chunk];
    const Piece own = context_.layout.piece(param, shard.among_shards.own());
    weights_.forget();
    windows_.write(shard, {}, own.in_shard, values.subspan(to_size(own.in_param), to_size(own.size)));
    if (shard.chunk.weights_resident()) publish(shard, own);
  }

 private:
  /// Fills in the other ranks' pieces of a parameter that starts at `whole`, and sends them this rank's.
  ZEROCORE_DETAIL_RARE Exchange gather_pieces(const Shard& shard, ParamId param, std::byte* whole,
                                              std::int64_t element_bytes) const {
    const Division& division = shard.among_shards;
    const auto add = [&](std::vector<Message>& messages, int peer, int owner) {
      const Piece piece = context_.layout.piece(param, owner);
      if (piece.size == 0) return;
      messages.push_back({division.rank_of(peer), whole + piece.in_param * element_bytes, piece.size * element_bytes});
    };
    Exchange exchange;
    for (int member = 0; member < division.members(); ++member) {
      if (member == division.own()) continue;
      add(exchange.sends, member, division.own());
      add(exchange.receives, member, member);
    }
    return exchange;
  }

  /// Only the one parameter travels: spreading its chunk would make writing all of a chunk's parameters quadratic.
  ZEROCORE_DETAIL_RARE void publish(const Shard& shard, const Piece& own) {
    const std::int64_t bytes = shard.weight_bytes();
    if (shard.home.weights->bytes > 0) {
      context_.copy(shard.chunk, {shard.whole, own.in_chunk * bytes}, {shard.home.weights, own.in_shard * bytes},
                    own.size * bytes);
    }
    if (shard.chunk.shards == 1) return;
    std::byte* const whole = shard.whole->data + context_.layout.locate(own.param).offset * bytes;
    context_.transfers.start({Activity::gather, context_.unit_name(shard.chunk),
                              gather_pieces(shard, own.param, whole, bytes), nullptr, shard.whole});
    context_.transfers.finish_all();
  }

  static void add_message(std::vector<Message>& messages, int peer, std::span<float> values) {
    const std::span<std::byte> bytes = std::as_writable_bytes(values);
    if (!bytes.empty()) messages.push_back({peer, bytes.data(), std::ssize(bytes)});
  }

  /// The first replica of a shard draws its values, and sends them to the others.
  ZEROCORE_DETAIL_RARE void initialize(const Shard& shard, const Piece& piece, const Initializer& fill,
                                       const std::shared_ptr<std::vector<float>>& values) {
    const Division& replicas = shard.among_replicas;
    for (std::int64_t at = 0; at < piece.size; at += Windows::size) {
      values->assign(to_size(std::min(Windows::size, piece.size - at)), 0);
      for (int moment = 0; moment < shard.format.moments; ++moment) {
        windows_.write(shard, {moment}, piece.in_shard + at, *values);
      }
      Exchange exchange;
      if (replicas.own() == 0) {
        fill(piece.param, piece.in_param + at, *values);
        for (int member = 1; member < replicas.members(); ++member) {
          add_message(exchange.sends, replicas.rank_of(member), *values);
        }
      } else {
        add_message(exchange.receives, replicas.rank_of(0), *values);
      }
      context_.peers.run(exchange, {values}, {"initialize", context_.manifest.name(piece.param)});
      windows_.write(shard, {}, piece.in_shard + at, *values);
    }
  }

  Context& context_;
  Shards& shards_;
  Windows& windows_;
  WeightFlow& weights_;
};

}  // namespace zerocore::detail
