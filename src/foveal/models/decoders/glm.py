"""GLM-OCR's decoder: a norm after each branch too, and rotary pairs of neighbouring channels."""

from foveal.layers.block import Block
from foveal.layers.mlp import GatedMLP
from foveal.layers.rotary import Rope, read_rope
from foveal.models.decoders.architecture import Architecture
from foveal.models.decoders.qwen import with_sections
from foveal.weights.source import Weights


class GlmOcr(Architecture):
    defaults = Architecture.defaults | {
        "vocab_size": 59_392,
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_hidden_layers": 16,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
    }

    def read_rope(self) -> Rope:
        return read_rope(with_sections(self.settings, [8, 12, 12]), self.heads.size, True)

    def block(self, weights: Weights, layer: int) -> Block:
        attention = self.attention(weights / "self_attn", layer)
        attention.pair_distance = 1
        return Block(
            self.norm(weights / "input_layernorm"),
            attention,
            self.norm(weights / "post_attention_layernorm"),
            GatedMLP(
                weights / "mlp", self.width, self.inner, self.activation, False, is_fused=True
            ),
            after_mixer=self.norm(weights / "post_self_attn_layernorm"),
            after_feed_forward=self.norm(weights / "post_mlp_layernorm"),
        )
