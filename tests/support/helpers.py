"""Inputs and small actions that many tests share."""

import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from foveal import SamplingParams
from foveal.backends.native import _kernels

EXAMPLES = Path(__file__).parents[2] / "examples"
ISAS = _kernels.supported_isas()
STAND_INS = {"avx512_bf16": "bf16_emulated", "avx512_zen": "zen_emulated", "amx": "amx_emulated"}
for real, emulated in STAND_INS.items():
    if {real, emulated} <= set(ISAS):
        ISAS.remove(emulated)  # It only stands in for the other.


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def greedy(max_tokens=4, **fields):
    return SamplingParams(temperature=0, max_tokens=max_tokens, **{"ignore_eos": True} | fields)


def every_logprob(max_tokens=6):
    return greedy(max_tokens, logprobs=-1, prompt_logprobs=-1, detokenize=False)


def token_ids(count, seed=0):
    """Ordinary tokens of the small checkpoints."""
    return np.random.default_rng(seed).integers(50, 300, count).tolist()


def picture(width=50, height=31, seed=0):
    noise = np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)
    return Image.fromarray(noise)


def saved(image, format_="PNG", **options):
    file = io.BytesIO()
    image.save(file, format_, **options)
    return file.getvalue()


def with_images(text, *images, **fields):
    return {"prompt": text, "multi_modal_data": {"image": list(images)}, **fields}


def user(*parts):
    """A conversation of one turn, from strings, PIL images and ready-made parts."""
    return [{"role": "user", "content": [_part(part) for part in parts]}]


def _part(part):
    if isinstance(part, Image.Image):
        return {"type": "image_pil", "image_pil": part}
    return {"type": "text", "text": part} if isinstance(part, str) else part


def generate(llm, prompt, params=None, **keywords):
    [output] = llm.generate([prompt], params or greedy(logprobs=3), use_tqdm=False, **keywords)
    return output


def chat(llm, messages, params=None, **keywords):
    [output] = llm.chat([messages], params or greedy(logprobs=3), use_tqdm=False, **keywords)
    return output


def answer(output):
    """Equal for two outputs only if every token and every logprob is, to the bit."""
    return output.prompt_logprobs, output.outputs


def all_logprobs(output):
    """[position, token], from the second prompt token on. Needs logprobs of -1 for both."""
    rows = output.prompt_logprobs[1:] + output.outputs[0].logprobs
    return np.array([[row[token].logprob for token in range(len(row))] for row in rows])


def reference_logprobs(model, output, **inputs):
    """What a transformers model gives at the same positions, when fed the same tokens."""
    import torch

    ids = torch.tensor([output.prompt_token_ids + output.outputs[0].token_ids[:-1]])
    with torch.no_grad():
        return model(input_ids=ids, **inputs).logits[0].float().log_softmax(-1).numpy()


@dataclass
class InMemory:
    """A StoredMatrix that comes in pieces of seven rows."""

    values: np.ndarray

    @property
    def shape(self):
        return self.values.shape

    def pieces(self):
        return (self.values[start : start + 7] for start in range(0, len(self.values), 7))
