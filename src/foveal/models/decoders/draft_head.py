"""Qwen3.5's head for multi-token prediction: one more block, which guesses a token further."""

from collections.abc import Sequence

import numpy as np

from foveal.backends.ops import Ops, Paging, Tensor
from foveal.errors import ModelError
from foveal.layers.attention import CausalAttention
from foveal.layers.block import LayerCache, Step
from foveal.models.base import Decoder, TokenInput, Tokens
from foveal.models.decoders.architecture import FULL
from foveal.models.decoders.qwen3_5 import Qwen3_5
from foveal.models.decoders.transformer import Transformer
from foveal.utils.arrays import Floats
from foveal.weights.source import Weights


class DraftHead:
    """A decoder whose row i reads the target's last hidden state at i, and the token at i + 1."""

    def __init__(self, target: Decoder, weights: Weights) -> None:
        if not (isinstance(target, Transformer) and isinstance(c := target.config, Qwen3_5)):
            raise ModelError("the method mtp needs Qwen3.5 or 3.6: try ngram or draft_model")
        if not weights.checkpoint.has_prefix(weights.prefix):
            raise ModelError(
                f"the method mtp needs the tensors {weights.prefix}*, which are missing"
            )
        c.settings.require("mtp_num_hidden_layers", 1)
        c.settings.require("mtp_use_dedicated_embeddings", False)
        self.target, weights = target, weights.of_decoder()
        self.width, self.vocab_size = c.width, c.vocab_size
        self.context_length, self.default_length = target.context_length, target.default_length
        self.position_axes = target.position_axes
        self.flops_per_token = c.flops_per_token / c.layers
        self.embedding_norm = c.norm(weights / "pre_fc_norm_embedding")
        self.hidden_norm = c.norm(weights / "pre_fc_norm_hidden")
        self.fc = weights.linear("fc", c.width, 2 * c.width)
        self.block = c.block(weights / "layers.0", c.layer_types.index(FULL))
        assert isinstance(self.block.mixer, CausalAttention)
        self.block.mixer.layer = 0  # Its cache has no other.
        self.cache_specs: list[LayerCache] = [self.block.mixer.cache_spec]
        self.norm = c.norm(weights / "norm")
        self.inputs = {"target_hidden": TokenInput(c.width, self._target_hidden, np.float32)}

    def set_max_length(self, ops: Ops, length: int) -> None:
        self.frequencies = ops.tensor(self.target.config.rope.table(length))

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
        pair = self.embedding_norm(ops, hidden), self.hidden_norm(ops, inputs["target_hidden"])
        step = Step(ops.rotary_angles(positions, self.frequencies), paging, {}, kept_rows)
        return self.block(ops, ops.linear(ops.join(pair), self.fc), step)

    def last_hidden_state(self, ops: Ops, hidden: Tensor) -> Tensor:
        return self.norm(ops, hidden)

    def logits(self, ops: Ops, hidden: Tensor) -> Tensor:
        return ops.linear(self.norm(ops, hidden), self.target.head)

    def _target_hidden(self, parts: Sequence[Tokens]) -> Floats:
        """A part may have states for its last tokens only. The others get zeros."""
        values, end = np.zeros((sum(len(p.token_ids) for p in parts), self.width), np.float32), 0
        for part in parts:
            end += len(part.token_ids)
            if (known := part.target_hidden) is not None:
                values[end - len(known) : end] = known
        return values
