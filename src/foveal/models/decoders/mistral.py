"""Mistral: Llama with a sliding window in every layer."""

from foveal.models.decoders.architecture import Architecture


class Mistral(Architecture):
    defaults = Architecture.defaults | {
        "intermediate_size": 14_336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "sliding_window": 4096,
        "use_sliding_window": True,
    }
