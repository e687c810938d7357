#pragma once

#include <cstddef>
#include <cstdint>

#include <zerocore/engine/context.hpp>
#include <zerocore/engine/state/progress.hpp>

// What the ranks must have in common, and what must hold of it.

namespace zerocore::detail {

/// What the caller may change between steps.
ZEROCORE_DETAIL_RARE inline void add_callers_settings(Fingerprint& fingerprint, Composition& policies,
                                                      const Manifest& manifest, const BitSet& frozen) {
  for (std::size_t group = 0; group < policies.update->group_count(); ++group) {
    fingerprint.add({"the rule of group ", group, " is ", policies.update->rule_name(group)});
    for (const Field& field : policies.update->group_fields(group))
      fingerprint.add({field.name, " of group ", group, " is ", field.value()});
  }
  for (const ParamId param : frozen.list<ParamId>())
    fingerprint.add({"parameter '", manifest.name(param), "' is frozen"});
  fingerprint.add({"no further parameter is frozen"});
}

/// All that may change between steps.
ZEROCORE_DETAIL_RARE inline void add_step_settings(Fingerprint& fingerprint, Composition& policies,
                                                   const Manifest& manifest, const BitSet& frozen) {
  add_callers_settings(fingerprint, policies, manifest, frozen);
  fingerprint.add({"the loss scale is ", policies.scaler->scale()});
  for (const PolicyState& policy : policies.states()) {
    if (!policy.same_on_all_ranks) continue;
    for (const Field& field : policy.fields)
      fingerprint.add({"the ", policy.slot, "'s ", field.name, " is ", field.value()});
  }
}

ZEROCORE_DETAIL_RARE inline void check_step_settings(Composition& policies) {
  for (std::size_t group = 0; group < policies.update->group_count(); ++group) {
    for (const Field& field : policies.update->group_fields(group))
      require_within_limits(field, "group " + std::to_string(group));
    policies.update->try_group(group, 1);
  }
  positive("the scaler's loss scale", policies.scaler->scale());
}

ZEROCORE_DETAIL_RARE inline void add_manifest(Fingerprint& fingerprint, const Manifest& manifest) {
  for (std::size_t index = 0; index < manifest.parameter_count(); ++index) {
    const ParamId param(index);
    const ParamSpec& spec = manifest.spec(param);
    fingerprint.add(
        {"parameter ", index, " is '", spec.name, "', of unit '", manifest.name(manifest.unit(param)), "'"});
    fingerprint.add({"parameter '", spec.name, "' has ", spec.shape.size(), " dimensions"});
    for (std::size_t axis = 0; axis < spec.shape.size(); ++axis) {
      fingerprint.add({"the shape of '", spec.name, "' has the extent ", spec.shape[axis], " on axis ", axis});
    }
    fingerprint.add({"parameter '", spec.name, "' has group = ", spec.group, ", trainable = ", spec.trainable,
                     " and keep_fp32 = ", spec.keep_fp32});
    const TensorPart& part = spec.part;
    fingerprint.add({"parameter '", spec.name, "' has ", part.parts, " parts"});
    if (spec.sum_over_parts)
      fingerprint.add({"'", spec.name, "' has sum_over_parts, with parts = ", declared_summed_parts(manifest, param)});
    if (part.parts > 1) {
      fingerprint.add({"'", spec.name, "' is cut along axis ", part.axis, ", with segments = ", part.segments,
                       " and grouping = ", part.grouping});
    }
    for (const auto& [rows, columns, count] : spec.matrices)
      fingerprint.add({"'", spec.name, "' holds ", count, " matrices of ", rows, " x ", columns,
                       spec.along_columns ? ", side by side" : ""});
    for (const std::string& alias : manifest.aliases(param))
      fingerprint.add({"'", spec.name, "' has the alias '", alias, "'"});
  }
  fingerprint.add({"the model has ", manifest.parameter_count(), " parameters"});
  for (std::size_t index = 0, lists = 1; index < manifest.unit_count(); ++index) {
    const UnitId unit(index);
    const std::string& name = manifest.name(unit);
    fingerprint.add({"unit ", index, " is '", name, "'"});
    fingerprint.add({"unit '", name, "' has max_stage = ", manifest.max_stage(unit)});
    const std::size_t list = owner_list(manifest, unit);
    if (list == 0) fingerprint.add({"unit '", name, "' lives on all ranks"});
    if (list > 0 && list < lists)
      fingerprint.add({"unit '", name, "' lives on the ranks of an earlier unit, their list number ", list});
    if (list < lists) continue;
    ++lists;
    for (const int rank : manifest.owners(unit)) fingerprint.add({"unit '", name, "' lives on rank ", rank});
    fingerprint.add({"unit '", name, "' lives on no further rank"});
  }
  fingerprint.add({"the model has ", manifest.unit_count(), " units"});
  fingerprint.add({"the number of pipeline stages is ", manifest.pipeline_stages().value_or(0)});
  fingerprint.add({"initialize_on_rank_0() was ", manifest.initializes_on_rank_0() ? "called" : "not called"});
  fingerprint.add(
      {"initialize_on_first_holders() was ", manifest.initializes_on_first_holders() ? "called" : "not called"});
}

/// What else is fixed at construction. Placement, threads, prefetch, overlap and timeouts may differ between ranks.
ZEROCORE_DETAIL_RARE inline void add_construction(Fingerprint& fingerprint, const Context& context) {
  const Settings& settings = context.settings;
  fingerprint.add({"the precision is ", name_of(context.formats.precision), " with sums in ",
                   name_of(context.formats.mixed.sum_type)});
  for (const PolicyState& policy : context.policies.states()) {
    if (!policy.same_on_all_ranks) continue;
    fingerprint.add({"the ", policy.slot, " is ", policy.type});
    for (const Field& field : policy.settings)
      fingerprint.add({"the ", policy.slot, "'s ", field.name, " is ", field.value()});
  }
  fingerprint.add({"the number of groups is ", context.policies.update->group_count()});
  settings.max_grad_norm ? fingerprint.add({"max_grad_norm is ", *settings.max_grad_norm})
                         : fingerprint.add({"max_grad_norm is unset"});
  fingerprint.add({"reduce_scatter is ", context.policies.transport->sums() ? "on" : "off"});
  fingerprint.add({"the communicator ", context.policies.transport->splits() ? "splits" : "does not split"});
  fingerprint.add({"chunk_bytes is ", settings.chunk_bytes});
  fingerprint.add({"ranks_per_node is ", context.layout.ranks_per_node()});
  fingerprint.add({"gradient_bits is ", settings.gradient_bits});
  fingerprint.add({"weight_bits is ", settings.weight_bits});
  fingerprint.add({"seed is ", text(settings.seed)});
  fingerprint.add({"stochastic_sums is ", settings.stochastic_sums ? "on" : "off"});
  settings.average_decay ? fingerprint.add({"average_decay is ", *settings.average_decay})
                         : fingerprint.add({"average_decay is unset"});
  fingerprint.add({"fp32_matrices is ", settings.fp32_matrices ? "on" : "off"});
  fingerprint.add({"defer_update is ", settings.defer_update ? "on" : "off"});
  fingerprint.add({"skip_limit is ", settings.skip_limit});
  fingerprint.add({"missing_gradient is ", settings.missing_gradient == MissingGradient::skip ? "skip" : "error"});
  for (const Chunk& chunk : context.layout.chunks()) {
    fingerprint.add({"unit '", context.unit_name(chunk), "' is at stage ", chunk.stage, ", in ", chunk.shards,
                     " shards of ", chunk.stripes.size(), " slices"});
    for (const ParamId param : chunk.params) {
      fingerprint.add(
          {"parameter '", context.manifest.name(param), "' is in slice ", context.layout.locate(param).stripe});
    }
  }
}

}  // namespace zerocore::detail
