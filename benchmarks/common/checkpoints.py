"""The tests' seeded random checkpoints, which the benchmarks make at full size."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "tests"))

from support import random_gemma, random_models, random_qwen


def save_tenth_of_qwen3_6(folder: Path) -> Path:
    """A tenth of the layers and of the vocabulary, so that their shares of a step stay the same."""
    text = {"num_hidden_layers": 4, "vocab_size": 24_832}
    return random_qwen.save_qwen3_6_moe(folder, text, vision={"depth": 1})


def save_qwen3_vl_4b(folder: Path) -> Path:
    """Its tower is the 2B's."""
    text = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36}
    return random_qwen.save_qwen3_vl(folder, text | {"num_attention_heads": 32})


SAVERS = {
    "gemma-2-2b": random_models.save_gemma2,
    "qwen2.5-vl-3b": random_models.save_qwen2_5_vl,
    "llava-1.5-7b": random_models.save_llava,
    "pixtral-12b": random_models.save_pixtral,
    "qwen3-vl-2b": random_qwen.save_qwen3_vl,
    "qwen3-vl-4b": save_qwen3_vl_4b,
    "qwen3.5-0.8b": random_qwen.save_qwen3_5,
    "qwen3.6-35b-tenth": save_tenth_of_qwen3_6,
    "gemma-4-e2b": random_gemma.save_gemma4,
}
