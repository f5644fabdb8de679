"""Olmo 2 and 3: norms after each branch and not before it, and over all queries and all keys."""

from foveal.hub.settings import Settings
from foveal.layers.attention import CausalAttention
from foveal.layers.block import Block, DecoderLayer, unchanged
from foveal.layers.norm import RMSNorm
from foveal.layers.rotary import Rope
from foveal.models.decoders.architecture import FULL, SLIDING, Architecture, read_layers_rope
from foveal.weights.source import Weights


class Olmo2(Architecture):
    defaults = Architecture.defaults | {"vocab_size": 50_304, "rms_norm_eps": 1e-5}

    def block(self, weights: Weights, layer: int) -> DecoderLayer:
        return Block(
            unchanged,
            self.mixer(weights, layer),
            unchanged,
            self.feed_forward(weights, layer),
            after_mixer=self.norm(weights / "post_attention_layernorm"),
            after_feed_forward=self.norm(weights / "post_feedforward_layernorm"),
        )

    def attention(self, weights: Weights, layer: int) -> CausalAttention:
        attention = super().attention(weights, layer)
        attention.q_norm = RMSNorm.over_heads(weights / "q_norm", self.heads, "query", self.epsilon)
        attention.k_norm = RMSNorm.over_heads(weights / "k_norm", self.heads, "kv", self.epsilon)
        return attention


class Olmo3(Olmo2):
    """Three layers of four have a window, and their RoPE is not scaled."""

    defaults = Olmo2.defaults | {
        "rope_theta": 5e5,
        "sliding_window": 4096,
        "use_sliding_window": True,
    }

    def __init__(self, config: Settings) -> None:
        rope = config.section("rope_parameters").values
        if not rope.keys() & {FULL, SLIDING}:  # Some savers give only the full layers' settings.
            config = Settings({**config.values, "rope_parameters": {FULL: rope}}, config.origin)
        super().__init__(config)
        self.window_rope = read_layers_rope(
            self.settings, SLIDING, self.heads.size, self.rope.theta
        )

    def read_rope(self) -> Rope:
        return read_layers_rope(self.settings, FULL, self.heads.size)

    def slides(self, layer: int) -> bool:
        return (layer + 1) % 4 != 0
