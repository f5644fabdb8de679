"""Names that Foveal or vLLM once took. Each is refused with what to use in its place."""

from collections.abc import Callable, Iterable
from functools import wraps
from typing import Literal, NoReturn, ParamSpec, TypeAlias, TypeVar

from foveal.errors import InputError

P = ParamSpec("P")
T = TypeVar("T")
# An option is also a flag. A parameter belongs to a Python call, and a field to a request's body.
Kind: TypeAlias = Literal["option", "parameter", "field", "class"]

NEVER_USED = """
    calculate_kv_scales cuda_graph_sizes disable_async_output_proc disable_cascade_attn
    disable_frontend_multiprocessing enable_reasoning guided_decoding_backend lora_extra_vocab_size
    mamba_cache_mode max_long_partial_prefills max_num_partial_prefills max_seq_len_to_capture
    num_scheduler_steps preemption_mode slim_weights swap_space tokenizer_pool_size
    use_v2_block_manager
"""
LEAVE_OUT = "leave it out, since it had no effect"
REMEDIES: dict[Kind, dict[str, str]] = {
    "option": {
        **dict.fromkeys(NEVER_USED.split(), LEAVE_OUT),
        "disable_log_requests": "leave it out, or use enable_log_requests to log each request",
        "disable_mm_preprocessor_cache": "set mm_processor_cache_gb to 0",
        "override_pooler_config": "use pooler_config",
        "rope_scaling": 'use hf_overrides, as in {"rope_scaling": {...}}',
        "task": "set runner to generate or pooling",
    },
    "parameter": {
        "best_of": "use n",
        "guided_decoding": "use structured_outputs=StructuredOutputsParams(...)",
        "logits_processors": "use logit_bias or structured_outputs",
        "normalize": "use use_activation",
        "truncate_prompt_tokens": "put it in the call's tokenization_kwargs",
    },
    "field": {
        **{
            f"guided_{key}": f'use "structured_outputs": {{"{key}": ...}}'
            for key in ("json", "regex", "choice", "grammar", "whitespace_pattern")
        },
        "guided_decoding_backend": LEAVE_OUT,
        "logits_processors": "use logit_bias or structured_outputs",
        "activation": "use use_activation",
    },
    "class": {"GuidedDecodingParams": "use StructuredOutputsParams"},
}


def complaint(kind: Kind, name: str) -> str | None:
    remedy = REMEDIES[kind].get(name)
    return remedy and f"the {kind} {name} has been removed; {remedy}"


def refuse(kind: Kind, names: Iterable[str]) -> None:
    for name in names:
        if message := complaint(kind, name):
            raise InputError(message)


def refusing_parameters(function: Callable[P, T]) -> Callable[P, T]:
    @wraps(function)
    def checked(*args: P.args, **keywords: P.kwargs) -> T:
        refuse("parameter", keywords)
        return function(*args, **keywords)

    return checked


def missing_attribute(module: str, name: str) -> NoReturn:
    """Ends a module's `__getattr__`. An import would drop the message of an AttributeError."""
    if message := complaint("class", name):
        raise ImportError(message)
    raise AttributeError(f"module {module!r} has no attribute {name!r}")
