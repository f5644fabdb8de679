"""The benchmark's requests, and the work that they cannot avoid."""

import io
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

PHOTO = Path(__file__).parents[1] / "examples" / "cat.jpg"
QUESTION = "What is in this photo? Please describe it in detail."

# Both models have this decoder, but for the vocabulary.
LAYERS, WIDTH, INNER, KV_WIDTH = 30, 576, 1536, 192
DECODER_WEIGHTS = LAYERS * WIDTH * (2 * WIDTH + 2 * KV_WIDTH + 3 * INNER)


class Request(NamedTuple):
    prompt: str | list[int]
    jpeg: bytes | None = None


class Workload(NamedTuple):
    model: str  # On the hub, or one of the random checkpoints.
    make_request: Callable[[int], Request]  # Each seed gives a request that no cache can help.
    prompt_tokens: int
    output_tokens: int
    first_token_flops: float
    bytes_per_token: float
    quantization: str | None = None


def _smol(
    model: str,
    make_request: Callable[[int], Request],
    prompt: int,
    output: int,
    vocabulary: int,
    tiles: int = 0,
) -> Workload:
    # Matrix products only, with causal attention counted as a triangle.
    flops = 2 * DECODER_WEIGHTS * prompt + 2 * LAYERS * WIDTH * prompt**2 + tiles * _tile_flops()
    # The weights once, and the keys and values at the answer's midpoint, in bf16.
    values = DECODER_WEIGHTS + vocabulary * WIDTH + 2 * LAYERS * KV_WIDTH * (prompt + output / 2)
    return Workload(model, make_request, prompt, output, flops, 2 * values)


def _four_bit(prompt: int = 512) -> Workload:
    """Gemma-2-2B's weights alone: NF4 with a float32 scale for every 64, and a bf16 head."""
    quantized, head = 26 * 2304 * (2 * 2048 + 2 * 1024 + 3 * 9216), 256_000 * 2304
    size = quantized * (1 / 2 + 4 / 64) + 2 * head
    request = partial(token_request, count=prompt)
    return Workload("gemma-2-2b", request, prompt, 32, 2 * quantized * prompt, size, "bitsandbytes")


def _tile_flops() -> float:
    patches, layers, width, inner = 1024, 12, 768, 3072
    block = 2 * width * (4 * width + 2 * inner) + 4 * width * patches
    return patches * (layers * block + 2 * width * width + 2 * width * WIDTH)


def photo_request(seed: int) -> Request:
    pixels = np.asarray(Image.open(PHOTO).resize((1024, 768))).astype(np.int16)
    noisy = pixels + np.random.default_rng(seed).integers(-8, 9, pixels.shape, np.int16)
    jpeg = io.BytesIO()
    Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(jpeg, "JPEG", quality=90)
    text = f"<|im_start|>User:<image>{QUESTION}<end_of_utterance>\nAssistant:"
    return Request(text, jpeg.getvalue())


def token_request(seed: int, count: int) -> Request:
    return Request(np.random.default_rng(seed).integers(100, 49_000, count).tolist())


WORKLOADS = {
    "photo": _smol("HuggingFaceTB/SmolVLM-256M-Instruct", photo_request, 882, 64, 49280, tiles=13),
    "chat": _smol(
        "HuggingFaceTB/SmolLM2-135M-Instruct", partial(token_request, count=510), 510, 128, 49152
    ),
    "4-bit": _four_bit(),
}
