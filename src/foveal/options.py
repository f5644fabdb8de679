"""The engine's options: the keywords of `LLM`, and the flags of the command line."""

import difflib
import os
import reprlib
from collections.abc import Iterable
from dataclasses import dataclass, fields
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from foveal import removed
from foveal.errors import InputError
from foveal.utils import checks
from foveal.utils.notices import warn_once
from foveal.utils.options import Options, option
from foveal.vllm_flags import ACCEPTED_FLAGS, REFUSED_FLAGS

DTYPE_ALIASES = {"half": "float16", "float": "float32"}
FORMATS = ("auto", "hf", "mistral")
LOAD_FORMATS = (*FORMATS, "safetensors", "bitsandbytes", "gguf", "dummy")
DTYPES = ("auto", "bfloat16", "float16", "float32")
IN_FLIGHT = ("w8a16", "w8a8", "w4a16", "fp8", "bitsandbytes")
# The other names only confirm a checkpoint's format, which its files tell anyway.
QUANTIZATIONS = (
    *IN_FLIGHT,
    "awq",
    "gptq",
    "auto-round",
    "compressed-tensors",
    "modelopt",
    "mxfp4",
    "gguf",
)
QUANTIZATION_ALIASES = {
    "awq_marlin": "awq",
    "auto_awq": "awq",
    "gptq_marlin": "gptq",
    "auto_gptq": "gptq",
    "moe_wna16": "gptq",
    "inc": "auto-round",
    "compressed_tensors": "compressed-tensors",
    "modelopt_fp4": "modelopt",
    "gpt_oss_mxfp4": "mxfp4",
}
MAX_RANKS = 256

# vLLM's options that one of ours expresses, with their types. `_fold_synonyms` tells how.
SYNONYMS: dict[str, type] = {
    **dict.fromkeys(("convert", "data_parallel_backend", "spec_method", "spec_model"), str),
    "spec_tokens": int,
}
# Each method of speculation, with the keys that only it takes.
SPECULATION_KEYS = {
    "auto": (),
    "none": (),
    "suffix": (),
    "ngram": ("prompt_lookup_min", "prompt_lookup_max"),
    "self_draft": (),
    "mtp": (),
    "draft_model": ("revision", "quantization"),
}
MOST_DRAFTS = 31  # For one sequence in one step, unless a number is given.
SPECULATION_ALIASES = {"[ngram]": "ngram"} | {
    f"{family}_mtp": "mtp" for family in ("qwen3_5", "qwen3_next", "glm_ocr", "gemma4")
}
JSON_SWITCHES = ("disable_any_whitespace", "disable_additional_properties")


class Speculation(NamedTuple):
    method: str = "auto"
    tokens: int = MOST_DRAFTS
    sizes: range = range(0)  # The lengths of the n-grams that the method ngram looks up.
    # These three are a draft model's.
    model: str = ""
    revision: str | None = None
    quantization: str | None = None

    @property
    def wants_head(self) -> bool:
        """Whether a draft head that comes with the model is loaded."""
        return self.method in ("auto", "mtp") and not self.model


@dataclass
class EngineOptions(Options):
    model: str
    tokenizer: str | None = option(None, str, "where the tokenizer is, if not with the model")
    tokenizer_mode: str = option("auto", str, "tokenizer.json or tekken.json", choices=FORMATS)
    config_format: str = option("auto", str, "config.json or params.json", choices=FORMATS)
    load_format: str = option("auto", str, "which weights to read", choices=LOAD_FORMATS)
    revision: str | None = option(None, str, "a branch, tag or commit on the hub")
    tokenizer_revision: str | None = option(None, str, "the tokenizer's, if it is another")
    download_dir: str | None = option(None, str, "the hub cache to use")
    hf_token: str | bool | None = option(None, str, "for a gated model", also=(True, False))
    hf_overrides: dict[str, Any] | None = option(None, dict, "changes to config.json")
    runner: str = option(
        "auto", str, "pooling embeds or scores", choices=("auto", "generate", "pooling")
    )
    pooler_config: dict[str, Any] | None = option(None, dict, 'such as {"pooling_type": "MEAN"}')
    dtype: Any = option("auto", str, "auto is bfloat16, and float16 needs a GPU", choices=DTYPES)
    quantization: str | None = option(None, str, "quantize while loading", choices=QUANTIZATIONS)
    quantize_activations: bool | None = option(
        None, bool, "round the inputs of quantized layers to 8 bits (default: by format)"
    )
    mm_encoder_quantization: str | None = option(
        None, str, "run the vision tower in 8 bits, on a CPU", choices=("int8",)
    )
    device: str = option("auto", str, "where the model runs", choices=("auto", "cpu", "cuda"))
    enforce_eager: bool = option(False, bool, "on a GPU, capture no CUDA graphs")
    async_scheduling: bool = option(True, bool, "on a GPU, prepare a step while the last one runs")
    backend: str = option("auto", str, "whose kernels run", choices=("auto", "native", "torch"))
    num_threads: int | None = option(None, int, "per rank (default: OMP_NUM_THREADS or all)", low=1)
    tensor_parallel_size: int = option(1, int, "ranks that split the model", low=1, high=MAX_RANKS)
    data_parallel_size: int = option(1, int, "replicas of the model", low=1, high=MAX_RANKS)
    mm_encoder_tp_mode: str = option(
        "weights", str, "ranks split the tower, or share out images", choices=("weights", "data")
    )
    distributed_executor_backend: str | None = option(None, str, "mp (this host), ray or uni")
    seed: int | None = option(0, int, "seeds the requests that bring no seed", also=[None])
    max_model_len: int | str | None = option(
        None, int, "the context; auto is the most that fits", low=2, also=["auto"]
    )
    max_num_seqs: int | None = option(None, int, "that run at once (default: 64; GPU: 256)", low=1)
    max_num_batched_tokens: int | None = option(
        None, int, "in one step (default: 512; GPU: 4096)", low=1
    )
    scheduling_policy: str = option(
        "priority", str, "fcfs refuses priorities", choices=("priority", "fcfs")
    )
    max_logprobs: int = option(20, int, "the most logprobs per token; -1 is no limit", low=-1)
    kv_cache_memory_bytes: int | None = option(None, int, "the KV cache's ceiling", low=1)
    kv_cache_dtype: str = option(
        "auto",
        str,
        "int8 halves the KV cache, and is Whisper's default on a CPU; fp8 means it too",
        choices=("auto", "int8"),
    )
    gpu_memory_utilization: float | None = option(
        None, float, "the share of memory to use (default on a GPU: 0.92)", low=1e-9, high=1
    )
    skip_mm_profiling: bool = option(False, bool, "on a GPU, set nothing aside for the tower")
    cpu_offload_gb: float = option(0, float, "on a GPU, only 0 is supported", low=0)
    enable_prefix_caching: bool = option(True, bool, "reuse the KV of a prompt's known start")
    prefix_cache_dir: str | None = option(None, str, "keep long prompts' KV here, across restarts")
    prefix_cache_gb: float = option(16, float, "GiB that prefix_cache_dir may hold", low=1e-9)
    speculative_config: dict[str, Any] | None = option(
        None, dict, 'drafts are on; {"method": "none"} turns them off'
    )
    screened_head: bool = option(True, bool, "find greedy tokens by an 8-bit copy of the head")
    enable_lora: bool = option(False, bool, "let a request ask for a LoRA adapter")
    bundled_adapter: str | None = option(
        None, str, "for an adapter in the model's own folder", choices=("apply", "ignore")
    )
    max_cpu_loras: int = option(16, int, "adapters that stay loaded between requests", low=1)
    limit_mm_per_prompt: dict[str, Any] | None = option(None, dict, 'such as {"image": 4}')
    language_model_only: bool = option(False, bool, "refuse all input but text")
    mm_processor_kwargs: dict[str, Any] | None = option(None, dict, "image and video options")
    max_image_tokens: int | None = option(None, int, "shrink each image to this many tokens", low=1)
    media_io_kwargs: dict[str, Any] | None = option(None, dict, "a video's num_frames or fps")
    mm_processor_cache_gb: float = option(0.25, float, "GiB of processed images to keep", low=0)
    enable_mm_embeds: bool = option(False, bool, "accept image embeddings in place of images")
    allowed_local_media_path: str = option("", str, "the folder that file:// URLs may read")
    allowed_media_domains: list[str] | None = option(None, list, "the only hosts of media URLs")
    public_media_only: bool = option(False, bool, "refuse media URLs to private addresses")
    chat_template: str | None = option(None, str, "a Jinja template, or the path of one")
    generation_config: str = option("auto", str, "auto, a folder with the file, or vllm for none")
    override_generation_config: dict[str, Any] | None = option(None, dict, "sampling defaults")
    skip_special_tokens: bool | None = option(
        None, bool, "leave them out of answers (default: on, but for Docling's)"
    )
    reasoning_parser: str | None = option(
        None,
        str,
        "the format of thoughts, to set them apart",
        choices=(
            *("qwen3", "deepseek_r1", "glm45", "olmo3"),
            *("gemma4", "granite", "mistral", "openai_gptoss"),
        ),
    )
    structured_outputs_config: dict[str, Any] | None = option(
        None, dict, 'defaults for JSON, such as {"disable_any_whitespace": true}'
    )

    @classmethod
    def from_keywords(cls, model: str | os.PathLike[str], **keywords: Any) -> "EngineOptions":
        own = [entry.name for entry in fields(cls)]
        _fold_synonyms(keywords)
        cls.require_known(keywords)
        for name, value in keywords.items():
            if (refused := REFUSED_FLAGS.get(name)) and value not in refused.idle:
                raise InputError(f"{name}={reprlib.repr(value)} is not supported: {refused.reason}")
            if name in ACCEPTED_FLAGS and value is not None and value is not False:
                warn_once(f"%s has no effect: {ACCEPTED_FLAGS[name].reason}", name)
        # As in vLLM, None asks for the default.
        given = {k: v for k, v in keywords.items() if k in own and v is not None}
        name = os.fspath(model) if isinstance(model, os.PathLike) else model
        return cls(checks.string("model", name), **given)

    @classmethod
    def keywords(cls) -> list[str]:
        """Its own options, and all of vLLM's that it knows."""
        return [*(entry.name for entry in fields(cls)), *SYNONYMS, *ACCEPTED_FLAGS, *REFUSED_FLAGS]

    @classmethod
    def require_known(cls, names: Iterable[str]) -> None:
        if unknown := set(names).difference(cls.keywords()):
            removed.refuse("option", sorted(unknown))
            close = difflib.get_close_matches(min(unknown), cls.keywords(), 1, cutoff=0.8)
            hint = f"; did you mean {close[0]}?" if close else ""
            raise InputError(f"the option {min(unknown)} is not supported{hint}")

    def __post_init__(self) -> None:
        self._respell()
        super().__post_init__()
        removed.refuse("parameter", self.pooler_config or ())
        if self.load_format == "bitsandbytes":  # The files are the same as ever.
            name = "with that load_format, quantization"
            checks.one_of(name, self.quantization, (None, "bitsandbytes"))
            self.quantization, self.load_format = "bitsandbytes", "auto"
        if self.quantize_activations and self.dtype == "float32":
            raise InputError("quantize_activations cannot go with float32, whose inputs are exact")
        if self.num_threads is not None and self.backend == "torch":
            raise InputError("num_threads is for the native back end; call torch.set_num_threads")
        if self.kv_cache_dtype != "auto" and self.backend == "torch":
            raise InputError("an 8-bit kv_cache_dtype is for the native back end")
        if self.prefix_cache_dir and (self.backend == "torch" or not self.enable_prefix_caching):
            raise InputError("prefix_cache_dir needs the native back end and enable_prefix_caching")
        if self.device == "cuda" and self.needs_cpu:
            raise InputError(f"device='cuda' cannot be used: {self.needs_cpu}")
        ranks = self.tensor_parallel_size * self.data_parallel_size
        backends = ("uni", "mp", "ray") if ranks == 1 else ("mp", "ray")
        self.distributed_executor_backend = backend = (
            self.distributed_executor_backend or backends[0]
        )
        where = "" if ranks == 1 else f"with {ranks} ranks, "
        checks.one_of(f"{where}distributed_executor_backend", backend, backends)
        self.speculation = _speculation(self.speculative_config)
        # Elsewhere a row's bits depend on the others, so drafts would let the clock change answers.
        if self.speculation.method == "auto" and (self.device == "cuda" or self.backend == "torch"):
            self.speculation = Speculation("none")

    @property
    def needs_cpu(self) -> str | None:
        """The reason why no GPU can honour these options, if there is one."""
        asked = {
            "backend='native'": self.backend == "native",
            "num_threads": self.num_threads,
            "quantization='w8a8'": self.quantization == "w8a8",
            "mm_encoder_quantization": self.mm_encoder_quantization,
            "kv_cache_dtype": self.kv_cache_dtype != "auto",
            "cpu_offload_gb": self.cpu_offload_gb,
            "prefix_cache_dir": self.prefix_cache_dir,
        }
        return next((f"{name} is not supported on a GPU" for name in asked if asked[name]), None)

    def for_draft_model(self) -> "EngineOptions | None":
        """The options that load the draft model, if there is one."""
        if not (draft := self.speculation).model:
            return None
        shared = ("download_dir", "hf_token", "dtype", "device", "backend", "num_threads")
        options = {name: getattr(self, name) for name in shared}
        options |= {"revision": draft.revision, "quantization": draft.quantization}
        options["speculative_config"] = {"method": "none"}
        # Whatever a draft model proposes, the answers are the same.
        return EngineOptions(draft.model, bundled_adapter="ignore", **options)

    def for_one_request(self) -> "EngineOptions":
        if self.data_parallel_size > 1:
            raise InputError("data_parallel_size must be 1 for one request at a time")
        return self

    def _respell(self) -> None:
        """Turns the other spellings that vLLM takes into the declared ones."""
        self.dtype = str(self.dtype).removeprefix("torch.")
        self.dtype = DTYPE_ALIASES.get(self.dtype, self.dtype)
        if isinstance(name := self.quantization, str):
            self.quantization = QUANTIZATION_ALIASES.get(name.lower(), name.lower())
        if self.kv_cache_dtype in ("fp8", "fp8_e4m3", "fp8_e5m2"):
            self.kv_cache_dtype = "int8"
        self.max_model_len = "auto" if self.max_model_len == -1 else self.max_model_len
        if (size := self.kv_cache_memory_bytes) is not None:  # Scripts write 4e9.
            self.kv_cache_memory_bytes = int(checks.positive("kv_cache_memory_bytes", size))
        keys = ("backend", "reasoning_parser", *JSON_SWITCHES)
        given = checks.mapping("structured_outputs_config", self.structured_outputs_config, keys)
        self.structured_outputs_config = {
            key: checks.boolean(key, given[key]) for key in JSON_SWITCHES if key in given
        }
        self.reasoning_parser = self.reasoning_parser or given.get("reasoning_parser") or None


def _speculation(config: object) -> Speculation:
    name, common = "speculative_config", ("method", "model", "num_speculative_tokens")
    known = checks.mapping(name, config, [*common, *chain(*SPECULATION_KEYS.values())])
    given = {key: value for key, value in known.items() if value is not None}
    model = given.get("model", "")
    model = checks.string(f"{name}'s model", str(model) if isinstance(model, Path) else model)
    model = SPECULATION_ALIASES.get(model, model)
    implied = model if model in ("", *SPECULATION_KEYS) else "draft_model"
    method = checks.string(f"{name}'s method", given.get("method", implied or "auto"))
    method = SPECULATION_ALIASES.get(method, method)
    checks.one_of(f"{name}'s method", method, SPECULATION_KEYS)
    names_assistant = (method, implied) == ("mtp", "draft_model")
    own = SPECULATION_KEYS[implied if names_assistant else method]
    checks.mapping(f"with the method {method}, {name}", given, [*common, *own])
    if implied not in ("", method) and not names_assistant:
        raise InputError(f"{name}'s model={model!r} does not go with the method {method}")
    tokens = checks.integer("num_speculative_tokens", given.get(common[-1], MOST_DRAFTS), 1, 64)
    if method == "draft_model" or names_assistant:
        if model in ("", "draft_model"):
            raise InputError(f"{name} needs the name of the draft model, as its model")
        return Speculation(method, tokens, range(0), model, *map(given.get, own))
    if method != "ngram":
        return Speculation(method, tokens)
    # As in vLLM, either bound alone is both, and with neither they are 5.
    longest = given.get("prompt_lookup_max", given.get("prompt_lookup_min", 5))
    shortest = checks.integer("prompt_lookup_min", given.get("prompt_lookup_min", longest), low=1)
    longest = checks.integer("prompt_lookup_max", longest, low=shortest, high=256)
    return Speculation(method, tokens, range(shortest, longest + 1))


def _fold_synonyms(keywords: dict[str, Any]) -> None:
    convert = keywords.get("convert") or "auto"
    checks.one_of("convert", convert, ("auto", "none", "embed"))
    if convert == "embed":
        checks.one_of("with convert, runner", keywords.get("runner"), (None, "auto", "pooling"))
        keywords["runner"] = "pooling"
    if backend := keywords.get("data_parallel_backend"):
        name = "distributed_executor_backend"
        checks.one_of(f"with data_parallel_backend, {name}", keywords.get(name), (None, backend))
        keywords[name] = backend
    keys = {"spec_method": "method", "spec_model": "model", "spec_tokens": "num_speculative_tokens"}
    if short := {key: keywords[name] for name, key in keys.items() if keywords.get(name)}:
        keywords["speculative_config"] = {**(keywords.get("speculative_config") or {}), **short}
