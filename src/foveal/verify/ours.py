"""Foveal's half of the comparison."""

import importlib.util
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from PIL import Image

from foveal.errors import InputError, ModelError
from foveal.inputs import Message
from foveal.media.views import View
from foveal.options import EngineOptions
from foveal.prompts.chat import ChatOptions
from foveal.prompts.tokenizer import TekkenTokenizer
from foveal.sampling_params import RequestOutputKind, SamplingParams
from foveal.serving.client import EngineClient, Submission
from foveal.utils import system
from foveal.utils.arrays import Floats
from foveal.utils.extras import needs_extra
from foveal.worker.model_spec import ModelSpec

ANSWER_TOKENS = 16
TOP_TOKENS = 5
SPARE_BYTES = 4 << 30


class Question(NamedTuple):
    """It has an image or a recording, or neither."""

    text: str
    image: Image.Image | None = None
    audio: Floats | None = None

    @property
    def modality(self) -> str:
        return "image" if self.image else "" if self.audio is None else "audio"

    def chat(self) -> list[Message]:
        """Builds it in a form that both Foveal and transformers take."""
        if not (kind := self.modality):
            return [{"role": "user", "content": self.text}]
        item, text = {"type": kind, kind: getattr(self, kind)}, {"type": "text", "text": self.text}
        if kind == "audio":  # A transcriber's template has no place for a user's text.
            return [{"role": "system", "content": [text]}, {"role": "user", "content": [item]}]
        return [{"role": "user", "content": [item, text]}]


@dataclass(frozen=True)
class Trace:
    raw_prompt: str | None  # For a model that takes no chat.
    prompt_ids: list[int]
    answer_ids: list[int]
    pixels: list[Floats]  # Each view's normalized pixels: [height, width, channel].
    features: Floats  # A recording's: [frame, mel bin].
    slots: list[int]  # The places in the prompt that take the embeddings.
    embeddings: Floats
    # For each position that is not a slot: the logprobs of the next token and the likeliest ones.
    logprobs: dict[int, dict[int, float]]


def require_packages(*names: str) -> None:
    if not all(map(importlib.util.find_spec, names)):
        raise InputError(needs_extra("foveal verify", "verify"))


def choose_dtype(spec: ModelSpec) -> str:
    """float32 reveals far smaller faults, so `auto` chooses it whenever the weights fit."""
    if spec.options.dtype != "auto":
        return "float32" if spec.options.dtype == "float32" else "bfloat16"
    parameters = spec.open_checkpoint().parameters
    return "float32" if 4 * parameters + SPARE_BYTES < system.available_memory() else "bfloat16"


def run_foveal(options: EngineOptions, question: Question) -> Trace:
    options = replace(options.for_one_request(), max_logprobs=TOP_TOKENS)
    client = EngineClient(ModelSpec.resolve(options))
    prompts, tokenizer = client.prompts, client.prompts.tokenizer
    raw, kind, processor = None, question.modality, prompts.media and prompts.media.processor
    if processor and processor.cross_attends and processor.speech:
        if kind != "audio":
            raise InputError("this model transcribes: add --audio, with a short recording")
        raw = processor.speech.prompt(None, False, question.text)
        prompt = prompts.from_prompt({"prompt": raw, "multi_modal_data": {kind: question.audio}})
    elif tokenizer.chat_template or isinstance(tokenizer, TekkenTokenizer):
        prompt = prompts.from_chat(question.chat(), ChatOptions())
    elif kind:
        raise InputError(
            f"this model has no chat template to place the {kind}: pass --chat-template"
        )
    else:
        prompt = prompts.from_prompt(raw := question.text)
    params = SamplingParams(
        temperature=0,
        max_tokens=ANSWER_TOKENS,
        ignore_eos=True,
        logprobs=TOP_TOKENS,
        prompt_logprobs=TOP_TOKENS,
        # transformers would take a slot in the answer for one more patch of the image.
        logit_bias=dict.fromkeys(prompts.media.slot_ids.values(), -100) if prompts.media else None,
        output_kind=RequestOutputKind.FINAL_ONLY,
    )
    with client.stream() as stream:
        stream.add([Submission("verify", lambda: prompt, params)])
        [output] = stream
    [choice] = output.outputs
    if choice.finish_reason == "error":
        raise ModelError("Foveal's logits are not finite, so there is nothing to compare")

    pixels, slots = [], []
    features = embeddings = np.empty((0, 0), np.float32)
    for placeholder in prompt.media:
        views = placeholder.item.views
        pixels = [v.patches(1).reshape(*v.grid(1), 3) for v in views if isinstance(v, View)]
        features = features if pixels else np.concatenate([view.values for view in views])
        slots = (placeholder.start + np.flatnonzero(placeholder.is_embedding)).tolist()
        embeddings = client.engines[0].embeddings(placeholder)
    rows = dict(enumerate([*(output.prompt_logprobs or [])[1:], *(choice.logprobs or [])]))
    logprobs = {
        place: {token: entry.logprob for token, entry in (rows[place] or {}).items()}
        for place in sorted(rows.keys() - slots)
    }
    return Trace(
        raw, prompt.token_ids, [*choice.token_ids], pixels, features, slots, embeddings, logprobs
    )
