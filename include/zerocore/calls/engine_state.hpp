#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include <zerocore/calls/kept_weights.hpp>
#include <zerocore/engine/interfaces/state_access.hpp>

namespace zerocore::detail {

/// The engine, as checkpoints see it.
class EngineState final : public StateAccess {
 public:
  explicit EngineState(Engine& engine) : engine_(engine), context_(engine.context_) {}

  [[nodiscard]] const Manifest& manifest() const override { return context_.manifest; }
  [[nodiscard]] const Layout& layout() const override { return context_.layout; }
  [[nodiscard]] const Formats& formats() const override { return context_.formats; }
  [[nodiscard]] std::span<const Moment> moments(const Chunk& chunk) const override { return context_.moments(chunk); }
  [[nodiscard]] Composition& policies() const override { return context_.policies; }
  [[nodiscard]] Progress& progress() override { return engine_.progress_; }
  [[nodiscard]] Peers& peers() const override { return context_.peers; }
  [[nodiscard]] Seconds timeout() const override { return context_.settings.timeout; }
  [[nodiscard]] const std::string& partly_loaded_by() const override { return engine_.partly_loaded_by_; }

  [[nodiscard]] std::vector<ModelBuffer> model_buffers() const override {
    return context_.adapter.buffers ? context_.adapter.buffers() : std::vector<ModelBuffer>();
  }

  [[nodiscard]] OutOfMemory host_shortage(std::int64_t bytes, const std::string& purpose) const override {
    return context_.allocator.shortage(Memory::host, bytes, purpose);
  }

  ZEROCORE_DETAIL_RARE void collectively(const std::string& call, Purpose purpose, const Work& work) override {
    const Work whole = [&] {
      enter(call, purpose);
      work();
    };
    purpose == Purpose::restore ? engine_.run_even_if_partly_loaded(whole) : engine_.run(whole);
  }

  ZEROCORE_DETAIL_RARE void proceed(const Work& work) override { engine_.run(work); }
  ZEROCORE_DETAIL_RARE void changing_weights(const Work& work) override { KeptWeights(engine_).changing(work); }

  void read(const Piece& piece, StateField field, std::int64_t first, std::span<float> values) override {
    engine_.windows_.read(shard(piece), field, in_shard(piece, first), values);
  }

  void write(const Piece& piece, StateField field, std::int64_t first, std::span<float> values) override {
    engine_.windows_.write(shard(piece), field, in_shard(piece, first), values);
  }

  void start_from(const Piece& piece, std::int64_t first, std::span<float> values) override {
    engine_.windows_.start_from(shard(piece), in_shard(piece, first), values);
  }

  void require_sound(bool on_all_ranks) override {
    on_all_ranks ? engine_.homes_.require_sound() : engine_.homes_.require_sound_here();
  }

  ZEROCORE_DETAIL_RARE void replace(const std::string& call, const Work& overwrite) override {
    engine_.weights_.forget();
    engine_.partly_loaded_by_ = call;
    try {
      context_.peers.together("read its share", overwrite);
    } catch (const CheckpointError& error) {
      throw CheckpointError(
          text(error.what(), ". The optimizer's state is partly replaced: load a checkpoint to go on"));
    }
    for (std::size_t chunk = 0; chunk < engine_.shards_.size(); ++chunk)
      engine_.weights_.publish(engine_.shards_[chunk]);
    context_.transfers.finish_all();
    engine_.homes_.require_sound();
    engine_.partly_loaded_by_.clear();
  }

  ZEROCORE_DETAIL_RARE void restart_step() override {
    engine_.step_ = StepState(policies().scaler->scale(), engine_.shards_.size(), manifest().parameter_count());
  }

 private:
  void enter(const std::string& call, Purpose purpose) {
    if (purpose == Purpose::other || purpose == Purpose::read_weights) {
      engine_.agreement_.rendezvous(call);
      if (purpose == Purpose::read_weights) engine_.agreement_.settle_edits();
      return;
    }
    engine_.require_not_prepared(call);
    purpose == Purpose::save ? engine_.require_own_weights(call) : engine_.require_at_rest(call);
    engine_.rendezvous_between_steps(call);
    if (purpose != Purpose::save) return;
    context_.peers.require_same(
        [&](Fingerprint& fingerprint) {
          add_step_settings(fingerprint, context_.policies, context_.manifest, engine_.progress_.frozen);
        },
        "Make each change on all ranks. Nothing was saved");
  }

  [[nodiscard]] const Shard& shard(const Piece& piece) const {
    return engine_.shards_[context_.layout.locate(piece.param).chunk];
  }
  static std::int64_t in_shard(const Piece& piece, std::int64_t first) {
    return piece.in_shard + first - piece.in_param;
  }

  Engine& engine_;
  Context& context_;
};

}  // namespace zerocore::detail
