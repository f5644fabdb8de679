from support import random_models
from support.checkpoints import SIZES

TOWER = {
    "depth": 3,
    "hidden_size": 72,
    "intermediate_size": 75,
    "num_heads": 3,
    "fullatt_block_indexes": [1],
}


def save(folder):
    """Its largest image has about 3x3 windows, which are ragged at two edges."""
    text = {key: value for key, value in SIZES.items() if key != "head_dim"} | {"hidden_size": 96}
    rope = {"type": "mrope", "mrope_section": [2, 3, 3]}
    return random_models.save_qwen2_5_vl(
        folder,
        TOWER,
        max_pixels=130 * 28 * 28,
        rope_theta=100.0,
        rope_scaling=rope,
        tie_word_embeddings=False,
        **text,
    )
