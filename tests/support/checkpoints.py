"""Small seeded checkpoints in the hub's layout, with shapes that no vector width divides."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from foveal.backends.torch import TorchOps

from .random_checkpoint import (
    SHARD_BYTES,
    byte_level_tokenizer,
    hub_shapes,
    save_tokenizer,
    save_weights,
    write_json,
)

TorchOps("float32")  # This makes PyTorch's first calls safely, which the oracles need too.

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
IMAGE_SPECIAL = [
    "<fake_token_around_image>",
    "<image>",
    "<end_of_utterance>",
    "<global-img>",
    *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
]
VOCABULARY = 397  # More than the tokenizer has, as in some real checkpoints.
TILE = 24
TOKENS_PER_VIEW = 9

TEXT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content + '<|im_end|>' }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
VISION_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}:{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<end_of_utterance>"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
)
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 78,
    "intermediate_size": 107,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 20,
}
TEXT_CONFIG = SIZES | {
    "model_type": "llama",
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-5,
    "rope_theta": 50_000,
    "eos_token_id": 2,
    "pad_token_id": 0,
}


def save_llama(folder, dtype=torch.bfloat16, shard_bytes=SHARD_BYTES, **changes):
    config = {"architectures": ["LlamaForCausalLM"], **TEXT_CONFIG, **changes}
    write_json(folder / "config.json", config)
    _save_tokenizer(folder, SPECIAL, TEXT_TEMPLATE)
    save_weights(folder, hub_shapes(folder), dtype, shard_bytes)
    return folder


def save_idefics3(folder):
    tokenizer = _save_tokenizer(folder, SPECIAL + IMAGE_SPECIAL, template=None)
    vision = {
        "hidden_size": 54,
        "intermediate_size": 75,
        "num_hidden_layers": 2,
        "num_attention_heads": 3,
        "image_size": TILE,
        "patch_size": 4,
    }
    config = {
        "architectures": ["Idefics3ForConditionalGeneration"],
        "model_type": "idefics3",
        "image_token_id": tokenizer.token_to_id("<image>"),
        "pad_token_id": 0,
        "text_config": TEXT_CONFIG,
        "vision_config": vision,
    }
    preprocessor = {
        "image_processor_type": "Idefics3ImageProcessor",
        "processor_class": "Idefics3Processor",
        "size": {"longest_edge": 3 * TILE},
        "max_image_size": {"longest_edge": TILE},
        "image_mean": [0.4, 0.5, 0.6],
        "image_std": [0.2, 0.3, 0.4],
    }
    write_json(folder / "config.json", config)
    write_json(folder / "preprocessor_config.json", preprocessor)
    write_json(folder / "processor_config.json", {"image_seq_len": TOKENS_PER_VIEW})
    write_json(folder / "chat_template.json", {"chat_template": VISION_TEMPLATE})
    save_weights(folder, hub_shapes(folder), torch.bfloat16)
    return folder


def copy_with(source, folder, tensors=None, **files):
    """A copy whose tensors a function has changed, and whose JSON files have new entries."""
    if folder != source:
        shutil.copytree(source, folder, dirs_exist_ok=True)
    if tensors:
        weights = {k: v.clone() for k, v in load_file(source / "model.safetensors").items()}
        tensors(weights)
        save_file(weights, folder / "model.safetensors")
    for name, changes in files.items():
        path = folder / f"{name}.json"
        write_json(path, (json.loads(path.read_text()) if path.exists() else {}) | changes)
    return folder


def move_to_files(folder, files):
    """Moves the tensors under some prefixes into files of their own, and writes the index."""
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    places = {
        name: next((files[p] for p in files if name.startswith(p)), "model.safetensors")
        for name in tensors
    }
    (folder / "model.safetensors").unlink()
    for file in {*places.values()}:
        save_file({name: t for name, t in tensors.items() if places[name] == file}, folder / file)
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": places})
    return folder


def _save_tokenizer(folder, special, template):
    tokenizer = byte_level_tokenizer(special)
    tokenizer.add_tokens(["<tool_call>"])
    names = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
    save_tokenizer(
        folder, tokenizer, tokenizer_class="GPT2Tokenizer", chat_template=template, **names
    )
    return tokenizer
