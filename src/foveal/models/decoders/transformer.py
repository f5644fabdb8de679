"""Every family's decoder: embeddings, the blocks of an `Architecture`, and a head."""

from functools import partial

from foveal.backends.ops import KVShape, Ops, Paging, Tensor
from foveal.errors import ModelError
from foveal.hub.settings import Settings
from foveal.layers.block import Step
from foveal.models.base import Family, Model
from foveal.models.decoders.architecture import Architecture
from foveal.models.decoders.gemma2 import Gemma2
from foveal.models.decoders.mistral import Mistral
from foveal.models.decoders.qwen import Qwen2, Qwen3
from foveal.utils.arrays import round_to_bfloat16
from foveal.weights.source import Weights

# A vision model's config names its decoder by one of these, as its `model_type`.
ARCHITECTURES = {
    "llama": Architecture,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "gemma2": Gemma2,
}


class Transformer:
    def __init__(
        self,
        config: Settings,
        body: Weights,
        head: Weights,
        architecture: type[Architecture] | None = None,
    ) -> None:
        """`body` holds the embeddings and the layers, and `head` holds `lm_head`."""
        kind = config.get("model_type", "llama")
        if not (architecture := architecture or ARCHITECTURES.get(kind)):
            raise ModelError(f"{config.origin}: a text model of type {kind!r} is not supported")
        self.config = c = architecture(config)
        self.width, self.vocab_size, self.flops_per_token = c.width, c.vocab_size, c.flops_per_token
        self.context_length, self.default_length = c.rope.context_length, c.rope.default_length
        self.position_axes = int(c.rope.axes.max()) + 1

        body.skip("*rotary_emb.inv_freq")
        is_tied = c.tied and body.tie("embed_tokens", head, "lm_head")
        self.embeddings = body.vocabulary("embed_tokens", c.vocab_size, c.width)
        self.embedding_scale = c.embedding_scale
        if body.ops.precision == "bfloat16":  # Training rounded it too: Gemma 2 9b's is 59.75.
            self.embedding_scale = round_to_bfloat16(self.embedding_scale)
        self.blocks = [c.block(body.of_decoder() / "layers" / i, i) for i in range(c.layers)]
        self.cache_specs = [block.mixer.cache_spec for block in self.blocks]
        self.kv_shape = KVShape(c.layers, c.heads.kv, c.heads.size)
        self.norm = c.norm(body / "norm")
        self.head = (
            self.embeddings if is_tied else head.vocabulary("lm_head", c.vocab_size, c.width)
        )

    def set_max_length(self, ops: Ops, length: int) -> None:
        self.frequencies = ops.tensor(self.config.rope.table(length))

    def embed(self, ops: Ops, ids: Tensor) -> Tensor:
        return ops.embed(self.embeddings, ids, self.embedding_scale)

    def __call__(
        self,
        ops: Ops,
        hidden: Tensor,
        positions: Tensor,
        paging: Paging,
        kept_rows: Tensor,
        **inputs: Tensor,
    ) -> Tensor:
        step = Step(ops.rotary_angles(positions, self.frequencies), paging, inputs)
        for block in self.blocks[:-1]:
            hidden = block(ops, hidden, step)
        return self.blocks[-1](ops, hidden, step._replace(kept_rows=kept_rows))

    def logits(self, ops: Ops, hidden: Tensor) -> Tensor:
        logits = ops.linear(self.norm(ops, hidden), self.head)
        return ops.soft_cap(logits, self.config.logit_cap) if self.config.logit_cap else logits


def build_text_model(architecture: type[Architecture], config: Settings, weights: Weights) -> Model:
    return Model(Transformer(config, weights / "model", weights, architecture))


LLAMA = Family(partial(build_text_model, Architecture))
MISTRAL = Family(partial(build_text_model, Mistral))
QWEN2 = Family(partial(build_text_model, Qwen2))
QWEN3 = Family(partial(build_text_model, Qwen3))
GEMMA2 = Family(partial(build_text_model, Gemma2), stop_tokens=("<end_of_turn>",))
