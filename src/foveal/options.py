"""The engine's options: the keywords of `LLM`, and the flags of the command line."""

import difflib
import os
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from foveal.errors import InputError
from foveal.utils import checks

DTYPE_ALIASES = {"half": "float16", "float": "float32"}
FORMATS = ("auto", "hf", "mistral")
MAX_RANKS = 256

# vLLM options that cannot change what Foveal does. Any value is accepted.
NO_EFFECT = {
    "trust_remote_code": "a checkpoint's code is never run",
    "disable_log_stats": "no statistics are logged",
    "disable_custom_all_reduce": "there is none: GPUs use NCCL",
    "swap_space": "a preempted request is recomputed, not swapped",
    "guided_decoding_backend": "llguidance does the work of any",
}

# vLLM options of which Foveal has just the behaviour that these values ask for.
FIXED: dict[str, tuple[Any, ...]] = {
    "pipeline_parallel_size": (1,),
    "kv_cache_dtype": ("auto",),
    "block_size": (16, None),
    "enable_chunked_prefill": (True, None),
    "enable_lora": (False,),
    "enable_prompt_embeds": (False,),
    "interleave_mm_strings": (True, None),
    "task": ("auto", "generate"),
}

# vLLM options that another option expresses: their type, that option, and how to get its value.
SYNONYMS: dict[str, tuple[type, str, Callable[[Any, Any], Any]]] = {
    "disable_mm_preprocessor_cache": (bool, "mm_processor_cache_gb", lambda _, old: 0),
    "data_parallel_backend": (
        str,
        "distributed_executor_backend",
        lambda new, old: _same(new, old),
    ),
    "language_model_only": (bool, "limit_mm_per_prompt", lambda _, old: {"image": 0, "video": 0}),
    "rope_scaling": (dict, "hf_overrides", lambda new, old: {**(old or {}), "rope_scaling": new}),
}
JSON_SWITCHES = ("disable_any_whitespace", "disable_additional_properties")


class Speculation(NamedTuple):
    tokens: int
    shortest: int  # Of the n-grams that are looked up.
    longest: int


def option(default: Any, kind: type, meaning: str) -> Any:
    return field(default=default, metadata={"kind": kind, "help": meaning})


@dataclass
class EngineOptions:
    model: str
    tokenizer: str | None = option(None, str, "where the tokenizer is, if not with the model")
    tokenizer_mode: str = option("auto", str, "auto, hf (tokenizer.json) or mistral (tekken.json)")
    config_format: str = option("auto", str, "auto, hf (config.json) or mistral (params.json)")
    load_format: str = option("auto", str, "auto, safetensors, mistral or bitsandbytes")
    revision: str | None = option(None, str, "a branch, tag or commit on the hub")
    download_dir: str | None = option(None, str, "the hub cache to use")
    hf_token: str | bool | None = option(None, str, "the token for a gated model")
    hf_overrides: dict[str, Any] | None = option(None, dict, "changes to config.json")
    dtype: Any = option("auto", str, "auto (bfloat16), float32, or on a GPU float16")
    quantization: str | None = option(None, str, "bitsandbytes (NF4), or w8a8 for 8-bit products")
    device: str = option("auto", str, "auto, cpu or cuda")
    enforce_eager: bool = option(False, bool, "on a GPU, capture no CUDA graphs")
    backend: str = option("auto", str, "auto, native or torch")
    num_threads: int | None = option(
        None, int, "threads per rank (default: OMP_NUM_THREADS, or all cores)"
    )
    tensor_parallel_size: int = option(1, int, "the processes that each hold a part of the model")
    data_parallel_size: int = option(1, int, "the copies of the model that share the requests")
    mm_encoder_tp_mode: str = option(
        "weights", str, "weights (split the tower) or data (share out the images)"
    )
    distributed_executor_backend: str | None = option(None, str, "mp (this host), ray or uni")
    seed: int | None = option(0, int, "seeds the requests that bring no seed")
    max_model_len: int | str | None = option(None, int, "the context; auto is the most that fits")
    max_num_seqs: int | None = option(
        None, int, "sequences that run at once (default: 64; GPU: 256)"
    )
    max_num_batched_tokens: int | None = option(None, int, "in one step (default: 512; GPU: 4096)")
    max_logprobs: int = option(20, int, "the most logprobs per token; -1 is no limit")
    kv_cache_memory_bytes: int | None = option(None, int, "the most that the KV cache takes")
    gpu_memory_utilization: float | None = option(
        None, float, "the share of memory to use (default on a GPU: 0.92)"
    )
    skip_mm_profiling: bool = option(False, bool, "on a GPU, set nothing aside for the tower")
    cpu_offload_gb: float = option(0, float, "on a GPU, only 0 is supported")
    enable_prefix_caching: bool = option(True, bool, "reuse the KV of a prompt's known start")
    speculative_config: dict[str, Any] | None = option(None, dict, "guess tokens by n-gram lookup")
    slim_weights: bool = option(
        False, bool, "12 bits a weight, losslessly: for one stream at a time"
    )
    screened_head: bool = option(True, bool, "find greedy tokens by an 8-bit copy of the head")
    limit_mm_per_prompt: dict[str, Any] | None = option(
        None, dict, 'the most items in a prompt, such as {"image": 4}'
    )
    mm_processor_kwargs: dict[str, Any] | None = option(None, dict, "image and video options")
    max_image_tokens: int | None = option(None, int, "shrink each image to this many tokens")
    media_io_kwargs: dict[str, Any] | None = option(None, dict, "a video's num_frames or fps")
    mm_processor_cache_gb: float = option(0.25, float, "GiB of processed images to keep")
    enable_mm_embeds: bool = option(False, bool, "accept image embeddings in place of images")
    allowed_local_media_path: str = option("", str, "the folder that file:// URLs may read")
    allowed_media_domains: list[str] | None = option(None, list, "the only hosts of media URLs")
    public_media_only: bool = option(False, bool, "refuse media URLs to private addresses")
    chat_template: str | None = option(None, str, "a Jinja template, or the path of one")
    generation_config: str = option("auto", str, "auto, a folder with the file, or vllm for none")
    override_generation_config: dict[str, Any] | None = option(None, dict, "sampling defaults")
    reasoning_parser: str | None = option(
        None, str, "qwen3 or deepseek_r1: separate thinking from the answer"
    )
    structured_outputs_config: dict[str, Any] | None = option(
        None, dict, 'defaults for JSON, such as {"disable_any_whitespace": true}'
    )

    @classmethod
    def from_keywords(cls, model: str | os.PathLike[str], **keywords: Any) -> "EngineOptions":
        own = [entry.name for entry in fields(cls)]
        for name, (_, other, convert) in SYNONYMS.items():
            if value := keywords.pop(name, None):
                keywords[other] = convert(value, keywords.get(other))
        for name, value in keywords.items():
            if name in FIXED:
                checks.one_of(name, value, FIXED[name])
            elif name not in own and name not in NO_EFFECT:
                close = difflib.get_close_matches(name, [*own, *FIXED, *NO_EFFECT], 1, cutoff=0.8)
                hint = f"; did you mean {close[0]}?" if close else ""
                raise InputError(f"the option {name} is not supported{hint}")
        # As in vLLM, None asks for the default.
        given = {k: v for k, v in keywords.items() if k in own and v is not None}
        return cls(_text("model", model), **given)

    def __post_init__(self) -> None:
        self.dtype = str(self.dtype).removeprefix("torch.")
        self.dtype = DTYPE_ALIASES.get(self.dtype, self.dtype)
        checks.one_of("dtype", self.dtype, ("auto", "bfloat16", "float16", "float32"))
        checks.one_of("device", self.device, ("auto", "cpu", "cuda"))
        checks.one_of("backend", self.backend, ("auto", "native", "torch"))
        checks.one_of("tokenizer_mode", self.tokenizer_mode, FORMATS)
        checks.one_of("config_format", self.config_format, FORMATS)
        checks.one_of("load_format", self.load_format, (*FORMATS, "safetensors", "bitsandbytes"))
        checks.one_of("quantization", self.quantization, (None, "bitsandbytes", "w8a8"))
        if self.load_format == "bitsandbytes":  # The files are the same as ever.
            checks.one_of(
                "with that load_format, quantization", self.quantization, (None, "bitsandbytes")
            )
            self.quantization, self.load_format = "bitsandbytes", "auto"
        if self.max_model_len in ("auto", -1):
            self.max_model_len = "auto"
        elif self.max_model_len is not None:
            self.max_model_len = checks.integer("max_model_len", self.max_model_len, low=2)
        for name in ("num_threads", "max_num_seqs", "max_num_batched_tokens", "max_image_tokens"):
            if getattr(self, name) is not None:
                setattr(self, name, checks.integer(name, getattr(self, name), low=1))
        if self.num_threads is not None and self.backend == "torch":
            raise InputError("num_threads is for the native back end; call torch.set_num_threads")
        if self.slim_weights and (self.backend == "torch" or self.dtype == "float32"):
            raise InputError("slim_weights is for bfloat16 on the native back end")
        checks.number("cpu_offload_gb", self.cpu_offload_gb, low=0)
        if self.device == "cuda" and self.needs_cpu:
            raise InputError(f"device='cuda' cannot be used: {self.needs_cpu}")
        if self.kv_cache_memory_bytes is not None:
            size = checks.positive("kv_cache_memory_bytes", self.kv_cache_memory_bytes)
            self.kv_cache_memory_bytes = int(size)
        if self.gpu_memory_utilization is not None:
            checks.positive("gpu_memory_utilization", self.gpu_memory_utilization, high=1)
        if self.seed is not None:
            self.seed = checks.integer("seed", self.seed)
        checks.integer("max_logprobs", self.max_logprobs, low=-1)
        checks.number("mm_processor_cache_gb", self.mm_processor_cache_gb, low=0)
        self._check_constraints()
        self._check_parallelism()
        check_kinds(self)
        self.speculation = _speculation(self.speculative_config)

    @property
    def needs_cpu(self) -> str | None:
        """Why no GPU can honour these options."""
        asked = {
            "backend='native'": self.backend == "native",
            "num_threads": self.num_threads,
            "quantization='w8a8'": self.quantization == "w8a8",
            "slim_weights": self.slim_weights,
            "cpu_offload_gb": self.cpu_offload_gb,
        }
        return next((f"{name} is not supported on a GPU" for name in asked if asked[name]), None)

    def _check_parallelism(self) -> None:
        for name in ("tensor_parallel_size", "data_parallel_size"):
            setattr(self, name, checks.integer(name, getattr(self, name), low=1, high=MAX_RANKS))
        checks.one_of("mm_encoder_tp_mode", self.mm_encoder_tp_mode, ("weights", "data"))
        ranks = self.tensor_parallel_size * self.data_parallel_size
        backends = ("uni", "mp", "ray") if ranks == 1 else ("mp", "ray")
        self.distributed_executor_backend = self.distributed_executor_backend or backends[0]
        where = "" if ranks == 1 else f"with {ranks} ranks, "
        checks.one_of(
            f"{where}distributed_executor_backend", self.distributed_executor_backend, backends
        )

    def _check_constraints(self) -> None:
        keys = ("backend", "reasoning_parser", *JSON_SWITCHES)
        given = checks.mapping("structured_outputs_config", self.structured_outputs_config, keys)
        self.structured_outputs_config = {
            key: checks.boolean(key, given[key]) for key in JSON_SWITCHES if key in given
        }
        self.reasoning_parser = self.reasoning_parser or given.get("reasoning_parser") or None
        checks.one_of("reasoning_parser", self.reasoning_parser, (None, "qwen3", "deepseek_r1"))


def check_kinds(options: Any) -> None:
    """Of a dataclass whose fields `option` made. A path becomes a string."""
    for entry in fields(options):
        name, kind, value = entry.name, entry.metadata.get("kind"), getattr(options, entry.name)
        if kind is dict:
            checks.mapping(name, value)
        elif kind is list:
            for item in checks.items(name, value):
                checks.string(f"each of {name}", item)
        elif kind is bool:
            checks.boolean(name, value)
        elif kind is str and not isinstance(value, bool | None):
            setattr(options, name, _text(name, value))


def _speculation(config: object) -> Speculation | None:
    keys = ("method", "model", "num_speculative_tokens", "prompt_lookup_min", "prompt_lookup_max")
    given = {
        k: v for k, v in checks.mapping("speculative_config", config, keys).items() if v is not None
    }
    if not given:
        return None
    checks.one_of("speculative_config's model", given.get("model"), (None, "ngram", "[ngram]"))
    method = given.get("method", "ngram" if "model" in given else None)
    checks.one_of("speculative_config's method", method, ("ngram",))
    # As in vLLM, either bound alone is both, and with neither they are 5.
    longest = given.get("prompt_lookup_max", given.get("prompt_lookup_min", 5))
    shortest = checks.integer("prompt_lookup_min", given.get("prompt_lookup_min", longest), low=1)
    return Speculation(
        checks.integer("num_speculative_tokens", given.get("num_speculative_tokens"), 1, 64),
        shortest,
        checks.integer("prompt_lookup_max", longest, low=shortest, high=256),
    )


def _same(replicas: str, ranks: str | None) -> str:
    if ranks not in (None, replicas):
        raise InputError("data_parallel_backend and distributed_executor_backend must be the same")
    return replicas


def _text(name: str, value: object) -> str:
    return checks.string(name, os.fspath(value) if isinstance(value, os.PathLike) else value)
