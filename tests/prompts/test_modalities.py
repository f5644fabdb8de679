"""A third modality is one row of the table, with a decoder and a processor."""

import base64
import hashlib
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pytest
import torch
import transformers

import foveal
from foveal import LLM, InputError, ModelError, register_model
from foveal.cli.media import read_part
from foveal.media.limits import Stall
from foveal.media.views import EncoderInput
from foveal.plugin import Family, Item, Model, Placeholder, Processor, Transformer
from foveal.prompts.modalities import MODALITIES
from foveal.prompts.modalities.base import Decoded, Modality, Source
from foveal.serving.pools import pool_of_chat, pool_of_prompt
from support import checkpoints
from support.helpers import all_logprobs, answer, chat, every_logprob, generate, greedy, user
from support.random_checkpoint import byte_level_tokenizer, random_tensors

NAME, MAGIC, SLOT = "ToneForCausalLM", b"TONE", "<tone>"
STEP, WINDOW = 4, 12  # The samples of one token, and of one input of the encoder.
WEIGHTS = dict(random_tensors({"ear.weight": (78, STEP), "ear.bias": (78,)}, torch.float32))
TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}"
SAMPLES = np.random.default_rng(0).normal(size=2 * WINDOW + STEP).astype(np.float32)
FILE = MAGIC + SAMPLES.tobytes()


@dataclass(frozen=True)
class Window(EncoderInput):
    samples: np.ndarray
    gain: float = 1


class Tones(Modality):
    name, pool, unit, remedy = "tone", "tones", "a tone", "Send a shorter tone"
    parts: ClassVar = {kind: kind for kind in ("tone", "tone_url", "input_tone")}
    fields, methods, hints = ("data",), ("process_tone",), ("samples",)
    stall = Stall("TONE_FETCH_TIMEOUT", 10)

    def recognizes(self, head):
        return head.startswith(MAGIC)

    def from_part(self, part):
        if part["type"] == "input_tone":
            return [Source(base64.b64decode(part["input_tone"]["data"]))]
        return super().from_part(part)

    def decode(self, data, processor, terms, room):
        samples = np.frombuffer(data[4:], np.float32) if isinstance(data, bytes) else data
        room(len(samples) // STEP)
        digest = hashlib.sha256(samples).digest()
        return Decoded(
            digest, terms.options, lambda: processor.process_tone(samples, terms.options)
        )

    def dummy(self, processor, terms, hints):
        return processor.process_tone(np.zeros(hints.get("samples", WINDOW), "f4"), terms.options)


class Ear(Processor):
    def __init__(self, files):
        self.placeholders = {"tone": Placeholder(SLOT)}

    def process_tone(self, samples, options):
        """Each window is louder than the one before it."""
        starts = enumerate(range(0, len(samples), WINDOW), 1)
        windows = tuple(Window(samples[at : at + WINDOW], gain) for gain, at in starts)
        return Item(SLOT * (len(samples) // STEP), windows)


def build(config, weights):
    decoder = Transformer(config, body=weights / "model", head=weights)
    ear = weights.linear("ear", decoder.width, STEP, bias=True)

    def encode(ops, window):
        return ops.linear(ops.tensor(window.samples.reshape(-1, STEP) * window.gain), ear)

    return Model(decoder, encode)


@pytest.fixture
def folder(text_folder, tmp_path, monkeypatch):
    monkeypatch.setitem(MODALITIES, "tone", Tones())
    monkeypatch.setattr(foveal.models, "FAMILIES", dict(foveal.models.FAMILIES))
    register_model(NAME, Family(build, Ear))
    config = {"architectures": [NAME]}
    folder = checkpoints.copy_with(
        text_folder, tmp_path / "model", lambda t: t.update(WEIGHTS), config=config
    )
    byte_level_tokenizer([*checkpoints.SPECIAL, SLOT]).save(str(folder / "tokenizer.json"))
    return folder


def with_tones(*tones, **fields):
    text = "The cat" + f"{SLOT}sat" * len(tones)
    return {"prompt": text, "multi_modal_data": {"tone": list(tones)}, **fields}


@pytest.mark.parametrize(
    "samples", [SAMPLES, np.tile(SAMPLES[:WINDOW], 2)], ids=["unlike", "alike but for the gain"]
)
def test_it_reaches_the_model_in_chunks(folder, text_folder, samples):
    llm = LLM(folder, dtype="float32", max_logprobs=-1, max_num_batched_tokens=5)
    output = generate(llm, with_tones(samples), every_logprob(1))
    [report], steps = output.media, torch.from_numpy(samples).reshape(-1, STEP)
    assert (report.modality, report.num_tokens, report.size) == ("tone", len(steps), None)

    model = transformers.LlamaForCausalLM.from_pretrained(text_folder, dtype="float32")
    gains = 1 + torch.arange(len(steps))[:, None] // (WINDOW // STEP)
    with torch.no_grad():
        ids = torch.tensor(output.prompt_token_ids)
        x = model.get_input_embeddings()(ids)
        x[ids == 3] = torch.nn.functional.linear(steps * gains, *WEIGHTS.values())
        expected = model(inputs_embeds=x[None]).logits[0].log_softmax(-1)
    np.testing.assert_allclose(all_logprobs(output), expected, 0, 1e-4)


def test_every_way_in_gives_one_answer(folder, tmp_path, served_folder):
    (tmp_path / "a.tone").write_bytes(FILE)
    llm, text = LLM(folder, chat_template=TEMPLATE), base64.b64encode(FILE).decode()

    def asked(part):
        return answer(chat(llm, user(part), greedy(logprobs=3)))

    expected = asked({"tone": SAMPLES, "uuid": "a"})
    assert expected != asked({"tone": -SAMPLES})
    for part in [
        {"tone_url": None, "uuid": "a"},
        {"type": "tone_url", "tone_url": {"url": f"data:;base64,{text}"}},
        {"type": "tone_url", "tone_url": {"url": f"{served_folder}/a.tone"}},
        {"type": "input_tone", "input_tone": {"data": text, "format": "tone"}},
        read_part(str(tmp_path / "a.tone"), takes_text=False),
    ]:
        assert asked(part) == expected


def test_it_has_its_own_limits_and_threads(folder, vision_folder):
    llm = LLM(folder, limit_mm_per_prompt={"tone": {"count": 1, "samples": 40}}, max_model_len=64)
    for model, prompt, cause in [
        (llm, with_tones(SAMPLES, SAMPLES), r"2 tone\(s\), but limit_mm_per_prompt allows 1"),
        (llm, with_tones(np.tile(SAMPLES, 10)), "tone 0: .* take 70 tokens.* Send a shorter tone"),
        (llm, {"prompt": "a", "multi_modal_data": {"image": b"a"}}, "no images, only tones"),
        (LLM(vision_folder), with_tones(SAMPLES), "no tones, only images"),
        (LLM(folder, language_model_only=True), with_tones(SAMPLES), "allows 0"),
    ]:
        with pytest.raises(InputError, match=cause):
            generate(model, prompt)
    assert pool_of_prompt(with_tones(SAMPLES)) == pool_of_chat(user({"tone": FILE})) == "tones"


@pytest.mark.parametrize(
    ("modality", "cause"), [("image", "needs the method process"), ("smell", "is no modality")]
)
def test_a_processor_that_cannot_serve_its_placeholder_stops_the_start(folder, modality, cause):
    class Boastful(Processor):
        def __init__(self, files):
            self.placeholders = {modality: Placeholder(SLOT)}

    register_model(NAME, Family(build, Boastful))
    with pytest.raises(ModelError, match=cause):
        LLM(folder)
