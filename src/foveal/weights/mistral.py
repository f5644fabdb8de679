"""Mistral's own layout, translated into Hugging Face's so that one model serves both."""

import re
from typing import Any

from foveal.hub.settings import Settings

TEXT_SIZES = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "vocab_size": "vocab_size",
}
TEXT_OPTIONS = (
    "rope_theta",
    "norm_eps",
    "sliding_window",
    "max_position_embeddings",
    "max_seq_len",
    "tied_embeddings",
    "model_type",
    "vision_encoder",
)
VISION_KEYS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_channels",
    "image_size",
    "max_image_size",
    "patch_size",
    "spatial_merge_size",
    "rope_theta",
    "adapter_bias",
    "add_pre_mm_projector_layer_norm",
    "mm_projector_id",
    "image_token_id",
    "image_break_token_id",
    "image_end_token_id",
)

# Applied in order.
NAMES = {
    r"\.attention\.w([qkvo])\.": r".attention.\1_proj.",
    r"\.feed_forward\.w1\.": ".feed_forward.gate_proj.",
    r"\.feed_forward\.w2\.": ".feed_forward.down_proj.",
    r"\.feed_forward\.w3\.": ".feed_forward.up_proj.",
    r"^(layers\.\d+)\.attention\.": r"model.\1.self_attn.",
    r"^(layers\.\d+)\.feed_forward\.": r"model.\1.mlp.",
    r"^(layers\.\d+)\.attention_norm\.": r"model.\1.input_layernorm.",
    r"^(layers\.\d+)\.ffn_norm\.": r"model.\1.post_attention_layernorm.",
    r"^tok_embeddings\.": "model.embed_tokens.",
    r"^norm\.": "model.norm.",
    r"^output\.": "lm_head.",
    r"^vision_encoder\.": "vision_tower.",
    r"^vision_language_adapter\.w_in\.": "multi_modal_projector.linear_1.",
    r"^vision_language_adapter\.w_out\.": "multi_modal_projector.linear_2.",
}


def hf_config(params: Settings) -> Settings:
    """Translates params.json. An unknown key is refused, since it may change the mathematics."""
    params.require_only([*TEXT_SIZES, *TEXT_OPTIONS])
    params.require("model_type", "transformer")
    context = params.size("max_position_embeddings", params.size("max_seq_len", 128_000))
    text: dict[str, Any] = {theirs: params.size(key) for key, theirs in TEXT_SIZES.items()} | {
        "architectures": ["MistralForCausalLM"],
        "model_type": "mistral",
        "rope_theta": params.get("rope_theta", 1e6),
        "rms_norm_eps": params.get("norm_eps", 1e-5),
        "sliding_window": params.values.get("sliding_window"),
        "max_position_embeddings": context,
        "tie_word_embeddings": params.get("tied_embeddings", False),
    }
    vision = params.section("vision_encoder")
    if not vision.values:
        return Settings(text, params.origin)
    vision.require_only(VISION_KEYS)
    vision.require("add_pre_mm_projector_layer_norm", False)
    vision.require("mm_projector_id", "")
    config = {
        "architectures": ["LlavaForConditionalGeneration"],
        "text_config": text,
        "vision_config": {**vision.values, "model_type": "pixtral"},
        "multimodal_projector_bias": vision.get("adapter_bias", True),
        "vision_feature_layer": -1,
        "vision_feature_select_strategy": "full",
    }
    tokens = {key: value for key, value in vision.values.items() if key.endswith("_token_id")}
    return Settings(config | tokens, params.origin)


def hf_name(name: str) -> str:
    for pattern, replacement in NAMES.items():
        name = re.sub(pattern, replacement, name)
    return name
