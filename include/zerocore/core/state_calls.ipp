// Core's calls for checkpoints and traces.
#pragma once

#include <string>
#include <vector>

#include <zerocore/core/core.hpp>
#include <zerocore/engine/engine.hpp>

namespace zerocore::detail {

ZEROCORE_DETAIL_CORE const Layout& Core::layout() const { return engine_->context.layout; }
ZEROCORE_DETAIL_CORE const Formats& Core::formats() const { return engine_->context.formats; }
ZEROCORE_DETAIL_CORE const Settings& Core::settings() const { return engine_->context.settings; }
ZEROCORE_DETAIL_CORE const std::string& Core::partly_loaded_by() const { return engine_->context.life.cause(); }

ZEROCORE_DETAIL_CORE Progress& Core::progress() const {
  settle("a query of the step counts");
  return engine_->progress;
}

ZEROCORE_DETAIL_CORE std::span<const Moment> Core::moments(const Chunk& chunk) const {
  return engine_->context.moments(chunk);
}

ZEROCORE_DETAIL_CORE std::vector<ModelBuffer> Core::model_buffers() const {
  return engine_->context.adapter.buffers ? engine_->context.adapter.buffers() : std::vector<ModelBuffer>();
}

ZEROCORE_DETAIL_CORE OutOfMemory Core::host_shortage(std::int64_t bytes, const std::string& purpose) const {
  return engine_->context.allocator.shortage(Memory::host, bytes, purpose);
}

ZEROCORE_DETAIL_RARE_CORE void Core::collectively(const std::string& call, Purpose purpose, Work work) {
  Engine& e = *engine_;
  if (purpose == Purpose::overwrite) return change_between_steps(allowed::change, call, work);
  if (purpose == Purpose::restore) return change_between_steps(allowed::load, call, work);
  e.run(purpose == Purpose::save ? allowed::save : allowed::work, call, [&] {
    if (purpose == Purpose::save) {
      e.meet_between_steps(call);
      peers().require_same([&](Fingerprint& own) { add_step_settings(own, policies(), manifest(), e.progress.frozen); },
                           "Make each change on all ranks. Nothing was saved");
    } else {
      e.agreement.rendezvous(call);
    }
    if (purpose == Purpose::read_weights) e.agreement.settle_edits();
    if (purpose != Purpose::other && e.context.adapter.spread_owned_buffers) e.context.adapter.spread_owned_buffers();
    work();
  });
}

ZEROCORE_DETAIL_CORE void Core::proceed(const std::string& call, Work work) { engine_->run(allowed::work, call, work); }

ZEROCORE_DETAIL_CORE void Core::read_state(const Piece& piece, StateField field, std::int64_t first,
                                           std::span<float> values) {
  engine_->windows.read(engine_->shards.of(piece.param), field, piece.to_shard(first), values);
}

ZEROCORE_DETAIL_CORE void Core::write_state(const Piece& piece, StateField field, std::int64_t first,
                                            std::span<float> values) {
  engine_->windows.write(engine_->shards.of(piece.param), field, piece.to_shard(first), values);
}

ZEROCORE_DETAIL_CORE void Core::start_from(const Piece& piece, std::int64_t first, std::span<float> values) {
  engine_->windows.start_from(engine_->shards.of(piece.param), piece.to_shard(first), values);
  engine_->windows.mend(engine_->shards.of(piece.param), piece.to_shard(first), values);
}

ZEROCORE_DETAIL_CORE std::string_view Core::row_moment(ParamId param) const {
  const Chunk& chunk = layout().chunk_of(param);
  return chunk.trainable ? formats().rule_of(chunk).row_moment : "";
}

ZEROCORE_DETAIL_CORE std::vector<float> Core::read_row_moment(ParamId param, bool on_all_ranks) {
  return engine_->executor.matrices().read_row_moment(param, on_all_ranks);
}

ZEROCORE_DETAIL_CORE void Core::write_row_moment(ParamId param, std::span<const float> rows) {
  engine_->executor.matrices().write_row_moment(param, rows);
}

ZEROCORE_DETAIL_CORE void Core::require_sound(bool on_all_ranks) {
  on_all_ranks ? engine_->homes.require_sound() : engine_->homes.require_sound_here();
}

ZEROCORE_DETAIL_RARE_CORE void Core::replace(const std::string& call, Work overwrite, Work overwrite_working) {
  Engine& e = *engine_;
  e.weights.forget();
  e.context.life.enter(State::partly_loaded, call);
  const auto read = [&](Work work, void (WeightFlow::*send)(const Shard&)) {
    try {
      peers().together("read its shards", work);
    } catch (const CheckpointError& error) {
      fail<CheckpointError>(error.what(), ". The optimizer's state is partly replaced: load a checkpoint to go on");
    }
    for (const Shard& shard : e.shards) (e.weights.*send)(shard);
    e.context.transfers.finish_all();
  };
  read(overwrite, &WeightFlow::publish);
  if (overwrite_working) read(overwrite_working, &WeightFlow::spread);
  e.homes.require_sound();
  e.context.life.enter(State::at_rest);
}

ZEROCORE_DETAIL_RARE_CORE void Core::restart_step() {
  for (Shard& shard : engine_->shards) shard.set_seed(manifest(), progress().seed);
  engine_->step = StepState(policies().scaler->scale(), engine_->shards.size(), manifest().parameter_count());
}

}  // namespace zerocore::detail
