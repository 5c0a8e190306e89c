"""Report the keys that were not translated. A key is harmless only if this file says so."""

from contextlib import suppress
from typing import Any

from objectives_trl.keys import SWITCHES, Keys

# Whatever their value, these leave the trained weights as they are, up to row order and rounding.
_HARMLESS_BY_TOPIC = {
    "logging": """
        debug disable_tqdm include_num_input_tokens_seen include_tokens_per_second log_completions
        log_completions_hub_repo log_level log_level_replica log_multimodal log_on_each_node
        log_unique_prompts logging_dir logging_first_step logging_nan_inf_filter logging_steps
        logging_strategy num_completions_to_print project run_name skip_memory_metrics
        trackio_bucket_id trackio_space_id trackio_static_space_id wandb_entity
        wandb_log_unique_prompts wandb_project wandb_run_group""",
    "evaluation": """
        batch_eval_metrics benchmarks bf16_full_eval dataset_test_split do_eval do_predict do_train
        eval_accumulation_steps eval_delay eval_do_concat_batches eval_on_start eval_packing
        eval_steps eval_use_gather_object fp16_full_eval generate_during_eval include_for_metrics
        label_names num_generations_eval per_device_eval_batch_size prediction_loss_only""",
    "checkpoints and uploads": """
        enable_jit_checkpoint hub_always_push hub_model_id hub_model_revision hub_private_repo
        hub_revision hub_strategy hub_token ignore_data_skip overwrite_hub_revision
        overwrite_output_dir push_to_hub_revision restore_callback_states_from_checkpoint
        save_on_each_node save_only_model save_safetensors save_steps save_strategy""",
    "speed and memory": """
        activation_checkpointing_kwargs activation_offloading attn_implementation
        cache_implementation dataloader_in_order dataloader_multiprocessing_context
        dataloader_num_workers dataloader_persistent_workers dataloader_pin_memory
        dataloader_prefetch_factor dataset_num_proc gradient_checkpointing_kwargs
        liger_kernel_config model_init_kwargs.device_map model_init_kwargs.low_cpu_mem_usage
        model_init_kwargs.use_cache pad_to_multiple_of pad_token padding_free
        precompute_ref_batch_size precompute_ref_log_probs remove_unused_columns torch_compile
        torch_compile_backend torch_compile_mode torch_empty_cache_steps use_cache use_liger_kernel
        use_liger_loss use_logits_to_keep""",
    "several processes": """
        ddp_backend ddp_broadcast_buffers ddp_bucket_cap_mb ddp_find_unused_parameters
        ddp_static_graph ddp_timeout ds3_gather_for_generation fsdp_config ignore_bias_buffers
        local_rank""",
    "the sampling engine": """
        transformers_continuous_batching_config use_transformers_continuous_batching
        use_transformers_paged use_vllm vllm_device vllm_dtype vllm_enable_prefix_caching
        vllm_enable_sleep_mode vllm_gpu_memory_utilization vllm_group_port
        vllm_max_model_len vllm_max_model_length vllm_mode
        vllm_model_impl vllm_server_base_url vllm_server_host vllm_server_port vllm_server_timeout
        vllm_tensor_parallel_size""",
    "row order and rounding": """
        bnb_4bit_quant_storage cast_lm_head_to_fp32 data_seed full_determinism shuffle_dataset
        tf32""",
    "options of a feature that is off, or else is reported itself": """
        adam_beta1 adam_beta2 adam_epsilon bnb_4bit_quant_type dataset_kwargs.add_special_tokens
        dataset_kwargs.append_concat_token entropy_coef_delta entropy_coef_max entropy_coef_min
        entropy_target greater_is_better length_column_name lora_alpha lora_dropout
        lora_modules_to_save lora_r lora_target_modules lora_target_parameters lora_task_type
        metric_for_best_model optim_target_modules packing_strategy ref_model_mixup_alpha
        ref_model_sync_steps use_dora use_rslora""",
}
HARMLESS = {key for keys in _HARMLESS_BY_TOPIC.values() for key in keys.split()}

_OFF_HERE = """
    auto_find_batch_size dataloader_drop_last dataset_kwargs.skip_prepare_dataset fp16
    group_by_length load_best_model_at_end load_in_8bit mask_truncated_completions packing
    reference_free resume_from_checkpoint sync_ref_model use_adaptive_entropy use_bnb_nested_quant
    use_weighting"""
# At these values TRL does what is done here.
_NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(_OFF_HERE.split(), False),
    **dict.fromkeys(["entropy_coef", "label_smoothing", "label_smoothing_factor"], 0),
    **dict.fromkeys(["min_p", "neftune_noise_alpha", "top_k"], 0),
    **dict.fromkeys(["repetition_penalty", "top_entropy_quantile", "top_p"], 1),
    "average_tokens_across_devices": True,
    "disable_dropout": True,
    "discopop_tau": 0.05,
    "f_alpha_divergence_coef": 0.5,
    "f_divergence_type": "reverse_kl",
    "importance_sampling_level": "token",
    "multi_objective_aggregation": "sum_then_normalize",
    "truncation_mode": "keep_start",
    # open-r1's rewards run with these.
    "code_eval_scoring_mode": "weighted_sum",
    "code_eval_test_batch_size": 1,
    "code_provider": "e2b",
    "ioi_provider": "piston",
    "parallel_code_exec_per_proc": 2,
}

# What happens here instead.
_INSTEAD = {
    "callbacks": "they do not run. --callback takes this project's own.",
    "dataloader_drop_last": "the last, shorter batch of an epoch is trained on too.",
    "deepspeed": "its file is not read. To shard the model, pass --parallel fsdp.",
    "disable_dropout": "dropout is always off.",
    "env": "a file cannot set environment variables. Set them in the shell.",
    "fp16": "matmuls run in bf16 or float32, as --precision says.",
    "load_best_model_at_end": "the last model is saved. `--callback keep-best` saves the best too.",
    "load_in_8bit": "the base is not quantised. --base-precision nf4 holds it in 4 bits.",
    "max_prompt_length": "a longer prompt is not cut to its last tokens, but stays whole. A row "
    "over --max-length loses its end, and is dropped and counted if no reply is left.",
    "environment_factory": "there is none, unless you pass --environment FILE.py:CLASS.",
    "multi_objective_aggregation": "the rewards are summed first, and then normalised.",
    "optim": "AdamW is used, unless --optimizer names another.",
    "packing": "a batch counts rows, not blocks of max_length tokens, so an epoch has more steps "
    "with fewer tokens each. Multiply --batch-size by the rows that fit a block.",
    "resume_from_checkpoint": "training starts at step 1. --resume continues a run made here.",
    "router_aux_loss_coef": "the coefficient in the model's config is used.",
    "tools": "no tool is called, unless you pass --tool FILE.py:FUNCTION.",
    "truncation_mode": "a long row keeps its start.",
    "use_adaptive_entropy": "entropy_coef stays constant.",
    "use_bnb_nested_quant": "the scales of the 4-bit weights are not quantised in turn.",
}


def report_unread(keys: Keys) -> None:
    """Add notes on the keys that are left. They name keys only, as a value may be a secret."""
    left = {key for key, value in keys.left.items() if not _is_neutral(key, value)}
    changing = left - HARMLESS
    for key in sorted(changing & _INSTEAD.keys()):
        keys.differs(key, _INSTEAD[key])
    if others := sorted(changing - _INSTEAD.keys()):
        keys.notes.append(
            f"These keys are not applied, which can change the result: {', '.join(others)}."
        )
    if harmless := sorted(left & HARMLESS | keys.idle):
        keys.notes.append(f"These keys have no effect here: {', '.join(harmless)}.")


def _is_neutral(key: str, value: Any) -> bool:
    if value in ([], {}, ""):
        return True
    if key not in _NEUTRAL:
        return False
    text = str(value).lower()
    if isinstance(_NEUTRAL[key], bool):
        return SWITCHES.get(text) is _NEUTRAL[key]
    with suppress(ValueError):
        return bool(float(text) == _NEUTRAL[key])
    return bool(text == _NEUTRAL[key])
