"""SmolLM3: Llama with no positions in every fourth layer."""

from foveal.models.decoders.architecture import Architecture


class SmolLM3(Architecture):
    defaults = Architecture.defaults | {
        "vocab_size": 128_256,
        "hidden_size": 2048,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32_768,
        "rope_theta": 2e6,
        "no_rope_layer_interval": 4,
        "tie_word_embeddings": True,
    }

    def rotates(self, layer: int) -> bool:
        """Despite its name, `no_rope_layers` has a 1 for each layer that rotates."""
        config = self.settings
        if "no_rope_layers" in config.values:
            return bool(config.numbers("no_rope_layers", self.layers)[layer])
        return (layer + 1) % config.size("no_rope_layer_interval") != 0

    def slides(self, layer: int) -> bool:
        return not self.rotates(layer)
