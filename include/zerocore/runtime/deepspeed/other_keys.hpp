// The keys of a DeepSpeed file that set nothing here, and why.
#pragma once

#include <algorithm>
#include <sstream>
#include <string>

#include <zerocore/runtime/deepspeed/section.hpp>

namespace zerocore::detail::deepspeed {

enum class Verdict {
  needless,
  for_caller,
  refused,             ///< Unless it is null.
  refused_if_enabled,  ///< A flag that is true, or a section in which an "enabled" is.
  refused_above_one,
};

struct OtherKeys {
  Verdict verdict;
  const char* blocks;  ///< Separated by spaces, as the names are. "." is the top level.
  const char* names;   ///< One that ends in * stands for a section with any keys.
  const char* note;
};

inline constexpr const char* offload_blocks = "zero_optimization.offload_optimizer zero_optimization.offload_param";

inline constexpr OtherKeys other_keys[] = {
    {Verdict::for_caller, ".", "steps_per_print wall_clock_breakdown memory_breakdown dump_state log_level", "logging"},
    {Verdict::for_caller, "timers.throughput", "enabled synchronized", "logging"},
    {Verdict::for_caller, "tensorboard csv_monitor", "enabled output_path job_name", "logging"},
    {Verdict::for_caller, "wandb", "enabled group team project", "logging"},
    {Verdict::for_caller, "comet",
     "enabled samples_log_interval project workspace api_key experiment_name experiment_key online mode", "logging"},
    {Verdict::for_caller, "comms_logger", "enabled verbose prof_all prof_ops debug", "logging"},
    {Verdict::for_caller, "flops_profiler",
     "enabled recompute_fwd_factor profile_step module_depth top_modules detailed output_file", "profiling"},
    {Verdict::for_caller, "activation_checkpointing",
     "partition_activations cpu_checkpointing contiguous_memory_optimization number_checkpoints "
     "synchronize_checkpoint_boundary profile",
     "recomputation is the framework's"},
    {Verdict::for_caller, ".", "dataloader_drop_last managed_gradient_accumulation", "the loop is the framework's"},
    {Verdict::for_caller, ".", "deterministic_mode pipeline* data_parallel_size", "the model runs in the framework"},
    {Verdict::for_caller, "compile",
     "enabled backend kwargs* deepcompile autoep_non_moe free_activation free_activation_threshold offload_activation "
     "offload_activation_pin_memory offload_opt_states offload_parameters double_buffer symmetric_memory debug_log "
     "sync_before_reduce sync_after_reduce sync_before_allgather sync_after_allgather keep_int_input_tensors "
     "keep_all_input_tensors passes",
     "the model runs in the framework"},
    {Verdict::for_caller, "hybrid_engine",
     "enabled max_out_tokens inference_tp_size release_inference_cache pin_parameters tp_gather_partition_size "
     "enable_graph_capture enable_cuda_graph",
     "the model runs in the framework"},
    {Verdict::for_caller, ".", "checkpoint*", "the loop saves and loads"},
    {Verdict::for_caller, "fp16", "auto_cast", "casting inputs is the framework's"},
    {Verdict::for_caller, "data_types", "buffer_dtype", "a model's buffers are the framework's"},
    {Verdict::for_caller, "data_types", "keep_in_fp32_modules", "mark those parameters keep_fp32"},
    {Verdict::for_caller, "zero_optimization", "module_granularity_threshold stage3_module_granularity_threshold",
     "the model declares its units"},
    {Verdict::for_caller, "zero_optimization.leaf_module", "classes names name_suffixes",
     "the model declares its units"},

    {Verdict::needless, ".", "zero_allow_untested_optimizer zero_force_ds_cpu_optimizer",
     "every rule runs at every stage and placement"},
    {Verdict::needless, "optimizer", "legacy_fusion", "every rule is fused"},
    {Verdict::needless, ".", "prescale_gradients gradient_predivide_factor", "the mean over ranks is the same"},
    {Verdict::needless, ".", "disable_allgather allgather_size sparse_gradients fp32_allreduce",
     "it tunes DeepSpeed's collectives"},
    {Verdict::needless, "zero_optimization",
     "allgather_partitions allgather_bucket_size reduce_scatter use_multi_rank_bucket_allreduce round_robin_gradients "
     "allgather_sequential stage3_allgather_sequential use_all_reduce_for_fetch_params "
     "stage3_use_all_reduce_for_fetch_params mics_hierarchical_params_gather",
     "it tunes DeepSpeed's collectives"},
    {Verdict::needless, "zero_optimization", "zero_hpz_partition_size",
     "weights have no second copy; to gather within a machine, set Config::shards"},
    {Verdict::needless, "zero_optimization",
     "contiguous_gradients parameter_alignment sub_group_size memory_efficient_linear legacy_stage1 "
     "retain_gpu_grad_partition_until_step save_muon_momentum_buffer_in_memory",
     "it tunes DeepSpeed's buffers"},
    {Verdict::needless, "zero_optimization",
     "max_live_parameters stage3_max_live_parameters max_reuse_distance stage3_max_reuse_distance "
     "param_persistence_threshold stage3_param_persistence_threshold model_persistence_threshold "
     "stage3_model_persistence_threshold",
     "a unit is whole while a handle or keep_gathered holds it"},
    {Verdict::needless, "zero_optimization", "compute_grad_norm", "the norm is always computed"},
    {Verdict::needless, "bf16 bfloat16", "check_grad_overflow", "gradients are always checked"},
    {Verdict::needless, "bf16 bfloat16", "immediate_grad_update", "each commit is summed at once"},
    {Verdict::needless, "bf16 bfloat16",
     "auto_cast loss_scale initial_scale_power loss_scale_window hysteresis consecutive_hysteresis min_loss_scale",
     "it applies only to fp16"},
    {Verdict::needless, "zero_optimization", "cpu_offload_use_pin_memory", "host memory is always pinned"},
    {Verdict::needless, offload_blocks, "pin_memory", "host memory is always pinned"},
    {Verdict::needless, "zero_optimization.offload_optimizer", "ratio",
     "all the state is offloaded; the automatic placement keeps what fits"},
    {Verdict::needless, "zero_optimization.offload_optimizer", "super_offload cpuadam_cores_perc",
     "it tunes DeepSpeed's CPU optimizer"},
    {Verdict::needless, "zero_optimization.reflow",
     "num_threads enable_cpu_affinity main_thread_cores main_thread_core_type pin_main_thread worker_core_type "
     "bucketwise_worker_affinity bucketwise_cores_per_worker h2d_chunk_size_mib state_update_cores "
     "state_update_backward_cores",
     "it tunes DeepSpeed's CPU optimizer"},
    {Verdict::needless, offload_blocks,
     "nvme_path buffer_count buffer_size max_in_cpu pipeline pipeline_read pipeline_write fast_init",
     "it tunes DeepSpeed's NVMe offload"},
    {Verdict::needless, ". zero_optimization", "aio*", "it tunes DeepSpeed's NVMe offload"},
    {Verdict::needless, ".", "nebula* datastates_ckpt*", "it is for DeepSpeed's checkpoints"},
    {Verdict::needless, "zero_optimization", "load_from_fp32_weights elastic_checkpoint pipeline_loading_checkpoint",
     "it is for DeepSpeed's checkpoints"},
    {Verdict::needless, "zero_optimization",
     "gather_16bit_weights_on_model_save stage3_gather_16bit_weights_on_model_save "
     "stage3_gather_fp16_weights_on_model_save",
     "export_weights gathers at any stage"},
    {Verdict::needless, ".", "disable_python_gc graph_harvesting vocabulary_size", "it is for DeepSpeed's Python"},
    {Verdict::needless, "zero_optimization", "override_module_apply log_trace_cache_warnings enable_sanity_checks",
     "it is for DeepSpeed's Python"},

    {Verdict::refused_if_enabled, "fp16", "fp16_master_weights_and_grads", "masters are fp32 here"},
    {Verdict::refused_if_enabled, "bf16 bfloat16", "bf16_master_weights_and_grads", "masters are fp32 here"},
    {Verdict::refused_if_enabled, "bf16 bfloat16", "bf16_optimizer_states", "Config::moments is fp32 or 8-bit"},
    {Verdict::refused_if_enabled, ".", "amp* torch_autocast*", "there is no autocast here; enable bf16 or fp16"},
    {Verdict::refused_if_enabled, "zero_optimization", "zero_quantized_nontrainable_weights",
     "untrainable weights stay exact here"},
    {Verdict::refused, "zero_optimization", "zeropp_loco_param*",
     "gradients are rounded without bias here, and keep no error"},
    {Verdict::refused, "zero_optimization", "zenflow*", "every step updates every weight here"},
    {Verdict::refused_if_enabled, ".",
     "quantization* quantize_training* compression_training* eigenvalue* progressive_layer_drop*",
     "zerocore does not rewrite the model"},
    {Verdict::refused, ".", "weight_quantization* sparse_attention*", "zerocore does not rewrite the model"},
    {Verdict::refused_if_enabled, ".", "data_efficiency* curriculum_learning*", "zerocore has no data pipeline"},
    {Verdict::refused_if_enabled, ".", "autotuning* elasticity*", "zerocore does not choose batch sizes"},
    {Verdict::refused_if_enabled, ".", "expert_parallel*", "zerocore does not split the model"},
    {Verdict::refused_above_one, ".",
     "sequence_parallel_size tensor_parallel.autotp_size tensor_parallel.tp.tp_size "
     "tensor_parallel.tensor_parallel.tp_size",
     "zerocore does not split the model"},
    {Verdict::needless, ".", "tensor_parallel* seq_parallel_communication_data_type use_data_before_expert_parallelism",
     "the model is not split"},
};

inline bool is_enabled(Ledger& ledger, const std::string& path) {
  return std::ranges::any_of(ledger.entries(), [&](const Entry& entry) {
    if (entry.key.path != path && !(entry.is_in(path) && entry.key.path.ends_with(".enabled"))) return false;
    const Json value = loosened(entry);
    return !entry.claimed && !entry.is_empty_block() && !value.is_null() && value != false && value != 0;
  });
}

inline void judge(Ledger& ledger, const OtherKeys& row, const std::string& path, bool is_block) {
  Entry* entry = ledger.find(path);
  const bool is_above_one = entry != nullptr && !entry->value.is_null() && entry->value != 0 && entry->value != 1;
  if ((row.verdict == Verdict::refused && ledger.has(path)) ||
      (row.verdict == Verdict::refused_if_enabled && is_enabled(ledger, path)) ||
      (row.verdict == Verdict::refused_above_one && is_above_one)) {
    ledger.refuse(path, row.note);
    return;
  }
  const Treatment treatment = row.verdict == Verdict::for_caller ? Treatment::for_caller : Treatment::needless;
  const char* note = row.verdict == Verdict::for_caller || row.verdict == Verdict::needless ? row.note : "it is off";
  if (is_block) {
    ledger.claim_block(path, treatment, note);
  } else if (entry != nullptr && !entry->claimed) {
    entry->claim(treatment, note);
  }
}

inline void judge_other_keys(Ledger& ledger) {
  for (const char* block :
       {"optimizer", "scheduler", "data_types", "activation_checkpointing", "flops_profiler", "timers"})
    ledger.tolerate(block);
  for (const OtherKeys& row : other_keys) {
    std::istringstream blocks(row.blocks);
    for (std::string block; blocks >> block;) {
      std::istringstream names(row.names);
      for (std::string name; names >> name;) {
        const bool is_block = name.ends_with('*');
        if (is_block) name.pop_back();
        judge(ledger, row, block == "." ? name : text(block, '.', name), is_block);
      }
    }
  }
}

}  // namespace zerocore::detail::deepspeed
