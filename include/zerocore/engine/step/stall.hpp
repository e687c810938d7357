#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include <zerocore/engine/state/windows.hpp>
#include <zerocore/engine/step/step_result.hpp>

namespace zerocore::detail {

/// Calls `see(shard, parameter, offset in it, values)` on this rank's masters, a window at a time.
inline void for_each_master(
    Shards& shards, Windows& windows,
    const std::function<void(const Shard&, ParamId, std::int64_t, std::span<const float>)>& see) {
  std::vector<float> masters;
  for (std::size_t chunk = 0; chunk < shards.size(); ++chunk) {
    for (const Piece& piece : shards[chunk].pieces) {
      for (std::int64_t at = 0; at < piece.size; at += Windows::size) {
        masters.resize(to_size(std::min(Windows::size, piece.size - at)));
        windows.read(shards[chunk], {}, piece.in_shard + at, masters);
        see(shards[chunk], piece.param, piece.in_param + at, masters);
      }
    }
  }
}

/// Describes the first weight, on any rank, that the model sees as infinite or NaN. It is empty if there is none.
ZEROCORE_DETAIL_RARE inline std::string find_bad_weight(Context& context, Shards& shards, Windows& windows) {
  std::string found;
  for_each_master(shards, windows, [&](const Shard& shard, ParamId param, std::int64_t first, auto masters) {
    const DataType type = shard.chunk.type;
    const auto bad = std::ranges::find_if(
        masters, [&](float master) { return !is_finite(static_cast<double>(rounded_to(type, master))); });
    if (!found.empty() || bad == masters.end()) return;
    found = text("element ", first + (bad - masters.begin()), " of ", in_quotes(context.manifest.name(param)), " is ",
                 *bad, ", outside ", name_of(type), "'s range");
  });
  return context.peers.first_text(found, {"check its weights"});
}

/// On all ranks. The trainable parameters that have an infinite or NaN master.
ZEROCORE_DETAIL_RARE inline std::vector<ParamId> find_bad_masters(Context& context, Shards& shards, Windows& windows) {
  BitSet bad(context.manifest.parameter_count());
  for_each_master(shards, windows, [&](const Shard& shard, ParamId param, std::int64_t, auto masters) {
    if (shard.chunk.trainable && find_non_finite(masters) < masters.size()) bad.insert(param.index());
  });
  context.peers.unite(bad, {"check its weights"});
  return bad.list<ParamId>();
}

/// For an update that has left such masters.
ZEROCORE_DETAIL_RARE inline TrainingStalled explain_bad_update(const Context& context,
                                                               const std::vector<ParamId>& params) {
  const bool late = context.settings.defer_update;
  return {text(late ? "this step's gradients were dropped, because the last step" : "this step",
               " was applied, and has left infinite or NaN weights in ",
               params.empty() ? "another rank's part of the model" : list_names(context.manifest, params),
               ". Its gradients were finite, so check the settings, such as an eps of 0 or a huge rate. ",
               "Load a checkpoint, or write() those parameters, to go on"),
          StallCause::weight_out_of_range};
}

/// Says why every step overflows, as far as weights and gradients show it.
ZEROCORE_DETAIL_RARE inline TrainingStalled explain_stall(const StepRecord& step, std::int64_t skips, bool has_nan,
                                                          DataType precision, const std::string& bad_weight) {
  const std::string symptom = text(
      "training has stalled: ", skips, " steps in a row were skipped at loss scale ", step.loss_scale,
      ", with non-finite gradients in ",
      step.non_finite.empty() ? "another rank's part of the model" : list_names(*step.manifest, step.non_finite), ". ");
  if (!bad_weight.empty()) {
    return {symptom + "A weight is to blame: " + bad_weight +
                ". Go back to a checkpoint, and lower the rate, add weight decay or use a wider precision",
            StallCause::weight_out_of_range};
  }
  const std::string weights = text("Every weight is within ", name_of(precision), "'s range. ");
  // Only f16 is narrow enough for a scale to be what makes gradients overflow.
  if (has_nan || precision != DataType::f16) {
    return {text(symptom, weights, "The gradients hold ", has_nan ? "NaN" : "infinities",
                 ", so the forward or backward pass is the likely cause: check the loss, the activations and the data"),
            StallCause::bad_pass};
  }
  return {symptom + weights +
              "The gradients hold infinities but no NaN, and the loss scale is at its minimum: lower that, or use bf16",
          StallCause::scale_at_floor};
}

}  // namespace zerocore::detail
