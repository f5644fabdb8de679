"""The benchmark's requests, and the work that they cannot avoid."""

import io
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from foveal.bench.datasets.words import Words
from foveal.hub import download as hub
from foveal.prompts.tokenizer import Tokenizer, load_tokenizer

PHOTO = Path(__file__).parents[2] / "examples" / "cat.jpg"
QUESTION = "What is in this photo? Please describe it in detail."

LM = "HuggingFaceTB/SmolLM2-135M-Instruct"
VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
# These are random checkpoints.
FOUR_BIT, DYNAMIC, HYBRID, SPARSE = "gemma-2-2b", "qwen3-vl-2b", "qwen3.5-0.8b", "qwen3.6-35b-tenth"


class Shape(NamedTuple):
    """A decoder with heads of 128. A sparse one has an untied head, and Qwen3's further norms."""

    layers: int
    width: int
    inner: int
    heads: int
    kv_heads: int
    vocabulary: int
    experts: int = 0
    chosen: int = 0

    def tensors(self, form: str) -> Iterator[tuple[str, tuple[int, ...], str]]:
        """Their names, shapes and types in GGUF. The mix of Q4_K_M is llama.cpp's."""
        low, high = ("Q4_K", "Q6_K") if form == "Q4_K_M" else (form, form)
        width, eighth = self.width, self.layers // 8
        yield "token_embd", (self.vocabulary, width), low if self.experts else high
        yield "output_norm", (width,), "F32"
        if self.experts:
            yield "output", (self.vocabulary, width), high
        for i in range(self.layers):
            is_fine = i < eighth or i >= 7 * self.layers // 8 or (i - eighth) % 3 == 2
            stack, end = ((self.experts,), "_exps") if self.experts else ((), "")
            own = {
                "attn_q": ((self.heads * 128, width), low),
                "attn_k": ((self.kv_heads * 128, width), low),
                "attn_v": ((self.kv_heads * 128, width), high if is_fine else low),
                "attn_output": ((width, self.heads * 128), low),
                f"ffn_gate{end}": ((*stack, self.inner, width), low),
                f"ffn_up{end}": ((*stack, self.inner, width), low),
                f"ffn_down{end}": ((*stack, width, self.inner), high if is_fine else low),
            } | dict.fromkeys(("attn_norm", "ffn_norm"), ((width,), "F32"))
            if self.experts:
                own |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), ((128,), "F32"))
                own["ffn_gate_inp"] = (self.experts, width), "F32"
            yield from ((f"blk.{i}.{name}", *rest) for name, rest in own.items())


LLAMA_3B = Shape(28, 3072, 8192, 24, 8, 128_256)
EIGHTH_OF_QWEN3_30B = Shape(6, 2048, 768, 32, 4, 18_992, experts=128, chosen=8)
QUANTIZED = {
    **{form.lower(): (LLAMA_3B, form) for form in ("Q4_K_M", "Q8_0", "awq", "gptq", "w4a16")},
    **{f"sparse-{form.lower()}": (EIGHTH_OF_QWEN3_30B, form) for form in ("Q4_K_M", "Q8_0")},
}
BITS = {
    "F32": 32,
    "Q4_K": 4.5,
    "Q6_K": 6.5625,
    "Q8_0": 8.5,
    "awq": 4.156,
    "gptq": 4.156,
    "w4a16": 4.125,
}
# As the file of peers names them.
MODEL_KEYS = {
    LM: "lm",
    VLM: "vlm",
    FOUR_BIT: "4-bit",
    DYNAMIC: "megapixel",
    HYBRID: "hybrid",
    SPARSE: "sparse",
} | {name: name for name in QUANTIZED}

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


def _megapixel(prompt: int = 1080, output: int = 32) -> Workload:
    """Qwen3-VL-2B on 4,096 patches. Its tower has four mergers."""
    patches, merged = 4096, 4096
    tower = 24 * (2 * 1024 * (4 * 1024 + 2 * 4096) + 4 * 1024 * patches) + 2 * 1536 * 1024
    mergers = 4 * 2 * merged * (merged + 2048)
    decoder = 28 * 2048 * (2 * 2048 + 2 * 1024 + 3 * 6144)
    flops = (
        patches * tower + patches // 4 * mergers + 2 * decoder * prompt + 2 * 28 * 2048 * prompt**2
    )
    size = 2 * (decoder + 151_936 * 2048 + 2 * 28 * 1024 * (prompt + output / 2))
    return Workload(DYNAMIC, partial(photo_request, size=(1024, 1024)), prompt, output, flops, size)


def _qwen3_5(
    model: str,
    prompt: int,
    layers: int,
    width: int,
    heads: int,
    values: int,
    mlp: int,
    vocabulary: int,
) -> Workload:
    """`values` counts DeltaNet's value heads, and `mlp` the weights that one token goes through."""
    output, full, linear, state = 32, layers // 4, layers * 3 // 4, values * 128 * 128
    weights = layers * mlp + full * width * 256 * (3 * heads + 4)
    weights += linear * width * (2 * 2048 + 3 * values * 128 + 2 * values)
    flops = (2 * weights + 6 * linear * state) * prompt + 2 * full * heads * 256 * prompt**2
    # A state is in float32, and is both read and written.
    size = (
        2 * (weights + vocabulary * width + full * 1024 * (prompt + output / 2))
        + 8 * linear * state
    )
    request = partial(token_request, count=prompt, end=min(vocabulary, 49_000))
    return Workload(model, request, prompt, output, flops, size)


def _quantized(model: str, prompt: int = 512, output: int = 32, at_once: int = 1) -> Workload:
    shape, form = QUANTIZED[model]
    flops, size = 2 * shape.layers * shape.heads * 128 * prompt**2, 0.0
    for name, sizes, kind in shape.tensors(form):
        # A step reads the experts that any of its rows chose.
        chosen = shape.chosen / shape.experts if name.endswith("_exps") else 1
        bits = 16 if name == "token_embd" and form.islower() else BITS[kind]
        if name != "token_embd" or not shape.experts:
            size += math.prod(sizes) * bits / 8 * (1 - (1 - chosen) ** at_once) / at_once
        flops += 2 * math.prod(sizes) * chosen * prompt * name.startswith("blk")
    size += 4 * shape.layers * shape.kv_heads * 128 * (prompt + output / 2)
    request = partial(token_request, count=prompt, end=min(shape.vocabulary - 1, 49_000))
    return Workload(model, request, prompt, output, flops, size, at_once, at_once)


def _tile_flops() -> float:
    patches, layers, width, inner = 1024, 12, 768, 3072
    block = 2 * width * (4 * width + 2 * inner) + 4 * width * patches
    return patches * (layers * block + 2 * width * width + 2 * width * WIDTH)


def token_request(seed: int, count: int, end: int = 49_000) -> Request:
    """The range holds no model's special tokens."""
    return Request(np.random.default_rng(seed).integers(1000, end, count).tolist())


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
    """OpenVINO is slow at its first photo of each size, so a photo has the workload's size."""
    if model == VLM:
        return photo_request(seed)
    return (
        photo_request(seed, (1024, 128))
        if model == DYNAMIC
        else token_request(seed, 64 if model not in QUANTIZED else 8, 18_000)
    )


WORKLOADS = {
    "photo": _smol(VLM, photo_request, 882, 64, tiles=13),
    "three-photos": _smol(VLM, _three_photos_request, 3594, 64, tiles=39),
    "chat": text_workload(510, 128),
    "long": text_workload(4030, 64),
    "batch": text_workload(270, 128, requests=32, at_once=16),
    "4-bit": _four_bit(),
    "megapixel": _megapixel(),
    "hybrid": _qwen3_5(HYBRID, 2000, 24, 1024, 8, 16, 3 * 1024 * 3584, 248_320),
    # Eight experts, the shared one, and the router.
    "sparse": _qwen3_5(SPARSE, 512, 4, 2048, 16, 32, 2048 * (9 * 3 * 512 + 257), 24_832),
    **{name: _quantized(name) for name in QUANTIZED},
    **{f"{name}-batch": _quantized(name, 16, 32, 16) for name in QUANTIZED},
}
