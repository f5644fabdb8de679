"""vLLM's flags that are no options of ours. docs/vllm-flags.md is checked against this table.

A name is a switch. `name=` takes a value, and `name=*` several. A refused flag passes when it is
off or empty, or has the value that follows its `=`, since it then asks for nothing.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

# These tune only vLLM's internals, so they cannot change an answer. The key says why.
ACCEPTED = {
    "a checkpoint's code is never run": "trust_remote_code code_revision= model_impl=",
    "Foveal compiles nothing, and chooses its own graphs": """
        compilation_config= optimization_level= performance_mode= cudagraph_capture_sizes=*
        max_cudagraph_capture_size= ir_op_priority= jit_monitor_mode= jit_monitor_verbose monokernel
        additional_config=
    """,
    "Foveal has its own kernels": """
        attention_backend= attention_config= kernel_config= mm_encoder_attn_backend= moe_backend=
        linear_backend= sparse_indexer_topk_backend= enable_flashinfer_autotune gdn_prefill_backend=
        kda_prefill_backend= kda_decode_backend= use_fp64_gumbel enable_batch_sharded_sampling
        kv_sharing_fast_prefill enable_flash_late_interaction allow_deprecated_quantization
        engram_config=
    """,
    "Foveal cuts and paces its own steps": """
        async_scheduling_depth= enable_chunked_prefill disable_chunked_mm_input
        max_num_scheduled_tokens= long_prefill_token_threshold=
        long_prefill_token_threshold_adaptive scheduler_reserve_full_isl prefill_schedule_interval=
        enable_prefill_hold prefill_hold_ttft_weight= prefill_hold_max_wait=
        cache_aware_admission_window= cache_aware_admission_threshold= watermark= stream_interval=
        pp_microbatch_min_tokens=
    """,
    "Foveal lays out its own KV cache, and recomputes a preempted request": """
        block_size= prefix_caching_hash_algo= prefix_cache_retention_interval= prefix_match_unit=
        disable_hybrid_kv_cache_manager enable_extensible_kv_cache swa_bounded_replay
    """,
    "recurrent states are always in float32, with snapshots": """
        mamba_config= mamba_backend= mamba_prefill_backend= mamba_ssu_algorithm= mamba_block_size=
        mamba_cache_dtype= mamba_ssm_cache_dtype= mamba_cache_philox_rounds=
        enable_mamba_cache_stochastic_rounding enable_mamba_shared_prefix_checkpoint use_replayssm
        replayssm_buffer_len=
    """,
    "ranks split every expert, and have their own collectives": """
        enable_expert_parallel enable_ep_weight_filter expert_placement_strategy= enable_eplb
        eplb_config= all2all_backend= all2all_timeout_seconds= enable_dbo dbo_schedule= ubatch_size=
        dbo_decode_token_threshold= dbo_prefill_token_threshold= dp_sync_interval= enable_hc_sp
        disable_nccl_for_dp_synchronization disable_custom_all_reduce dcp_comm_backend=
        dcp_q_replicate dcp_kv_cache_interleave_size= cp_kv_cache_interleave_size=
        distributed_timeout_seconds= cpu_distributed_timeout_seconds= master_addr= master_port=
        data_parallel_rpc_port= data_parallel_coordinator_startup_timeout_seconds= numa_bind
    """,
    "one process prepares all requests, on pools of threads": """
        api_server_count= renderer_num_workers= enable_shm_tensor_arena mm_processor_cache_type=
        mm_hasher_algorithm= mm_shm_cache_max_object_size_mb= mm_shm_cache_buffer_name=
        mm_tensor_ipc= mm_processor_device= mm_ipc_gpu_memory_gb= mm_device_do_normalize
        encoder_cache_size=
    """,
    "weights are read in pieces, from the files that the model needs": """
        safetensors_load_strategy= safetensors_prefetch_num_threads= shuffle_safetensors_files
        safetensors_prefetch_block_size= max_parallel_loading_workers= ignore_patterns=*
        use_tqdm_on_load release_weight_page_cache pt_load_map_location= enable_cumem_allocator
    """,
    "any number of adapters of any rank share a step, towers included": """
        max_loras= max_lora_rank= max_expert_lora_rank= max_lora_cls_labels= fully_sharded_loras
        enable_tower_connector_lora lora_split_k_reduction= specialize_active_lora
    """,
    "it is about vLLM's own log and statistics": """
        disable_log_stats aggregate_engine_logging log_level= logging_config= log_error_stack
        enable_log_deltas enable_logging_iteration_details enable_mm_processor_stats
        enable_layerwise_nvtx_tracing cudagraph_metrics kv_cache_metrics kv_cache_metrics_sample=
        enable_mfu_metrics show_hidden_metrics_for_version= watchdog_config=
        fail_on_environ_validation
    """,
    "it is always on": """
        enable_server_load_tracking enable_tokenizer_info_endpoint enable_offline_docs
    """,
}

# These ask for something that Foveal does not do. The key says what to do instead.
REFUSED = {
    "split the model with tensor_parallel_size": """
        pipeline_parallel_size=1 prefill_context_parallel_size=1 decode_context_parallel_size=1
    """,
    "span several hosts with distributed_executor_backend=ray, from one command": """
        nnodes=1 node_rank=0 headless headless_client_handshake_address= data_parallel_rank=
        data_parallel_start_rank= data_parallel_size_local= data_parallel_address=
        data_parallel_hybrid_lb data_parallel_external_lb data_parallel_multi_port_external_lb
        data_parallel_supervisor_port= dp_supervisor_probe_interval_s=
        dp_supervisor_probe_timeout_s= dp_supervisor_probe_failure_threshold=
    """,
    "replicas are set by data_parallel_size, and the others go on if one fails": """
        enable_elastic_ep elastic_ep_max_dp_size= enable_fault_tolerance fault_tolerance_config=
    """,
    "choose devices with CUDA_VISIBLE_DEVICES or VLLM_CPU_OMP_THREADS_BIND": """
        device_ids=* numa_bind_nodes=* numa_bind_cpus=*
    """,
    "nothing is offloaded, so use quantization to fit a model": """
        offload_backend=auto cpu_offload_params=* offload_group_size=0 offload_num_in_group=1
        offload_prefetch_step=1 offload_params=* kv_offloading_size=0 kv_offloading_backend=native
    """,
    "set the limit with kv_cache_memory_bytes, max_num_seqs or max_num_queued_reqs": """
        num_gpu_blocks_override= max_num_active_seqs= max_num_queued_tokens=
    """,
    "an engine does all of a request, and shares no cache or weights": """
        kv_transfer_config= kv_events_config= ec_transfer_config= ec_events_config=
        ec_manager_config= max_num_inflight_kv_loads= max_async_kv_loads_per_step= mm_encoder_only
        tokens_only enable_scale_out enable_prompt_token_ids mm_tensor_refs_config=
        model_share_config= weight_transfer_config=
    """,
    "stop Foveal to free its memory, since it starts in seconds": """
        enable_sleep_mode sleep_mode_backend=cumem sleep_mode_offload_cudagraph
        sleep_preserve_parameter_names=* enable_nccl_comm_suspend checkpoint_prepare_on_startup
    """,
    "vLLM's plug-ins do not load; register_model adds a family": """
        model_class_overrides= worker_cls=auto worker_extension_cls= scheduler_cls=
        io_processor_plugin= reasoning_parser_plugin= tool_parser_plugin= logits_processors=*
        endpoint_plugin_stop_timeout=
    """,
    "name a folder or a hub model with its tokenizer, and change it with hf_overrides": """
        model_weights= hf_config_path= model_loader_extra_config= skip_tokenizer_init
        disable_sliding_window diffusion_config=
    """,
    "choose a form with quantization or kv_cache_dtype, which applies to every layer": """
        quantization_config= kv_cache_dtype_skip_layers=* mm_encoder_attn_dtype=
        mm_encoder_fp8_scale_path= mm_encoder_fp8_scale_save_path=
        mm_encoder_fp8_scale_save_margin= mm_encoder_fp8_scale_save_every_wrap
    """,
    "a request names its adapter, which applies whole, and to linear layers alone": """
        lora_dtype=auto default_mm_loras= lora_target_modules=* enable_lora_embedding_modules
        enable_mixed_moe_lora_format enable_moe_shared_loras
    """,
    "send text, images and videos, and shrink those with max_image_tokens": """
        enable_prompt_embeds video_pruning_rate=0 video_pruning_method=evs
    """,
    "an image always stays where its message has it": "interleave_mm_strings=true",
    "a request can ask for raw logprobs, and steer by logit_bias": """
        logprobs_mode=raw_logprobs masked_token_ids=* watermark_config= enable_trace_replay
        return_sampling_mask enable_return_routed_experts aux_output_config=
    """,
    "use reasoning_parser, and a request's reasoning_effort and strict tools": """
        reasoning_config= reasoning_effort_map= anthropic_disabled_thinking_effort=auto
        tool_strict_level= tool_server= response_role=assistant
    """,
    "read /metrics and a reply's usage, or profile with FOVEAL_PROFILE=1": """
        otlp_traces_endpoint= collect_detailed_traces=* custom_histogram_buckets= profiler_config=
        ray_workers_use_nsight enable_per_request_metrics per_request_spec_decode_metrics=none
        enable_log_outputs fingerprint_mode=none fingerprint_value=
    """,
    "put a reverse proxy in front for that": """
        middleware= enable_ssl_refresh h11_max_header_count= max_tokenize_tokens=
    """,
    "a silent stream gets a comment every 15 s": "sse_keep_alive_interval=15",
    "use OpenAI's or Anthropic's API, over HTTP": """
        grpc grpc_port= cohere_format= cohere_is_reasoning_model
    """,
}

SHORT = {
    "-q": "quantization",
    "-tp": "tensor_parallel_size",
    "-pp": "pipeline_parallel_size",
    "-dp": "data_parallel_size",
    "-dpb": "data_parallel_backend",
    "-dpl": "data_parallel_size_local",
    "-dpa": "data_parallel_address",
    "-dpp": "data_parallel_rpc_port",
    "-dpn": "data_parallel_rank",
    "-dpr": "data_parallel_start_rank",
    "-dph": "data_parallel_hybrid_lb",
    "-dpe": "data_parallel_external_lb",
    "-dpm": "data_parallel_multi_port_external_lb",
    "-dcp": "decode_context_parallel_size",
    "-pcp": "prefill_context_parallel_size",
    "-ep": "enable_expert_parallel",
    "-sc": "speculative_config",
    "-dc": "diffusion_config",
    "-cc": "compilation_config",
    "-ac": "attention_config",
    "-O": "optimization_level",
    "-asc": "api_server_count",
    "--device-memory-utilization": "gpu_memory_utilization",
}


class Foreign(NamedTuple):
    """A flag that is accepted or refused."""

    kind: type  # bool for a switch, list for several values, and otherwise object.
    reason: str
    idle: tuple[Any, ...]  # The values that ask for nothing.


def _read(groups: Mapping[str, str]) -> Iterator[tuple[str, Foreign]]:
    for reason, words in groups.items():
        for name, takes_value, text in (word.partition("=") for word in words.split()):
            value: object = {"": None, "*": []}.get(text, text) if takes_value else False
            with suppress(ValueError):
                value = json.loads(text)
            kind = type(value) if isinstance(value, bool | list) else object
            yield name, Foreign(kind, reason, (value, None, "", {}))


ACCEPTED_FLAGS, REFUSED_FLAGS = dict(_read(ACCEPTED)), dict(_read(REFUSED))
