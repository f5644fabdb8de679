"""What sets Llama, Mistral, Qwen and Gemma 2 apart, read from their configs."""

from dataclasses import dataclass
from typing import Any

from foveal.backends.ops import Activation, Scoring
from foveal.errors import ModelError
from foveal.hub.settings import Settings
from foveal.layers.mlp import read_activation
from foveal.layers.rotary import Rope, read_rope
from foveal.weights.source import Heads

# Published configs leave out what equals these. An explicit null means "none", or "derive it".
_LLAMA: dict[str, Any] = {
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
_QWEN = _LLAMA | {
    "vocab_size": 151_936,
    "intermediate_size": 22_016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32_768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": _LLAMA,
    "mistral": _LLAMA
    | {
        "intermediate_size": 14_336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "sliding_window": 4096,
    },
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "gemma2": _LLAMA
    | {
        "vocab_size": 256_000,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 8192,
        "hidden_activation": "gelu_pytorch_tanh",
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "attn_logit_softcapping": 50,
        "final_logit_softcapping": 30,
    },
}
# Variants of these models that we do not implement, and the values that ask for none of them.
PLAIN: dict[str, Any] = {
    "use_bidirectional_attention": False,
    "is_causal": True,
    "dual_chunk_attention_config": None,
    "attention_chunk_size": None,
    "clip_qkv": None,
    "scale_emb": 1,
    "scale_depth": None,
}


@dataclass(frozen=True)
class TransformerConfig:
    vocab_size: int
    width: int
    inner: int
    heads: Heads
    scorings: tuple[Scoring, ...]  # One per layer.
    rope: Rope
    activation: Activation
    epsilon: float
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    head_norms: bool  # Of queries and keys.
    tied: bool
    logit_cap: float
    # Gemma also norms each branch's output, stores norm weights less one, and scales embeddings.
    gemma: bool

    @classmethod
    def read(cls, config: Settings) -> "TransformerConfig":
        kind = config.get("model_type", "llama")
        if kind not in DEFAULTS:
            raise ModelError(f"{config.origin}: a text model of type {kind!r} is not supported")
        for key, plain in PLAIN.items():
            config.require(key, plain)
        nullable = ("num_key_value_heads", "sliding_window", *_CAPS)
        config = config.with_defaults(DEFAULTS[kind], nullable)
        gemma = kind == "gemma2"

        width, query = config.size("hidden_size"), config.size("num_attention_heads")
        kv = config.size("num_key_value_heads", query)
        heads = Heads(query, kv, config.size("head_dim", width // query))
        if query % kv or heads.size % 2:
            raise ModelError(
                f"{config.origin}: {query} heads of size {heads.size} on {kv} KV heads cannot work"
            )
        rope = read_rope(config, heads.size)
        scale = rope.gain**2 * config.positive("query_pre_attn_scalar", heads.size) ** -0.5
        score_cap, logit_cap = (config.positive(k) if config.values.get(k) else 0 for k in _CAPS)
        bias = config.get("attention_bias", False)
        return cls(
            vocab_size=config.size("vocab_size"),
            width=width,
            inner=config.size("intermediate_size"),
            heads=heads,
            scorings=tuple(Scoring(scale, score_cap, w) for w in _windows(config, kind)),
            rope=rope,
            activation=read_activation(config, "hidden_activation" if gemma else "hidden_act"),
            epsilon=config.positive("rms_norm_eps"),
            qkv_bias=bias or kind == "qwen2",
            out_bias=bias and kind != "qwen2",
            mlp_bias=config.get("mlp_bias", False),
            head_norms=kind == "qwen3",
            tied=config.get("tie_word_embeddings", False),
            logit_cap=logit_cap,
            gemma=gemma,
        )


_CAPS = ("attn_logit_softcapping", "final_logit_softcapping")


def _windows(config: Settings, kind: str) -> list[int]:
    """Each layer's sliding window, or 0."""
    layers = range(config.size("num_hidden_layers"))
    # Qwen's configs give a window that is not in use.
    in_use = config.get("use_sliding_window", kind in ("mistral", "gemma2"))
    window = config.size("sliding_window") if in_use and config.values.get("sliding_window") else 0
    if types := config.get("layer_types", list[str]()):
        known = {"sliding_attention": window, "full_attention": 0}
        if len(types) != len(layers) or not known.keys() >= set(map(str, types)):
            raise ModelError(
                f"{config.origin}: layer_types must give {len(layers)} of {' or '.join(known)}"
            )
        return [known[name] for name in types]
    if kind == "gemma2":
        return [0 if layer % 2 else window for layer in layers]
    return [window if layer >= config.get("max_window_layers", 0) else 0 for layer in layers]
