"""What a checkpoint says about generating: its end tokens and its sampling defaults."""

from pathlib import Path
from typing import Any

from foveal.errors import InputError, ModelError
from foveal.hub.settings import Settings
from foveal.models.base import Family
from foveal.models.ocr_recipe import OcrRecipe
from foveal.options import EngineOptions
from foveal.prompts.tokenizer import Tokenizer
from foveal.sampling_params import SamplingParams
from foveal.utils import checks
from foveal.weights.gguf.model import END_TOKENS, is_gguf, read_settings

FILE = "generation_config.json"
FIELDS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "max_new_tokens",
)


def read_eos_ids(folder: Path, config: Settings, tokenizer: Tokenizer, family: Family) -> set[int]:
    """Checkpoints scatter their end tokens over several files, and any of them ends an answer."""
    named = (*family.stop_tokens, *END_TOKENS * is_gguf(folder))
    ids = {tokenizer.eos_token_id, *map(tokenizer.added_token_id, named)}
    for settings in (config, config.section("text_config"), read_settings(folder, FILE, False)):
        value = settings.values.get("eos_token_id")
        ids.update(value if isinstance(value, list) else [value])
    return {id_ for id_ in ids if isinstance(id_, int)}


def own_recipe(family: Family, tokenizer: Tokenizer) -> OcrRecipe | None:
    """The family's recipe for documents, if this checkpoint is one that it is for."""
    token = family.ocr and family.ocr.needs_token
    return None if token and tokenizer.added_token_id(token) is None else family.ocr


def read_sampling_defaults(folder: Path, options: EngineOptions) -> dict[str, Any]:
    """Keywords for SamplingParams."""
    if options.generation_config == "vllm":
        values = {}
    elif options.generation_config == "auto":
        values = dict(read_settings(folder, FILE, required=False).values)
    else:
        values = dict(Settings.read(Path(options.generation_config) / FILE).values)
    values |= checks.mapping(
        "override_generation_config", options.override_generation_config, FIELDS
    )
    defaults = {name: values[name] for name in FIELDS if values.get(name) is not None}
    if "max_new_tokens" in defaults:
        defaults["max_tokens"] = defaults.pop("max_new_tokens")
    if suppressed := Settings(values, FILE).sizes("suppress_tokens", []):
        defaults["logit_bias"] = dict.fromkeys(suppressed, -100)
    try:
        SamplingParams(**defaults)
    except InputError as error:
        raise ModelError(f"{FILE}, with its overrides: {error}") from error
    return defaults
