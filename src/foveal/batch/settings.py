"""All that makes one job's answers differ from another's, as the job file holds it."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from foveal.batch.digests import digest, file_digest
from foveal.batch.options import BatchOptions
from foveal.engine.generation_config import read_sampling_defaults
from foveal.hub.layout import ADAPTER_CONFIG, ADAPTER_WEIGHTS, NAMED_TEMPLATES, Layout
from foveal.options import EngineOptions
from foveal.protocols.options import ProtocolOptions
from foveal.weights.gguf.model import is_gguf, open_gguf
from foveal.worker.model_spec import locate_base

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
# A model's digest covers these files, beside the config, the tokenizer and the weights.
MODEL_FILES = ("tokenizer_config.json", "*processor_config.json", "chat_template.*")
MODEL_SAMPLES = 512  # The samples of each file. Fine-tuning may change only some tensors.


def job_settings(
    asked: BatchOptions, engine: EngineOptions, protocol: ProtocolOptions
) -> dict[str, Any]:
    """Defaults are left out, so that a later version can add an option and still resume a job."""
    (_, folder, adapter), template = locate_base(engine), engine.chat_template
    is_file = template and os.path.isfile(template)
    settings = {
        "model_digest": _model_digest(folder, engine),
        "token_files_digest": _token_files_digest(folder, engine),
        **{name: value for name, value in asdict(asked).items() if value is not None},
        **_unusual(engine, EngineOptions(engine.model), ENGINE_SETTINGS),
        **_unusual(protocol, ProtocolOptions(), SERVER_SETTINGS),
    }
    side_files = [] if is_gguf(folder) else _weights(folder, engine)[1]
    implied = {
        "side_files_digest": side_files
        and digest([file_digest(file, MODEL_SAMPLES) for file in side_files]),
        "adapter_digest": adapter
        and digest(
            [
                file_digest(adapter / name, MODEL_SAMPLES)
                for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)
            ]
        ),
        "dtype": engine.dtype in ("float16", "float32") and engine.dtype,
        "chat_template": file_digest(Path(str(template)), MODEL_SAMPLES) if is_file else template,
        "generation_config": read_sampling_defaults(folder, engine),
    }
    settings |= {name: value for name, value in implied.items() if value}
    return dict(json.loads(json.dumps(settings, default=str)))


def _unusual(given: object, usual: object, names: tuple[str, ...]) -> dict[str, Any]:
    return {k: getattr(given, k) for k in names if getattr(given, k) != getattr(usual, k)}


def _token_files_digest(folder: Path, options: EngineOptions) -> str:
    """Covers more tokenizer files. Jobs have stored `_model_digest`, so that one cannot grow."""
    if is_gguf(folder):
        return ""
    older = Layout(tokenizer=options.tokenizer_mode).older_tokenizer_files(folder)
    files = [*map(folder.joinpath, older), *sorted(folder.glob(NAMED_TEMPLATES))]
    return digest([file_digest(file, MODEL_SAMPLES) for file in files])


def _model_digest(folder: Path, options: EngineOptions) -> str:
    """Hashes the files, since a folder can move, and a name can come to mean other weights."""
    if is_gguf(folder):
        return digest([file_digest(file, MODEL_SAMPLES) for file in open_gguf(folder).files])
    layout = _layout(options)
    files = {layout.config_file(folder), layout.tokenizer_file(folder)}
    files.update(_weights(folder, options)[0], *map(folder.glob, MODEL_FILES))
    return digest([file_digest(file, MODEL_SAMPLES) for file in sorted(files)])


def _weights(folder: Path, options: EngineOptions) -> tuple[list[Path], list[Path]]:
    """The main files, and those beside `model.safetensors`, which `_model_digest` has never had."""
    files = [*_layout(options).weight_files(folder)]
    count = 1 if files and files[0].name == "model.safetensors" else len(files)
    return files[:count], files[count:]


def _layout(options: EngineOptions) -> Layout:
    return Layout(options.config_format, options.tokenizer_mode, options.load_format)
