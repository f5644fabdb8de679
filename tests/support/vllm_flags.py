"""vLLM's flags that are options of Foveal's too. `foveal.vllm_flags` has all the others."""

HONOURED = """
    model served_model_name tokenizer tokenizer_mode tokenizer_revision revision download_dir
    hf_token hf_overrides config_format load_format dtype quantization runner convert pooler_config
    seed max_model_len max_logprobs generation_config override_generation_config enforce_eager
    skip_mm_profiling cpu_offload_gb tensor_parallel_size data_parallel_size
    distributed_executor_backend data_parallel_backend gpu_memory_utilization kv_cache_memory_bytes
    kv_cache_dtype enable_prefix_caching max_num_seqs max_num_batched_tokens max_num_queued_reqs
    scheduling_policy async_scheduling speculative_config spec_method spec_model spec_tokens
    structured_outputs_config enable_lora max_cpu_loras lora_modules language_model_only
    limit_mm_per_prompt mm_processor_kwargs media_io_kwargs mm_processor_cache_gb mm_encoder_tp_mode
    enable_mm_embeds allowed_local_media_path allowed_media_domains chat_template
    chat_template_content_format default_chat_template_kwargs trust_request_chat_template
    trust_request_mm_kwargs reasoning_parser tool_call_parser enable_auto_tool_choice
    exclude_tools_when_tool_choice_none return_tokens_as_token_ids enable_force_include_usage
    enable_prompt_tokens_details enable_request_id_headers config host port uds root_path api_key
    allowed_origins allowed_methods allowed_headers allow_credentials ssl_keyfile ssl_certfile
    ssl_ca_certs ssl_cert_reqs ssl_ciphers h11_max_incomplete_event_size shutdown_timeout
    disable_fastapi_docs uvicorn_log_level disable_uvicorn_access_log
    disable_access_log_for_endpoints enable_log_requests max_log_len
"""
