#pragma once

#include <algorithm>
#include <cstdint>
#include <exception>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include <zerocore/engine/flow/repetition.hpp>
#include <zerocore/engine/flow/weight_flow.hpp>
#include <zerocore/engine/state/windows.hpp>

namespace zerocore::detail {

/// Fills a new optimizer's state from the model's initializer. One rank draws each piece, and sends it to those that
/// hold it: the shard's first replica, unless the manifest says otherwise.
class FirstValues {
 public:
  FirstValues(Context& context, Shards& shards, Windows& windows, const ModelHooks& hooks)
      : context_(context), shards_(shards), windows_(windows), hooks_(hooks) {}

  /// On all ranks.
  ZEROCORE_DETAIL_RARE void fill(WeightFlow& weights) {
    for (const Shard& shard : shards_) {
      const RankGroup& holders = *shard.chunk.holders;
      for (const ParamId param : shard.chunk.params) {
        for (int part = 0; part < holders.parts; ++part) {
          if (drawer_of_all(shard.chunk, part) == context_.peers.rank()) {
            for (int owner = 0; owner < shard.chunk.shards; ++owner) fill(shard, param, part, owner);
          } else if (shard.chunk.held() && part == holders.own_part()) {
            fill(shard, param, part, shard.chunk.own_shard());
          }
        }
      }
      weights.publish(shard);
    }
    context_.transfers.finish_all();
    context_.peers.together("initialize the model", [&] {
      if (failure_) std::rethrow_exception(failure_);
    });
    if (context_.peers.size() > 1) repetition_.require_none(hooks_);
  }

 private:
  /// The rank that draws all of a part's shards, if one does.
  [[nodiscard]] std::optional<int> drawer_of_all(const Chunk& chunk, int part) const {
    if (context_.manifest.initializes_on_rank_0()) return 0;
    if (context_.manifest.initializes_on_first_holders()) return chunk.rank_of(part, 0, 0);
    return std::nullopt;
  }

  void fill(const Shard& shard, ParamId param, int part, int owner) {
    const Chunk& chunk = shard.chunk;
    const Piece piece = context_.layout.piece(param, owner);
    const int drawer = drawer_of_all(chunk, part).value_or(chunk.rank_of(part, 0, owner));
    const bool held = chunk.held() && part == chunk.holders->own_part() && owner == chunk.own_shard();
    for (std::int64_t at = 0; at < piece.size; at += Windows::size) {
      values_->assign(to_size(std::min(Windows::size, piece.size - at)), 0);
      for (int moment = 0; held && moment < shard.format.moments; ++moment) {
        windows_.write(shard, {moment}, piece.in_shard + at, *values_);
      }
      const std::span<std::byte> bytes = std::as_writable_bytes(std::span(*values_));
      Exchange exchange;
      if (context_.peers.rank() == drawer) {
        interleaving(context_.manifest, param)
            .for_each_run(part, piece.in_param + at, std::ssize(*values_),
                          [&](std::int64_t offset, std::int64_t done, std::int64_t count) {
                            draw(param, offset, std::span(*values_).subspan(to_size(done), to_size(count)));
                          });
        for (int replica = 0; replica < chunk.replicas; ++replica) {
          const int holder = chunk.rank_of(part, replica, owner);
          if (holder != drawer) exchange.sends.push_back({holder, bytes.data(), std::ssize(bytes)});
        }
      } else {
        exchange.receives.push_back({drawer, bytes.data(), std::ssize(bytes)});
      }
      context_.peers.run(exchange, {values_}, {"initialize", context_.manifest.name(param)});
      if (held) windows_.start_from(shard, piece.in_shard + at, *values_);
    }
  }

  /// A failing initializer is asked no more, but its rank goes on to the end, so that no other is left waiting.
  void draw(ParamId param, std::int64_t offset, std::span<float> values) {
    if (failure_) return;
    try {
      hooks_.initialize(hooks_.model, param, offset, values);
    } catch (...) {
      failure_ = std::current_exception();
    }
    if (context_.peers.size() > 1) repetition_.note(param, offset, values);
    // It is no error, since a model may start from uninitialised memory and then be loaded.
    if (warned_ || find_non_finite(values, context_.manifest.spec(param).trainable) == values.size()) return;
    warn("the first values of " + in_quotes(context_.manifest.name(param)) +
         " are not all finite: load, import or write others before training");
    warned_ = true;
  }

  Context& context_;
  Shards& shards_;
  Windows& windows_;
  const ModelHooks& hooks_;
  std::shared_ptr<std::vector<float>> values_ = std::make_shared<std::vector<float>>();
  RepetitionCheck repetition_{context_};
  std::exception_ptr failure_;
  bool warned_ = false;
};

}  // namespace zerocore::detail
