"""A head for multi-token prediction: one more block, which guesses a token further."""

from collections.abc import Sequence

import numpy as np

from foveal.backends.ops import Ops, Paging, Tensor
from foveal.errors import ModelError
from foveal.layers.attention import CausalAttention
from foveal.layers.block import LayerCache, Step
from foveal.layers.rotary import RotaryEmbedding
from foveal.models.base import Decoder, TokenInput, Tokens
from foveal.models.decoders.architecture import FULL
from foveal.models.decoders.transformer import Transformer
from foveal.utils.arrays import Floats
from foveal.weights.source import Weights

TARGET_HIDDEN = "target_hidden"


class DraftHead:
    """A decoder whose row i reads the target's last hidden state at i, and the token at i + 1.

    Its positions are its rows' indices, also after an image, where the target's fall behind.
    """

    def __init__(self, target: Decoder, weights: Weights) -> None:
        """`weights` has the tensors that the target had no use for."""
        if not (isinstance(target, Transformer) and (layout := target.config.head_layout())):
            raise ModelError(
                "the method mtp needs Qwen3.5, Qwen3.6 or GLM-OCR: try ngram or draft_model"
            )
        c, weights = target.config, weights.of_decoder() / layout.scope
        if not weights.checkpoint.has_prefix(weights.prefix):
            raise ModelError(
                f"the method mtp needs the tensors {weights.prefix}*, which are missing"
            )
        c.settings.require("mtp_num_hidden_layers", 1)
        c.settings.require("mtp_use_dedicated_embeddings", False)
        for name in layout.copies:
            weights.skip(f"{name}.*")
        self.target, self.passes_normed = target, layout.passes_normed
        self.width, self.vocab_size = c.width, c.vocab_size
        self.context_length, self.default_length = target.context_length, target.default_length
        self.position_axes = target.position_axes
        self.flops_per_token = c.flops_per_token / c.layers
        self.embedding_norm = c.norm(weights / layout.embedding_norm)
        self.hidden_norm = c.norm(weights / layout.hidden_norm)
        self.fc = weights.linear(layout.projection, c.width, 2 * c.width)
        scope = weights / layout.block if layout.block else weights
        self.block = c.block(scope, c.layer_types.index(FULL) if FULL in c.layer_types else 0)
        assert isinstance(self.block.mixer, CausalAttention)
        self.block.mixer.layer = 0  # Its cache has no other.
        self.cache_specs: list[LayerCache] = [self.block.mixer.cache_spec]
        self.norm = c.norm(weights / layout.norm)
        self.inputs = {TARGET_HIDDEN: target_hidden(c.width)}
        weights.checkpoint.require_all_used(weights.prefix)

    def set_max_length(self, ops: Ops, length: int) -> None:
        self.rotary = RotaryEmbedding(ops, self.target.config.rope, length)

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
        pair = self.embedding_norm(ops, hidden), self.hidden_norm(ops, inputs[TARGET_HIDDEN])
        step = Step(self.rotary(ops, positions), paging, {}, kept_rows)
        return self.block(ops, ops.linear(ops.join(pair), self.fc), step)

    def last_hidden_state(self, ops: Ops, hidden: Tensor) -> Tensor:
        return self.norm(ops, hidden) if self.passes_normed else hidden

    def logits(self, ops: Ops, hidden: Tensor) -> Tensor:
        return ops.linear(self.norm(ops, hidden), self.target.head)


def target_hidden(width: int) -> TokenInput:
    """A part may have states for its last tokens only. The others get zeros."""

    def values(parts: Sequence[Tokens]) -> Floats:
        states, end = np.zeros((sum(len(p.token_ids) for p in parts), width), np.float32), 0
        for part in parts:
            end += len(part.token_ids)
            if (known := part.target_hidden) is not None:
                states[end - len(known) : end] = known
        return states

    return TokenInput(width, values, np.float32)
