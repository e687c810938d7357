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
    const Division& division = shard.among_shards;
    const auto part = [&](const Piece& piece) {
      return std::span(*values).subspan(to_size(piece.in_param), to_size(piece.size));
    };
    const Piece own = context_.layout.piece(param, division.own());
    windows_.read(shard, {}, own.in_shard, part(own));
    Exchange exchange;
    for (int member = 0; member < division.members(); ++member) {
      if (member == division.own()) continue;
      add_message(exchange.sends, division.rank_of(member), part(own));
      add_message(exchange.receives, division.rank_of(member), part(context_.layout.piece(param, member)));
    }
    context_.peers.run(exchange, {values}, {"send its part of", context_.manifest.name(param)});
  }

  ZEROCORE_DETAIL_RARE void write(ParamId param, std::span<const float> values) {
    const Shard& shard = shards_[context_.layout.locate(param).chunk];
    const Piece own = context_.layout.piece(param, shard.among_shards.own());
    weights_.forget();
    windows_.write(shard, {}, own.in_shard, values.subspan(to_size(own.in_param), to_size(own.size)));
    weights_.publish(shard);
    context_.transfers.finish_all();
  }

 private:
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
