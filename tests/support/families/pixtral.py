"""One set of weights in both layouts."""

import json
import re
from importlib.resources import files

import torch
from mistral_common.protocol.instruct.chunk import ImageChunk
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from safetensors.torch import load_file, save_file

from support import random_models
from support.checkpoints import SIZES
from support.families.reference import Inputs, TransformersReference, as_patches
from support.random_checkpoint import write_json

TEKKEN = files("mistral_common") / "data" / "tekken_240911.json"
PATCH, EDGE = 8, 96
TOWER = {
    "hidden_size": 60,
    "intermediate_size": 75,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "image_size": EDGE,
    "patch_size": PATCH,
    "rope_theta": 300.0,
}
MISTRAL_NAMES = {
    "language_model.model.embed_tokens": "tok_embeddings",
    "language_model.lm_head": "output",
    "language_model.model.": "",
    "vision_tower": "vision_encoder",
    "multi_modal_projector.linear_1": "vision_language_adapter.w_in",
    "multi_modal_projector.linear_2": "vision_language_adapter.w_out",
    "self_attn": "attention",
    "mlp": "feed_forward",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
    **{f"{letter}_proj": f"w{letter}" for letter in "qkvo"},
}


def save_hf(folder):
    return random_models.save_pixtral(folder, SIZES, TOWER)


def save_mistral(folder):
    """The same weights in transformers' layout are in the subfolder `hf`, for the reference."""
    (folder / "hf").mkdir()
    tensors = {}
    for name, values in load_file(save_hf(folder / "hf") / "model.safetensors").items():
        if re.search(r"\.[qk]_proj", name):
            # Row j of a head goes to 2j, and row j + d / 2 to 2j + 1. All heads have 20 rows.
            values = values.unflatten(0, (-1, 2, 10)).transpose(1, 2).flatten(0, 2)
        for old, new in MISTRAL_NAMES.items():
            name = name.replace(old, new)
        tensors[name] = values.contiguous()
    save_file(tensors, folder / "consolidated.safetensors")

    params = {
        "dim": SIZES["hidden_size"],
        "hidden_dim": SIZES["intermediate_size"],
        "n_layers": SIZES["num_hidden_layers"],
        "n_heads": SIZES["num_attention_heads"],
        "n_kv_heads": SIZES["num_key_value_heads"],
        "head_dim": SIZES["head_dim"],
        "vocab_size": SIZES["vocab_size"],
        "rope_theta": 1e9,
        "norm_eps": 1e-5,
        "vision_encoder": TOWER | {"num_channels": 3, "image_token_id": 10},
    }
    write_json(folder / "params.json", params)
    real = json.loads(TEKKEN.read_text("utf-8"))
    tekken = {
        "config": real["config"] | {"default_vocab_size": 390, "default_num_special_tokens": 30},
        "vocab": real["vocab"][:400],
        "multimodal": {"image_patch_size": PATCH, "max_image_size": EDGE},
    }
    write_json(folder / "tekken.json", tekken)
    return folder


def encode_chat(tokenizer, messages, **keywords):
    def part(ours):
        return ImageChunk(image=ours["image_pil"]).to_openai() if "image_pil" in ours else ours

    messages = [
        m | {"content": [*map(part, m["content"])]} if isinstance(m.get("content"), list) else m
        for m in messages
    ]
    return tokenizer.encode_chat_completion(ChatCompletionRequest.from_openai(messages, **keywords))


class MistralReference(TransformersReference):
    """mistral-common's tokens and pixels, through transformers' model."""

    def __init__(self, folder):
        super().__init__(folder / "hf")
        self.tokenizer = MistralTokenizer.from_file(folder / "tekken.json")

    def prepare(self, messages):
        encoded = encode_chat(self.tokenizer, messages)
        padded = torch.zeros(len(encoded.images), 3, EDGE, EDGE)
        for place, image in zip(padded, encoded.images, strict=True):
            place[:, : image.shape[1], : image.shape[2]] = torch.from_numpy(image)
        sizes = torch.tensor([image.shape[1:] for image in encoded.images])
        patches = [as_patches(image, PATCH) for image in encoded.images]
        return Inputs(encoded.tokens, patches, {"pixel_values": padded, "image_sizes": sizes})
