"""The benchmark's requests, and the work that they cannot avoid."""

import io
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from foveal.bench.datasets.words import Words
from foveal.hub import download as hub
from foveal.prompts.tokenizer import Tokenizer, load_tokenizer

PHOTO = Path(__file__).parents[1] / "examples" / "cat.jpg"
QUESTION = "What is in this photo? Please describe it in detail."

LM = "HuggingFaceTB/SmolLM2-135M-Instruct"
VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
FOUR_BIT = "gemma-2-2b"  # One of the random checkpoints.
MODEL_KEYS = {LM: "lm", VLM: "vlm", FOUR_BIT: "4-bit"}  # As the file of peers names them.

# Both small models have this decoder, but for the vocabulary.
LAYERS, WIDTH, INNER, KV_WIDTH = 30, 576, 1536, 192
DECODER_WEIGHTS = LAYERS * WIDTH * (2 * WIDTH + 2 * KV_WIDTH + 3 * INNER)
VOCABULARY = {LM: 49_152, VLM: 49_280}


class Request(NamedTuple):
    prompt: str | list[int]  # Text follows the photos in a chat. Tokens are a completion.
    jpegs: Sequence[bytes] = ()


class Workload(NamedTuple):
    model: str
    make_request: Callable[[int], Request]  # Each seed gives a request that no cache can help.
    prompt_tokens: int
    output_tokens: int
    first_token_flops: float  # Of one request.
    bytes_per_token: float  # With the weights shared by the requests that run at once.
    requests: int = 1  # In one round.
    at_once: int = 1


def _smol(
    model: str,
    make_request: Callable[[int], Request],
    prompt: int,
    output: int,
    tiles: int = 0,
    requests: int = 1,
    at_once: int = 1,
) -> Workload:
    # Matrix products only, with causal attention counted as a triangle.
    flops = 2 * DECODER_WEIGHTS * prompt + 2 * LAYERS * WIDTH * prompt**2 + tiles * _tile_flops()
    # The weights once a step, and the keys and values at the answer's midpoint, in bf16.
    weights = (DECODER_WEIGHTS + VOCABULARY[model] * WIDTH) / at_once
    size = 2 * (weights + 2 * LAYERS * KV_WIDTH * (prompt + output / 2))
    return Workload(model, make_request, prompt, output, flops, size, requests, at_once)


def text_workload(prompt: int, output: int, requests: int = 1, at_once: int = 1) -> Workload:
    return _smol(LM, partial(token_request, count=prompt), prompt, output, 0, requests, at_once)


def _four_bit(prompt: int = 512) -> Workload:
    """Gemma-2-2B's weights alone: NF4 with a float32 scale for every 64, and a bf16 head."""
    quantized, head = 26 * 2304 * (2 * 2048 + 2 * 1024 + 3 * 9216), 256_000 * 2304
    size = quantized * (1 / 2 + 4 / 64) + 2 * head
    request = partial(token_request, count=prompt)
    return Workload(FOUR_BIT, request, prompt, 32, 2 * quantized * prompt, size)


def _tile_flops() -> float:
    patches, layers, width, inner = 1024, 12, 768, 3072
    block = 2 * width * (4 * width + 2 * inner) + 4 * width * patches
    return patches * (layers * block + 2 * width * width + 2 * width * WIDTH)


def token_request(seed: int, count: int) -> Request:
    """The range holds no model's special tokens."""
    return Request(np.random.default_rng(seed).integers(1000, 49_000, count).tolist())


def photo_request(seed: int, size: tuple[int, int] = (1024, 768), photos: int = 1) -> Request:
    rng = np.random.default_rng(seed)
    pixels = np.asarray(Image.open(PHOTO).resize(size)).astype(np.int16)
    files = [io.BytesIO() for _ in range(photos)]
    for file in files:
        noisy = pixels + rng.integers(-8, 9, pixels.shape, np.int16)
        Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=90)
    return Request(QUESTION, [file.getvalue() for file in files])


def _three_photos_request(seed: int) -> Request:
    words = Words(_vlm_tokenizer(), np.random.default_rng(seed)).text([], 1000)
    return photo_request(seed, photos=3)._replace(prompt=words)


@cache
def _vlm_tokenizer() -> Tokenizer:
    return load_tokenizer(hub.locate(VLM, weights=False))


def warm_up_request(model: str, seed: int) -> Request:
    """Cheap, yet it takes the same paths. A strip has the fewest tiles that an image can have."""
    return photo_request(seed, (1024, 128)) if model == VLM else token_request(seed, 64)


WORKLOADS = {
    "photo": _smol(VLM, photo_request, 882, 64, tiles=13),
    "three-photos": _smol(VLM, _three_photos_request, 3594, 64, tiles=39),
    "chat": text_workload(510, 128),
    "long": text_workload(4030, 64),
    "batch": text_workload(270, 128, requests=32, at_once=16),
    "4-bit": _four_bit(),
}
