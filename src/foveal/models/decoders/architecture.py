"""What a decoder is made of. Llama is the plain case, and another family overrides what differs."""

from typing import Any, ClassVar

from foveal.backends.ops import Scoring
from foveal.errors import ModelError
from foveal.hub.settings import Settings
from foveal.layers.attention import CausalAttention
from foveal.layers.block import Block, FeedForward, Mixer
from foveal.layers.mlp import GatedMLP, read_activation
from foveal.layers.norm import RMSNorm
from foveal.layers.rotary import read_rope
from foveal.weights.source import Heads, Weights

# Variants that Foveal does not implement, and the values that ask for none of them.
PLAIN: dict[str, Any] = {
    "use_bidirectional_attention": False,
    "is_causal": True,
    "dual_chunk_attention_config": None,
    "attention_chunk_size": None,
    "clip_qkv": None,
    "scale_emb": 1,
    "scale_depth": None,
}
CAPS = ("attn_logit_softcapping", "final_logit_softcapping")


class Architecture:
    # Published configs leave out what equals these. An explicit null means "none", or "derive it".
    defaults: ClassVar[dict[str, Any]] = {
        "vocab_size": 32_000,
        "hidden_size": 4096,
        "intermediate_size": 11_008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 2048,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000,
    }
    activation_key = "hidden_act"
    embedding_scale = 1.0

    def __init__(self, config: Settings) -> None:
        for key, plain in PLAIN.items():
            config.require(key, plain)
        nullable = ("num_key_value_heads", "sliding_window", *CAPS)
        self.settings = config = config.with_defaults(self.defaults, nullable)
        self.vocab_size, self.layers = config.size("vocab_size"), config.size("num_hidden_layers")
        self.width, self.inner = config.size("hidden_size"), config.size("intermediate_size")
        query = config.size("num_attention_heads")
        kv, size = (
            config.size("num_key_value_heads", query),
            config.size("head_dim", self.width // query),
        )
        if query % kv or size % 2:
            raise ModelError(
                f"{config.origin}: {query} heads of size {size} on {kv} KV heads cannot work"
            )
        self.heads, self.rope = Heads(query, kv, size), read_rope(config, size)
        scale = self.rope.gain**2 * config.positive("query_pre_attn_scalar", size) ** -0.5
        cap, self.logit_cap = (config.positive(k) if config.values.get(k) else 0 for k in CAPS)
        self.scorings = tuple(Scoring(scale, cap, window) for window in self._windows())
        self.activation = read_activation(config, self.activation_key)
        self.epsilon = config.positive("rms_norm_eps")
        self.tied = config.get("tie_word_embeddings", False)
        self.qkv_bias = self.out_bias = config.get("attention_bias", False)

    @property
    def flops_per_token(self) -> float:
        projections = 2 * (self.heads.query + self.heads.kv) * self.heads.size + 3 * self.inner
        return 2.0 * self.layers * self.width * projections

    def block(self, weights: Weights, layer: int) -> Block:
        return Block(
            self.norm(weights / "input_layernorm"),
            self.mixer(weights, layer),
            self.norm(weights / "post_attention_layernorm"),
            self.feed_forward(weights, layer),
        )

    def mixer(self, weights: Weights, layer: int) -> Mixer:
        return self.attention(weights / "self_attn", layer)

    def attention(self, weights: Weights, layer: int) -> CausalAttention:
        scoring, biases = self.scorings[layer], (self.qkv_bias, self.out_bias)
        return CausalAttention(weights, self.width, self.heads, layer, scoring, *biases)

    def feed_forward(self, weights: Weights, layer: int) -> FeedForward:
        bias = self.settings.get("mlp_bias", False)
        return GatedMLP(weights / "mlp", self.width, self.inner, self.activation, bias)

    def norm(self, weights: Weights) -> RMSNorm:
        return RMSNorm(weights, self.width, self.epsilon)

    def slides(self, layer: int) -> bool:
        """Whether a layer has the sliding window, where the config lists no `layer_types`."""
        return layer >= self.settings.get("max_window_layers", 0)

    def _windows(self) -> list[int]:
        """Each layer's window, or 0. Qwen's configs give a window that is not in use."""
        config = self.settings
        in_use = config.get("use_sliding_window", False) and config.values.get("sliding_window")
        window = config.size("sliding_window") if in_use else 0
        if not (types := config.get("layer_types", list[str]())):
            return [window * self.slides(layer) for layer in range(self.layers)]
        known = {"sliding_attention": window, "full_attention": 0}
        if len(types) != self.layers or not known.keys() >= set(map(str, types)):
            raise ModelError(
                f"{config.origin}: layer_types must give {self.layers} of {' or '.join(known)}"
            )
        return [known[name] for name in types]
