"""All that makes one job's answers differ from another's, as the job file holds it."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from foveal.batch.digests import digest, file_digest
from foveal.batch.options import BatchOptions
from foveal.hub.layout import ADAPTER_CONFIG, ADAPTER_WEIGHTS, NAMED_TEMPLATES
from foveal.options import EngineOptions
from foveal.protocols.options import ProtocolOptions
from foveal.weights.gguf.model import is_gguf, open_gguf
from foveal.worker.model_spec import ModelSpec

# The options that bear on answers, and so must not change within a job.
ENGINE_SETTINGS = (
    *("tokenizer", "hf_overrides", "quantization", "seed", "reasoning_parser"),
    *("quantize_activations", "kv_cache_dtype", "tokenizer_revision", "runner", "pooler_config"),
    *("skip_special_tokens", "mm_encoder_quantization"),
    *("max_image_tokens", "mm_processor_kwargs", "media_io_kwargs", "structured_outputs_config"),
)
SERVER_SETTINGS = (
    "chat_template_content_format",
    "default_chat_template_kwargs",
    "tool_call_parser",
    "exclude_tools_when_tool_choice_none",
    "return_tokens_as_token_ids",
    "truncate_prompt_tokens",
    "openai_token_ids",
)
# A model's digest covers these files, beside the config, the tokenizer's and the weights.
MODEL_FILES = ("tokenizer_config.json", "*processor_config.json", "chat_template.*")
MODEL_SAMPLES = 512  # The samples of each file. Fine-tuning may change only some tensors.


def job_settings(
    asked: BatchOptions, spec: ModelSpec, protocol: ProtocolOptions, further: Mapping[str, Any]
) -> dict[str, Any]:
    """Defaults are left out, so that a later version can add an option and still resume a job."""
    engine, template = spec.options, spec.options.chat_template
    is_file = template and os.path.isfile(template)
    settings = {
        "model_digest": model_digest(spec),
        **{name: value for name, value in asdict(asked).items() if value is not None},
        **_unusual(engine, EngineOptions(engine.model), ENGINE_SETTINGS),
        **_unusual(protocol, ProtocolOptions(), SERVER_SETTINGS),
    }
    implied = {
        "adapter_digest": spec.adapter
        and files_digest([spec.adapter / ADAPTER_CONFIG, spec.adapter / ADAPTER_WEIGHTS]),
        "dtype": engine.dtype in ("float16", "float32") and engine.dtype,
        "chat_template": file_digest(Path(str(template)), MODEL_SAMPLES) if is_file else template,
        "generation_config": spec.sampling_defaults,
        **further,
    }
    settings |= {name: value for name, value in implied.items() if value}
    return dict(json.loads(json.dumps(settings, default=str)))


def model_digest(spec: ModelSpec) -> str:
    """Hashes the files, since a folder can move, and a name can come to mean other weights."""
    if is_gguf(spec.path):
        return files_digest(open_gguf(spec.path).files)
    weights, tokens = spec.layout.weight_files(spec.path), filter(Path.exists, token_files(spec))
    return files_digest(sorted({*small_files(spec), *weights, *tokens}))


def small_files(spec: ModelSpec) -> set[Path]:
    files = {spec.layout.config_file(spec.path), spec.layout.tokenizer_file(spec.path)}
    return files.union(*map(spec.path.glob, MODEL_FILES))


def token_files(spec: ModelSpec) -> list[Path]:
    """The older tokenizer files that a folder needs, and its named templates."""
    older = spec.layout.older_tokenizer_files(spec.path)
    return [*map(spec.path.joinpath, older), *sorted(spec.path.glob(NAMED_TEMPLATES))]


def files_digest(files: Iterable[Path]) -> str:
    return digest([file_digest(file, MODEL_SAMPLES) for file in files])


def _unusual(given: object, usual: object, names: tuple[str, ...]) -> dict[str, Any]:
    return {k: getattr(given, k) for k in names if getattr(given, k) != getattr(usual, k)}
