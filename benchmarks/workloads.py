"""The benchmark's requests, and the work that they cannot avoid."""

import io
from collections.abc import Callable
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
    model: str
    make_request: Callable[[int], Request]  # Each seed gives a request that no cache can help.
    prompt_tokens: int
    output_tokens: int
    vocabulary: int
    tiles: int = 0

    @property
    def first_token_flops(self) -> float:
        """Matrix products only, with causal attention counted as a triangle."""
        n = self.prompt_tokens
        return 2 * DECODER_WEIGHTS * n + 2 * LAYERS * WIDTH * n**2 + self.tiles * _tile_flops()

    @property
    def bytes_per_token(self) -> float:
        """The weights once, and the keys and values at the answer's midpoint, in bf16."""
        context = self.prompt_tokens + self.output_tokens / 2
        return 2 * (DECODER_WEIGHTS + self.vocabulary * WIDTH + 2 * LAYERS * KV_WIDTH * context)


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


def chat_request(seed: int) -> Request:
    return Request(np.random.default_rng(seed).integers(100, 49_000, 510).tolist())


WORKLOADS = {
    "photo": Workload("HuggingFaceTB/SmolVLM-256M-Instruct", photo_request, 882, 64, 49280, 13),
    "chat": Workload("HuggingFaceTB/SmolLM2-135M-Instruct", chat_request, 510, 128, 49152),
}
