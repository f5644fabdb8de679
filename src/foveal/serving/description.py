"""What a model is and needs, from its config and its files' headers, without loading it."""

import logging
import math
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from foveal.constraints.reasoning import PARSERS
from foveal.errors import FovealError
from foveal.hub.layout import MISTRAL_TOKENIZER
from foveal.hub.stores import StoredModel
from foveal.models.processor import Processor
from foveal.options import EngineOptions
from foveal.prompts.tools import PHI_SIGN
from foveal.weights.checkpoint import Checkpoint
from foveal.weights.quant import read_method
from foveal.worker.model_spec import ModelSpec
from foveal.worker.weights_plan import machine_bytes

logger = logging.getLogger("foveal")


class Description(NamedTuple):
    problem: str = ""  # Why Foveal cannot run the model. If there is one, the rest is empty.
    kind: str = ""  # chat, completion, ocr, transcription, embedding or reranker.
    capabilities: tuple[str, ...] = ()  # In Ollama's words, where it has one.
    modalities: tuple[str, ...] = ()  # What it takes beside text.
    ocr_prompt: str | None = None
    format: str = ""
    family: str = ""
    parameters: int = 0
    quantization: str = ""
    context: int = 0
    width: int = 0
    memory: int = 0  # The bytes of the weights, once they are loaded.
    fits: bool = False  # Whether this machine could hold them, with nothing else running.


_KNOWN: dict[str, tuple[object, Description]] = {}  # By name, with what each depends on.


def describe(model: StoredModel, options: EngineOptions | None = None) -> Description:
    """Never raises. A model is read again only once its files have changed."""
    options = replace(options, model=model.name) if options else EngineOptions(model.name)
    version, description = _KNOWN.get(model.name, (None, Description()))
    if version != (model, options):
        description = describe_spec(ModelSpec(model.path, options, offline=True))
        _KNOWN[model.name] = (model, options), description
    return description


def describe_spec(spec: ModelSpec) -> Description:
    try:
        return _described(spec if spec.adapter else spec.with_adapter())
    except (FovealError, OSError) as error:
        return Description(str(error))
    except Exception as error:  # One odd model must not hide the others.
        logger.debug("%s cannot be described", spec.path, exc_info=True)
        return Description(f"{spec.path} cannot be read: {error!r}")


def _described(spec: ModelSpec) -> Description:
    config, outline = spec.config, spec.outline()
    text = config.section("text_config").with_defaults(config.values)
    kind, capabilities = _abilities(spec, modalities := _modalities(spec))
    context = text.get("max_position_embeddings", text.get("max_target_positions", 0))
    dense = spec.pooling.dense if spec.pooling else ()
    return Description(
        kind=kind,
        capabilities=capabilities,
        modalities=modalities,
        ocr_prompt=spec.recipe.prompt if spec.recipe else None,
        format="gguf" if spec.gguf else "safetensors",
        family=text.get("model_type", "").removesuffix("_text"),
        parameters=outline.checkpoint.parameters,
        quantization=_quantization(spec, outline.checkpoint),
        context=min(context, spec.pooling.max_length) if spec.pooling else context,
        width=dense[-1].outputs if dense else text.get("hidden_size", text.get("d_model", 0)),
        memory=(memory := outline.bytes_with(spec.options)),
        fits=memory <= machine_bytes(spec.options),
    )


def _modalities(spec: ModelSpec) -> tuple[str, ...]:
    """The processor itself would tell, but it needs the tokenizer, which takes up to a second."""
    if not (kind := spec.family.processor):
        return ()

    def has(method: str) -> bool:
        return getattr(kind, method, None) not in (None, getattr(Processor, method))

    sees = has("process") or not isinstance(kind, type)
    hears = has("process_audio") and (not sees or spec.config.values.get("audio_config"))
    taken = {"image": sees, "video": has("process_video"), "audio": hears}
    return tuple(name for name, is_taken in taken.items() if is_taken)


def _abilities(spec: ModelSpec, modalities: tuple[str, ...]) -> tuple[str, tuple[str, ...]]:
    pooling = spec.pooling
    if spec.family.assistant:
        raise FovealError(f"{spec.options.model} only drafts for another model")
    if modalities == ("audio",):  # The families that hear and do not see are all transcribers.
        return "transcription", ("transcription",)
    senses = {"vision": "image" in modalities, "audio": "audio" in modalities}
    if pooling:
        kind = "reranker" if pooling.is_cross_encoder else "embedding"
        own = {"embedding": not pooling.is_cross_encoder, "rerank": True, **senses}
    else:
        template = "".join(spec.chat_templates.values())
        is_tekken = spec.layout.tokenizer_file(spec.path).name == MISTRAL_TOKENIZER
        kind = "ocr" if spec.recipe else "chat" if template or is_tekken else "completion"
        own = {
            "completion": True,
            **senses,
            "tools": is_tekken or "tool_call" in template or PHI_SIGN in template,
            "thinking": any(markers.opening[0] in template for markers in PARSERS.values()),
        }
    return kind, tuple(name for name, has in own.items() if has)


def _quantization(spec: ModelSpec, checkpoint: Checkpoint) -> str:
    """The format's name, or else the type that most weights have."""
    if method := read_method(spec.config):
        return method
    if spec.gguf:
        tensors, mix = spec.gguf.header.tensors, spec.gguf.mix
    else:
        tensors, mix = checkpoint.plain_tensors(), ""
    weights = Counter[str]()
    for tensor in tensors.values():
        weights[tensor.dtype] += math.prod(tensor.shape)
    return mix or max(weights, key=weights.__getitem__, default="")
