"""Seeded random models in real shapes, as GGUF files and in the 4-bit formats of safetensors.

Their codes are random bytes, since quantizing billions of weights would take longer than the run.
"""

import itertools
import json
import math
import string
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import save_file

from benchmarks.common.workloads import Shape
from tests.support.llama_cpp import finish, random_blocks
from tests.support.random_checkpoint import byte_level_tokenizer, save_tokenizer

GROUP = 128
CONFIGS = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": GROUP},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": GROUP},
    "w4a16": {
        "quant_method": "compressed-tensors",
        "config_groups": {"all": {"weights": {"num_bits": 4, "group_size": GROUP}}},
    },
}


def save_gguf(path: Path, shape: Shape) -> None:
    writer = gguf.GGUFWriter(path, "qwen3moe" if shape.experts else "llama", use_temp_file=True)
    writer.add_block_count(shape.layers)
    writer.add_context_length(32_768)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.inner)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_size)
    writer.add_value_length(shape.head_size)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(5e5)
    if shape.experts:
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(shape.chosen)
        writer.add_expert_feed_forward_length(shape.inner)
    _add_vocabulary(writer, shape.vocabulary)
    for seed, (name, size, kind) in enumerate(shape.tensors()):
        if kind != "F32":
            data = random_blocks(size, gguf.GGMLQuantizationType[kind], seed)
        elif len(size) == 1:
            data = np.ones(size, np.float32)
        else:
            data = np.random.default_rng(seed).normal(0, size[-1] ** -0.5, size).astype(np.float32)
        writer.add_tensor(f"{name}.weight", data, raw_dtype=gguf.GGMLQuantizationType[kind])
    finish(writer, path)


def _add_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    """It has as many tokens and merges as a real one, so that it takes as long to load."""
    alphabet = sorted(token for token in byte_level_tokenizer([]).get_vocab() if len(token) == 1)
    letters = (itertools.product(string.ascii_lowercase, repeat=n) for n in itertools.count(2))
    words = [*map("".join, itertools.islice(itertools.chain.from_iterable(letters), size - 257))]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list([*alphabet, *words, "<|im_end|>"])
    writer.add_token_types([1] * (size - 1) + [3])
    writer.add_token_merges([f"{word[:-1]} {word[-1]}" for word in words])
    writer.add_bos_token_id(size - 1)
    writer.add_eos_token_id(size - 1)
    writer.add_add_bos_token(False)


def save_safetensors(folder: Path, shape: Shape) -> None:
    folder.mkdir(exist_ok=True)
    save_tokenizer(folder, byte_level_tokenizer(["<|im_end|>"]), eos_token="<|im_end|>")
    config = {
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": shape.vocabulary,
        "hidden_size": shape.width,
        "intermediate_size": shape.inner,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "max_position_embeddings": 32_768,
        "tie_word_embeddings": True,
        "quantization_config": CONFIGS[shape.form],
    }
    (folder / "config.json").write_text(json.dumps(config))
    save_file(dict(_tensors(shape)), folder / "model.safetensors")


def _tensors(shape: Shape) -> Iterator[tuple[str, np.ndarray]]:
    rng, names = np.random.default_rng(0), gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, shape.layers)
    parts = [f"self_attn.{p}_proj" for p in "qkvo"] + ["input_layernorm"]
    parts += [f"mlp.{p}_proj" for p in ("gate", "up", "down")] + ["post_attention_layernorm"]
    own = [f"model.layers.{layer}.{part}" for layer in range(shape.layers) for part in parts]
    by_gguf_name = {names.get_name(n): n for n in (*own, "model.embed_tokens", "model.norm")}

    def words(*size: int) -> np.ndarray:
        return rng.integers(-(2**31), 2**31, size, np.int32)

    for gguf_name, size, _ in shape.tensors():
        name = by_gguf_name[gguf_name]
        if not name.endswith("_proj"):
            values = np.ones(size) if len(size) == 1 else rng.standard_normal(size, np.float32) / 50
            yield f"{name}.weight", values.astype(np.float16)
            continue
        (outputs, inputs), groups = size, size[1] // GROUP
        scales = np.full((groups, outputs), 0.1 / math.sqrt(inputs), np.float16)
        if shape.form == "w4a16":
            yield f"{name}.weight_packed", words(outputs, inputs // 8)
            yield f"{name}.weight_scale", scales.T.copy()
            yield f"{name}.weight_shape", np.array(size, np.int64)
            continue
        packed = (inputs, outputs // 8) if shape.form == "awq" else (inputs // 8, outputs)
        yield f"{name}.qweight", words(*packed)
        yield f"{name}.qzeros", words(groups, outputs // 8) & 0x11111111 | 0x66666666
        yield f"{name}.scales", scales
