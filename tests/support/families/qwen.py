from support import random_models, random_qwen
from support.checkpoints import SIZES

TOWER = {"depth": 3, "hidden_size": 72, "intermediate_size": 75, "num_heads": 3}
THIRD_TOWER = TOWER | {"num_position_embeddings": 49}
PIXELS = {"pixels": (4096, 100 * 32 * 32), "clip": 150 * 32 * 32}
# The width, an expert's and twice an expert's all differ, or a transposed tensor would load.
EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 35}
HYBRID = SIZES | {
    "num_hidden_layers": 3,
    "full_attention_interval": 2,
    "head_dim": 40,
    "linear_key_head_dim": 28,
    "linear_value_head_dim": 36,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 100.0,
        "partial_rotary_factor": 0.5,
        "mrope_interleaved": True,
        "mrope_section": [5, 3, 2],
    },
}


def save(folder, vision=TOWER | {"fullatt_block_indexes": [1]}, **changes):
    """Its largest image has about 3x3 windows, which are ragged at two edges."""
    text = {key: value for key, value in SIZES.items() if key != "head_dim"} | {"hidden_size": 96}
    rope = {"type": "mrope", "mrope_section": [2, 3, 3]}
    return random_models.save_qwen2_5_vl(
        folder,
        vision,
        max_pixels=130 * 28 * 28,
        rope_theta=100.0,
        rope_scaling=rope,
        tie_word_embeddings=False,
        **text | changes,
    )


def save_2(folder):
    vision = {"depth": 2, "embed_dim": 72, "mlp_ratio": 2, "num_heads": 3, "hidden_size": 96}
    names = {"architectures": ["Qwen2VLForConditionalGeneration"], "model_type": "qwen2_vl"}
    return save(folder, vision, **names)


def save_3(folder, **changes):
    rope = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [5, 3, 2]}
    text = SIZES | {"num_hidden_layers": 3, "rope_theta": 100.0, "rope_scaling": rope} | changes
    vision = THIRD_TOWER | {"deepstack_visual_indexes": [0, 1]}
    return random_qwen.save_qwen3_vl(folder, text, vision, **PIXELS)


def save_3_moe(folder):
    return save_3(folder, **EXPERTS, mlp_only_layers=[1], tie_word_embeddings=False)


def save_3_5(folder):
    return random_qwen.save_qwen3_5(folder, HYBRID, THIRD_TOWER, **PIXELS)


def save_3_5_moe(folder):
    text = HYBRID | EXPERTS | {"full_attention_interval": 3, "shared_expert_intermediate_size": 41}
    return random_qwen.save_qwen3_6_moe(folder, text, THIRD_TOWER, **PIXELS)
