"""Whether a checkpoint embeds or scores, and how. sentence-transformers' files tell."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, TypeAlias

from foveal.errors import InputError, ModelError
from foveal.hub.layout import MODULE_CONFIG, MODULES, read_modules
from foveal.hub.settings import Settings
from foveal.models import HEADLESS, RERANKER
from foveal.models.base import Family
from foveal.models.dense import DenseConfig
from foveal.options import EngineOptions
from foveal.utils import checks
from foveal.weights.gguf.header import Header
from foveal.weights.gguf.model import is_gguf, open_gguf
from foveal.weights.gguf.pooled import DENSE

Method: TypeAlias = Literal["cls", "mean", "max", "last"]

# By their names in sentence-transformers' newer files, and by the switches of its older ones.
METHODS: dict[str, Method] = {
    **dict.fromkeys(("cls", "pooling_mode_cls_token"), "cls"),
    **dict.fromkeys(("mean", "pooling_mode_mean_tokens"), "mean"),
    **dict.fromkeys(("max", "pooling_mode_max_tokens"), "max"),
    **dict.fromkeys(("lasttoken", "pooling_mode_lasttoken"), "last"),
}
CONFIG_KEYS = ("pooling_type", "seq_pooling_type", "use_activation", "dimensions", "prompts")
ORDER = re.compile(r"(Transformer )?((Pooling (Dense )*)?(Normalize )?|LogitScore )")
UNBOUNDED = 1 << 30  # A tokenizer's config has a larger number where it means no limit.


@dataclass(frozen=True)
class Pooling:
    method: Method
    is_cross_encoder: bool = False  # Such a model scores a pair of texts, and embeds nothing.
    use_activation: bool = True  # An embedding is normalized, and a score goes through a sigmoid.
    dense: Sequence[DenseConfig] = ()
    # A decoder's score may be the logit of the last of these, less that of the one before.
    score_tokens: Sequence[int | str] = ()
    dimensions: int | None = None
    max_length: int = UNBOUNDED
    lowers_case: bool = False
    prompt: str = ""  # It precedes every text.
    prompts: Mapping[str, str] = field(default_factory=dict)  # Those that a request can name.
    # Whether a text goes through the chat template, and then whether the answer's turn is opened.
    is_chat: bool = False
    adds_generation_prompt: bool = False


def read_pooling(
    folder: Path, config: Settings, family: Family, options: EngineOptions
) -> Pooling | None:
    """Returns None for a model that is to generate."""
    is_decoder = family.task == "generate"
    if options.runner == "generate" and not is_decoder:
        raise ModelError("runner='generate' cannot be used: this model is an encoder")
    listed = [] if options.runner == "generate" else read_modules(folder)
    modules = {module.kind: folder / module.path for module in listed}
    architectures = {*map(str, config.get("architectures", [""]))}
    is_headless = not architectures.isdisjoint(HEADLESS)
    declared = open_gguf(folder).pooling if is_gguf(folder) else None
    is_implied = options.runner == "auto" and (modules or declared or is_headless or not is_decoder)
    if not (options.runner == "pooling" or is_implied):
        if options.pooler_config:
            raise InputError("pooler_config needs a model that embeds: add runner='pooling'")
        return None

    _require_known([module.kind for module in listed])
    pooling = Pooling("last" if is_decoder else "cls", max_length=_max_length(folder))
    if "LogitScore" in modules and architectures.isdisjoint([RERANKER, "Qwen3ForCausalLM"]):
        raise ModelError(f"{MODULES}: the module LogitScore is supported only after Qwen3")
    if family.task == "score" or RERANKER in architectures or "LogitScore" in modules:
        if "Dense" in modules:
            raise ModelError(f"{MODULES}: a cross-encoder with a Dense module is not supported")
        tokens = _score_tokens(config, modules.get("LogitScore")) if is_decoder else []
        # vLLM's way to name the tokens implies its sigmoid.
        squashes = bool(config.values.get("classifier_from_token")) or _squashes(folder, config)
        pooling = replace(
            pooling, is_cross_encoder=True, use_activation=squashes, score_tokens=tokens
        )
        if not is_decoder:
            config.require("classifier_pooling", "cls", "mean")  # Only ModernBERT has this key.
            pooling = replace(pooling, method=METHODS[config.get("classifier_pooling", "cls")])
    elif "Pooling" in modules:
        method = _read_method(Settings.read(modules["Pooling"] / MODULE_CONFIG))
        dense = [DenseConfig.read(folder / each.path) for each in listed if each.kind == "Dense"]
        pooling = replace(
            pooling, method=method, use_activation="Normalize" in modules, dense=dense
        )
    elif declared:
        pooling = replace(pooling, method=METHODS[declared])
    if is_gguf(folder) and "Gemma3TextModel" in architectures:
        pooling = replace(pooling, dense=_stored_dense(open_gguf(folder).header))
    pooling = _overridden(_with_text_settings(pooling, folder), options.pooler_config)
    if is_decoder and pooling.method != "last":
        raise ModelError(f"a decoder can pool its last token, but not by {pooling.method}")
    return pooling


def _require_known(kinds: Sequence[str]) -> None:
    if unknown := {*kinds} - {"Transformer", "Pooling", "Dense", "Normalize", "LogitScore"}:
        raise ModelError(f"{MODULES}: the module {min(unknown)} is not supported")
    if not ORDER.fullmatch("".join(f"{kind} " for kind in kinds)):
        raise ModelError(f"{MODULES}: the order {', '.join(kinds)} is not supported")


def _stored_dense(header: Header) -> list[DenseConfig]:
    """EmbeddingGemma's, which the converter keeps only if it is asked to."""
    if not any(f"{name}.weight" in header.tensors for name in DENSE):
        raise ModelError(
            f"{header.path} lacks EmbeddingGemma's Dense modules, so its vectors would not be the "
            "model's. Take a file that was converted with --sentence-transformers-dense-modules"
        )
    return [DenseConfig(n, header.shape(f"{n}.weight")[0], False, "Identity") for n in DENSE]


def _read_method(config: Settings) -> Method:
    config.require("include_prompt", True)
    switches = [key for key, is_on in config.values.items() if is_on and "pooling_mode_" in key]
    modes = config.values.get("pooling_mode") or switches
    names = [*map(str, modes)] if isinstance(modes, list) else [str(modes)]
    if len(names) != 1 or names[0] not in METHODS:
        raise ModelError(f"pooling by {' and '.join(names) or 'nothing'} is not supported")
    return METHODS[names[0]]


def _score_tokens(config: Settings, module: Path | None) -> Sequence[int | str]:
    """vLLM's `hf_overrides` name them, or else a LogitScore module does."""
    if named := config.get("classifier_from_token", list[str]()):
        config.require("method", "from_2_way_softmax")
        if len(named) != 2:
            raise ModelError('classifier_from_token must list two tokens, as in ["no", "yes"]')
        return named
    if not module:
        return []
    own = Settings.read(module / MODULE_CONFIG)
    own.require_present("true_token_id")
    keys = ("false_token_id", "true_token_id")
    return [own.get(key, 0) for key in keys if own.values.get(key) is not None]


def _max_length(folder: Path) -> int:
    tokenizer = Settings.read(folder / "tokenizer_config.json", required=False)
    longest = min(tokenizer.positive("model_max_length", UNBOUNDED), UNBOUNDED)
    return _transformer_settings(folder).size("max_seq_length", int(longest))


def _squashes(folder: Path, config: Settings) -> bool:
    """Each version of sentence-transformers has stored a score's activation in a new place."""
    name = (
        _model_settings(folder).get("activation_fn", "")
        or config.section("sentence_transformers").get("activation_fn", "")
        or config.get("sbert_ce_default_activation_function", "Sigmoid")
    )
    if (kind := name.rpartition(".")[2]) not in ("Sigmoid", "Identity"):
        raise ModelError(f"the score's activation {name} is not supported")
    return kind == "Sigmoid"


def _with_text_settings(pooling: Pooling, folder: Path) -> Pooling:
    model, transformer = _model_settings(folder), _transformer_settings(folder)
    template = transformer.section("processing_kwargs").section("chat_template")
    template.require_only(["add_generation_prompt"])
    prompts = model.section("prompts")
    return replace(
        pooling,
        dimensions=model.get("truncate_dim", 0) or None,
        lowers_case=transformer.get("do_lower_case", False),
        prompt=prompts.get(model.get("default_prompt_name", ""), ""),
        prompts={name: prompts.get(name, "") for name in prompts.values},
        is_chat="message" in transformer.section("modality_config").values,
        adds_generation_prompt=template.get("add_generation_prompt", False),
    )


def _overridden(pooling: Pooling, config: object) -> Pooling:
    changes: dict[str, Any] = {}
    for key, value in checks.mapping("pooler_config", config, CONFIG_KEYS).items():
        if value is None:
            continue
        if key == "dimensions":
            changes[key] = checks.integer(key, value, low=1)
        elif key == "prompts":
            given = checks.mapping(key, value).items()
            named = {name: checks.string(f"the prompt {name!r}", text) for name, text in given}
            changes[key] = {**pooling.prompts, **named}
        elif key.endswith("pooling_type"):
            is_fixed = pooling.is_cross_encoder
            checks.one_of(
                key, value, [pooling.method.upper()] if is_fixed else ["CLS", "MEAN", "LAST"]
            )
            changes["method"] = value.lower()
        else:
            changes["use_activation"] = checks.boolean(key, value)
    return replace(pooling, **changes)


def _model_settings(folder: Path) -> Settings:
    return Settings.read(folder / "config_sentence_transformers.json", required=False)


def _transformer_settings(folder: Path) -> Settings:
    return Settings.read(folder / "sentence_bert_config.json", required=False)
