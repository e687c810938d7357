#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include <zerocore/engine/state/scans.hpp>
#include <zerocore/step_result.hpp>

namespace zerocore::detail {

/// Describes the first weight, on any rank, that the model sees as infinite or NaN. It is empty if there is none.
ZEROCORE_DETAIL_RARE inline std::string find_bad_weight(Context& context, Shards& shards, Windows& windows) {
  std::string found;
  for (const Shard& shard : shards) {
    const DataType type = shard.chunk.type;
    const std::uint32_t overflows = type == DataType::f16    ? 0x477ff000
                                    : type == DataType::bf16 ? 0x7f7f8000
                                                             : float_infinity;
    for (const Piece& piece : shard.pieces) {
      const std::int64_t at = found.empty() ? find_master(context, windows, shard, piece, overflows) : piece.size;
      if (at == piece.size) continue;
      const std::int64_t first = at - at % element_alignment;
      std::vector<float> masters(to_size(std::min(element_alignment, piece.size - first)));
      windows.read(shard, {}, piece.in_shard + first, masters);
      found = text("element ", piece.in_param + at, " of ", Quoted{context.manifest.name(piece.param)}, " is ",
                   masters[to_size(at - first)], ", outside ", name_of(type), "'s range");
    }
  }
  return context.peers.first_text(found, {"check its weights"});
}

/// On all ranks. The trainable parameters that have an infinite or NaN master.
ZEROCORE_DETAIL_RARE inline std::vector<ParamId> find_bad_masters(Context& context, Shards& shards, Windows& windows) {
  BitSet bad(context.manifest.parameter_count());
  for (const Shard& shard : shards) {
    for (const Piece& piece : shard.pieces) {
      if (shard.chunk.trainable && find_master(context, windows, shard, piece, float_infinity) < piece.size)
        bad.insert(piece.param.index());
    }
  }
  context.peers.unite(bad, {"check its weights"});
  return bad.list<ParamId>();
}

/// For an update that has left such masters.
ZEROCORE_DETAIL_RARE inline TrainingStalled explain_bad_update(const Context& context,
                                                               const std::vector<ParamId>& params, bool late) {
  return {text(late ? "this step's gradients were dropped, because an earlier step" : "this step",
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
      step.too_large ? ", with gradients too large for the moments in " : ", with non-finite gradients in ",
      step.non_finite.empty() ? "another rank's part of the model" : list_names(*step.manifest, step.non_finite), ". ");
  if (!bad_weight.empty()) {
    return {symptom + "A weight is to blame: " + bad_weight +
                ". Go back to a checkpoint, and lower the rate, add weight decay or use a wider precision",
            StallCause::weight_out_of_range};
  }
  if (step.too_large) return {symptom + "Set max_grad_norm, and check the loss and the data", StallCause::bad_pass};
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
