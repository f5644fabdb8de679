"""Gemma 4's assistants: a few narrow layers that draft from the target's state and KV cache."""

from typing import cast

import numpy as np

from foveal.backends.backend import Backend
from foveal.backends.ops import Ops, Paging, Tensor
from foveal.errors import ModelError
from foveal.hub.settings import Settings
from foveal.layers.attention import CausalAttention
from foveal.layers.block import LayerCache, Step
from foveal.layers.rotary import RotaryEmbedding
from foveal.models.base import Decoder, Family, Model
from foveal.models.decoders.architecture import FULL
from foveal.models.decoders.draft_head import TARGET_HIDDEN, target_hidden
from foveal.models.decoders.gemma4 import Gemma4
from foveal.models.decoders.transformer import Transformer, read_text
from foveal.utils.arrays import Indices
from foveal.weights.precision import Role
from foveal.weights.safetensors_file import StoredTensor
from foveal.weights.source import Weights


class AssistantLayers(Gemma4):
    """Each layer has only queries, and reads the cache of the target's last layer of its type."""

    def __init__(self, config: Settings, target: Transformer) -> None:
        plain = {"num_kv_shared_layers": 0, "use_bidirectional_attention": None}
        super().__init__(config.overridden(plain))
        self.settings.require("hidden_size_per_layer_input", 0)
        self.theirs = {
            kind: block.mixer
            for kind, block in zip(target.config.layer_types, target.blocks, strict=True)
        }

    def attention(self, weights: Weights, layer: int) -> CausalAttention:
        kind = self.layer_types[layer]
        heads = self.global_heads if kind == FULL else self.heads
        own = self.build_attention(weights, layer, heads, ("q_proj", "", ""))
        theirs = self.theirs.get(kind)
        if not (
            isinstance(theirs, CausalAttention)
            and (own.own.kv, own.heads.size) == (theirs.own.kv, theirs.heads.size)
        ):
            raise ModelError(f"{self.settings.origin}: its {kind} heads are not the model's")
        # A window counts the row's own token, whose keys are not in the cache yet.
        window = theirs.scoring.window and max(1, theirs.scoring.window - 1)
        own.layer, own.scoring = theirs.layer, own.scoring._replace(window=window)
        return own


class Assistant:
    """A decoder whose row reads a token and the state before it. It writes to no cache."""

    def __init__(self, config: Settings, weights: Weights, target: Decoder) -> None:
        sizes = config.width("backbone_hidden_size"), read_text(config).width("vocab_size")
        if not (
            isinstance(target, Transformer)
            and isinstance(target.config, Gemma4)
            and sizes == (target.width, target.vocab_size)
        ):
            raise ModelError(
                f"{config.origin}: this assistant is for a Gemma 4 model with a hidden size of "
                f"{sizes[0]} and {sizes[1]} tokens"
            )
        self.target, weights = target, weights.of_decoder()
        self.config = c = AssistantLayers(read_text(config), target)
        self.width, self.vocab_size, self.flops_per_token = *sizes, c.flops_per_token
        self.context_length, self.default_length = target.context_length, target.default_length
        self.position_axes = 1
        self.cache_specs: list[LayerCache] = []
        self.inputs = {TARGET_HIDDEN: target_hidden(self.width)}
        body = weights / "model"
        self.before = weights.linear("pre_projection", c.width, 2 * self.width)
        self.blocks = [c.block(body / "layers" / i, i) for i in range(c.layers)]
        self.norm = c.norm(body / "norm")
        self.after = weights.linear("post_projection", self.width, c.width)
        # Its own embeddings serve only as its head.
        if config.get("tie_word_embeddings", True) and body.tie("embed_tokens", weights, "lm_head"):
            self.head = body.vocabulary("embed_tokens", c.vocab_size, c.width)
        else:
            body.skip("embed_tokens.*")
            self.head = weights.vocabulary("lm_head", c.vocab_size, c.width)
        self.clusters = None
        if config.get("use_ordered_embeddings", False):
            self.clusters = Clusters(config, weights / "masked_embedding", c)
        weights.skip("masked_embedding.*")

    def set_max_length(self, ops: Ops, length: int) -> None:
        ropes = self.config.rope, self.config.window_rope or self.config.rope
        self.rotaries = [RotaryEmbedding(ops, rope, length) for rope in ropes]

    def embed(self, ops: Ops, ids: Tensor) -> Tensor:
        return self.target.embed(ops, ids)

    def __call__(
        self,
        ops: Ops,
        hidden: Tensor,
        positions: Tensor,
        paging: Paging,
        kept_rows: Tensor,
        **inputs: Tensor,
    ) -> Tensor:
        angles, window_angles = (rotary(ops, positions) for rotary in self.rotaries)
        step = Step(angles, paging, {}, window_angles=window_angles)
        hidden = ops.linear(ops.join([hidden, inputs[TARGET_HIDDEN]]), self.before)
        for block in self.blocks:
            hidden = block(ops, hidden, step)
        return self.norm(ops, ops.gather_rows(hidden, kept_rows))

    def last_hidden_state(self, ops: Ops, hidden: Tensor) -> Tensor:
        return ops.linear(hidden, self.after)

    def logits(self, ops: Ops, hidden: Tensor) -> Tensor:
        if not self.clusters:
            return ops.linear(hidden, self.head)
        host = cast(Backend, ops)
        tokens = self.clusters.candidates(host, hidden)
        rows = host.to_numpy(ops.embed(self.head, ops.tensor(tokens.ravel()), 1))
        scores = np.einsum("rtw,rw->rt", rows.reshape(*tokens.shape, -1), host.to_numpy(hidden))
        logits = np.full((len(tokens), self.vocab_size), -np.inf, np.float32)
        np.put_along_axis(logits, tokens, scores, 1)
        return ops.tensor(logits)


class Clusters:
    """The vocabulary in clusters of one size. Only the likeliest few get logits."""

    def __init__(self, config: Settings, weights: Weights, c: Gemma4) -> None:
        count = config.count("num_centroids", 2048)
        self.top = config.count("centroid_intermediate_top_k", 32)
        self.centroids = weights.linear("centroids", count, c.width, role=Role.ROUTER)
        stored = weights.checkpoint.take(f"{weights.prefix}token_ordering", (c.vocab_size,))
        assert isinstance(stored, StoredTensor)  # Only a matrix can be quantized.
        order = stored.read_as(np.int32 if stored.dtype == "I32" else np.int64)
        is_whole = np.array_equal(np.sort(order), np.arange(c.vocab_size))
        if c.vocab_size % count or self.top > count or not is_whole:
            raise ModelError(f"{stored.name} does not sort the tokens into {count} clusters")
        self.tokens = order.astype(np.int32).reshape(count, -1)

    def candidates(self, ops: Backend, hidden: Tensor) -> Indices:
        """For each row, the tokens of its clusters."""
        scores = ops.to_numpy(ops.linear(hidden, self.centroids))
        best = np.argpartition(scores, -self.top)[:, -self.top :]
        return self.tokens[best].reshape(len(scores), -1)


def _alone(config: Settings, weights: Weights) -> Model:
    raise ModelError(
        f"{config.origin} is an assistant's, which only drafts for a Gemma 4 model: "
        "name it as the model in speculative_config"
    )


FAMILY = Family(_alone, assistant=Assistant)
