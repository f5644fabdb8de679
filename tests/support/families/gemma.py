"""A window is shorter than an image here, so that it limits what two-way attention sees."""

from support import random_gemma
from support.checkpoints import SIZES

LOCAL, GLOBAL = "sliding_attention", "full_attention"
TEXT_3 = SIZES | {
    "num_hidden_layers": 3,
    "sliding_window_pattern": 2,
    "sliding_window": 21,
    "query_pre_attn_scalar": 45,
    "rope_local_base_freq": 300,
}
TEXT_4 = SIZES | {
    "vocab_size_per_layer_input": SIZES["vocab_size"],
    "global_head_dim": 40,
    "sliding_window": 37,
    "final_logit_softcapping": 6.0,
}
TOWER = {
    "hidden_size": 60,
    "intermediate_size": 75,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "patch_size": 4,
}
TOWER_4 = TOWER | {"num_key_value_heads": 3, "head_dim": 20, "position_embedding_size": 840}
AUDIO = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 8}


def save_3(folder):
    return random_gemma.save_gemma3(folder, TEXT_3, TOWER | {"image_size": 48}, tokens=36)


def save_4_small(folder, **changes):
    """As E2B and E4B: shared caches, an embedding for each layer, a clipped tower, and audio."""
    layers = {"num_hidden_layers": 6, "layer_types": [LOCAL, LOCAL, GLOBAL] * 2}
    text = TEXT_4 | layers | {"num_kv_shared_layers": 3, "hidden_size_per_layer_input": 44}
    return random_gemma.save_gemma4(folder, text | changes, TOWER_4, AUDIO, tokens=70)


def save_4_sparse(folder):
    """As 26B-A4B: experts, keys that serve as values, and two-way attention."""
    text = TEXT_4 | {
        "num_hidden_layers": 3,
        "layer_types": [LOCAL, LOCAL, GLOBAL],
        "num_kv_shared_layers": 0,
        "hidden_size_per_layer_input": 0,
        "num_key_value_heads": 6,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "use_bidirectional_attention": "vision",
        "enable_moe_block": True,
        "num_experts": 7,
        "top_k_experts": 3,
        "moe_intermediate_size": 35,
    }
    vision = TOWER_4 | {"use_clipped_linears": False, "standardize": True}
    return random_gemma.save_gemma4(folder, text, vision, tokens=70)


def save_4_unified(folder):
    text = TEXT_4 | {
        "num_hidden_layers": 3,
        "layer_types": [LOCAL, GLOBAL, GLOBAL],
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "rope_parameters": random_gemma.GEMMA4_E2B["rope_parameters"],
    }
    del text["vocab_size_per_layer_input"]
    vision = {"patch_size": 4, "mm_embed_dim": 60, "output_proj_dims": 60}
    return random_gemma.save_gemma4_unified(folder, text, vision, {"audio_embed_dim": 640}, 70)
