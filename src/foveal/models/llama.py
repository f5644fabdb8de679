"""The Llama decoder."""

from dataclasses import dataclass

from foveal.backends.ops import Activation, KVShape, Ops, Paging, Tensor
from foveal.errors import ModelError
from foveal.layers.attention import CausalAttention, Context, Heads
from foveal.layers.mlp import GatedMLP, read_activation
from foveal.layers.norm import RMSNorm
from foveal.layers.rotary import read_frequencies
from foveal.models.base import Model
from foveal.weights.settings import Settings
from foveal.weights.source import Weights


@dataclass(frozen=True)
class Config:
    width: int
    inner: int
    layers: int
    heads: Heads
    activation: Activation
    epsilon: float
    attention_bias: bool
    mlp_bias: bool

    @classmethod
    def read(cls, config: Settings) -> "Config":
        """Published configs leave out what equals these defaults."""
        width = config.size("hidden_size", 4096)
        query = config.size("num_attention_heads", 32)
        kv = config.size("num_key_value_heads", query)
        heads = Heads(query, kv, config.size("head_dim", width // query))
        if query % kv or heads.size % 2:
            raise ModelError(
                f"{config.origin}: {query} heads of size {heads.size} on {kv} KV heads cannot work"
            )
        return cls(
            width=width,
            inner=config.size("intermediate_size", 11008),
            layers=config.size("num_hidden_layers", 32),
            heads=heads,
            activation=read_activation(config, "silu"),
            epsilon=config.get("rms_norm_eps", 1e-6),
            attention_bias=config.get("attention_bias", False),
            mlp_bias=config.get("mlp_bias", False),
        )


class Block:
    def __init__(self, c: Config, weights: Weights, layer: int) -> None:
        self.attention_norm = RMSNorm(weights / "input_layernorm", c.width, c.epsilon)
        self.attention = CausalAttention(
            weights / "self_attn", c.width, c.heads, c.attention_bias, layer
        )
        self.mlp_norm = RMSNorm(weights / "post_attention_layernorm", c.width, c.epsilon)
        self.mlp = GatedMLP(weights / "mlp", c.width, c.inner, c.activation, c.mlp_bias)

    def __call__(self, ops: Ops, x: Tensor, context: Context) -> Tensor:
        x = self.attention(ops, self.attention_norm(ops, x), context, residual=x)
        return self.mlp(ops, self.mlp_norm(ops, x), residual=x)


class Llama:
    def __init__(self, config: Settings, body: Weights, head: Weights, tied: bool) -> None:
        c = Config.read(config)
        self.width = c.width
        self.vocab_size = config.size("vocab_size", 32000)
        self.context_length = config.size("max_position_embeddings", 2048)
        self.kv_shape = KVShape(c.layers, c.heads.kv, c.heads.size)
        projections = 2 * (c.heads.query + c.heads.kv) * c.heads.size + 3 * c.inner
        self.flops_per_token = 2.0 * c.layers * c.width * projections

        self.frequencies = body.ops.tensor(read_frequencies(config, c.heads.size))
        body.skip("*rotary_emb.inv_freq")
        self.embeddings = body.linear("embed_tokens", self.vocab_size, c.width)
        self.blocks = [Block(c, body / "layers" / i, i) for i in range(c.layers)]
        self.norm = RMSNorm(body / "norm", c.width, c.epsilon)
        if tied:
            head.skip("lm_head.weight")
        self.head = self.embeddings if tied else head.linear("lm_head", self.vocab_size, c.width)

    def embed(self, ops: Ops, ids: Tensor) -> Tensor:
        return ops.embed(self.embeddings, ids)

    def __call__(self, ops: Ops, hidden: Tensor, positions: Tensor, paging: Paging) -> Tensor:
        context = Context(ops.rotary_angles(positions, self.frequencies), paging)
        for block in self.blocks:
            hidden = block(ops, hidden, context)
        return hidden

    def logits(self, ops: Ops, hidden: Tensor) -> Tensor:
        return ops.linear(self.norm(ops, hidden), self.head)


def build(config: Settings, weights: Weights) -> Model:
    tied = config.get("tie_word_embeddings", False)
    return Model(Llama(config, body=weights / "model", head=weights, tied=tied))
