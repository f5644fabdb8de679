"""Writes seeded random weights under the hub's tensor names, and small tokenizers to go with them.

The names and shapes come from transformers' own models, so they are independent of Foveal's.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import decoders, normalizers

Shapes = Mapping[str, Sequence[int]]

CORPUS = "The cat sat on the mat.\n\nThen the dog came, and they ran in the rain. user assistant"
SHARD_BYTES = 1 << 30

# From the names in a model's `state_dict()`, applied in order.
HUB_NAMES = {
    "llava": {
        r"^model\.language_model": "language_model.model",
        r"^lm_head": "language_model.lm_head",
        r"^model\.": "",
        r"^vision_tower\.(?!patch_conv|ln_pre|transformer)": "vision_tower.vision_model.",
    },
    "qwen2_5_vl": {r"^model\.visual": "visual", r"^model\.language_model": "model"},
}


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value))


def hub_shapes(folder: Path) -> Shapes:
    """Of the model that the folder's config.json describes. A tied head is left out."""
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = getattr(transformers, config.architectures[0])(config)
    shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
    for pattern, replacement in HUB_NAMES.get(config.model_type, {}).items():
        shapes = {re.sub(pattern, replacement, name): shape for name, shape in shapes.items()}
    return shapes


def random_tensors(shapes: Shapes, dtype: torch.dtype) -> Iterator[tuple[str, torch.Tensor]]:
    generator = torch.Generator().manual_seed(0)
    for name, shape in shapes.items():
        values = torch.randn(shape, generator=generator)
        if len(shape) > 1:
            values *= 1.5 * math.prod(shape[1:]) ** -0.5
        else:  # Norms of ones and biases of zeros would hide mistakes.
            values = 0.3 * values + name.endswith("weight")
        yield name, values.to(dtype)


def save_weights(
    folder: Path, shapes: Shapes, dtype: torch.dtype, shard_bytes: int = SHARD_BYTES
) -> None:
    """As one file, or else as shards with an index. Only one shard is in memory at a time."""
    files: dict[str, str] = {}
    written = 0
    for name, shape in shapes.items():
        files[name] = f"model-{written // shard_bytes}.safetensors"
        written += math.prod(shape) * dtype.itemsize
    if written <= shard_bytes:
        return save_file(dict(random_tensors(shapes, dtype)), folder / "model.safetensors")
    for file, tensors in groupby(random_tensors(shapes, dtype), lambda pair: files[pair[0]]):
        save_file(dict(tensors), folder / file)
    return write_json(
        folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": files}
    )


def byte_level_tokenizer(special: Sequence[str]) -> tokenizers.Tokenizer:
    """Qwen's, Llama 3's and Pixtral's kind."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = byte_level, decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=340,
        special_tokens=list(special),
        initial_alphabet=byte_level.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([CORPUS], trainer)
    return tokenizer


def sentencepiece_tokenizer(
    special: Sequence[str], marks_start: bool = True
) -> tokenizers.Tokenizer:
    """Llama 2's kind, with a space marker before any text after a special token, or Gemma's."""
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("a", "t"), ("▁", "c"), ("▁", "▁")]
    pieces = [
        *special,
        *(f"<0x{byte:02X}>" for byte in range(256)),
        *"▁theac",
        *map("".join, merges),
    ]
    vocabulary = {piece: id_ for id_, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=True))
    marker = [normalizers.Prepend("▁")] * marks_start
    tokenizer.normalizer = normalizers.Sequence([*marker, normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1)] * marks_start)
    tokenizer.add_special_tokens(list(special))
    return tokenizer


def save_tokenizer(
    folder: Path, tokenizer: tokenizers.Tokenizer, adds_bos: bool = False, **config: Any
) -> None:
    if adds_bos:
        bos = config["bos_token"]
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, tokenizer.token_to_id(bos))]
        )
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", config)
