"""What encoders with rotary positions share. Their layers are a decoder's, and see both ways."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import cast

import numpy as np

from foveal.backends.ops import Ops, Paging, Tensor
from foveal.errors import ModelError
from foveal.hub.settings import Settings
from foveal.layers.attention import LOOKAHEAD, CausalAttention
from foveal.layers.block import CacheSpec, DecoderLayer, LayerCache, Step
from foveal.layers.rotary import Rope, RotaryEmbedding
from foveal.models.base import Model, TokenInput, Tokens, later_rows
from foveal.utils.arrays import Indices
from foveal.weights.source import Heads

WINDOW_LOOKAHEAD = "window_lookahead"


class RotaryEncoder(ABC):
    """A text runs whole in one step. No later step reads its keys, so all layers use one cache.

    A layer with a window sees as far ahead as it sees back.
    """

    position_axes = 1

    def __init__(
        self,
        config: Settings,
        blocks: Sequence[DecoderLayer],
        rope: Rope,
        window_rope: Rope | None = None,
    ) -> None:
        self.width, self.vocab_size = config.width("hidden_size"), config.width("vocab_size")
        self.context_length, self.default_length = rope.context_length, rope.default_length
        self.blocks, self._ropes = blocks, (rope, window_rope or rope)
        attentions = [cast(CausalAttention, block.mixer) for block in blocks]
        for attention in attentions:
            attention.layer, attention.is_two_way = 0, True
        self._windows = [attention.scoring.window for attention in attentions]
        cache = cast(CacheSpec, attentions[0].cache_spec)
        self.cache_specs: list[LayerCache] = [cache._replace(window=0)]
        per_layer = self.width * (4 * self.width + 3 * config.width("intermediate_size"))
        self.flops_per_token = 2.0 * len(blocks) * per_layer
        self.inputs = {LOOKAHEAD: TokenInput(1, later_rows)}
        if window := max(self._windows):
            self.inputs[WINDOW_LOOKAHEAD] = TokenInput(1, partial(_later_in_window, window))

    def set_max_length(self, ops: Ops, length: int) -> None:
        self.rotary, self.window_rotary = (RotaryEmbedding(ops, r, length) for r in self._ropes)

    @abstractmethod
    def embed(self, ops: Ops, ids: Tensor) -> Tensor: ...

    def __call__(
        self,
        ops: Ops,
        hidden: Tensor,
        positions: Tensor,
        paging: Paging,
        kept_rows: Tensor,
        **inputs: Tensor,
    ) -> Tensor:
        full = windowed = Step(self.rotary(ops, positions), paging, inputs)
        if any(self._windows):
            angles = self.window_rotary(ops, positions)
            windowed = Step(angles, paging, {LOOKAHEAD: inputs[WINDOW_LOOKAHEAD]})
        for block, window in zip(self.blocks, self._windows, strict=True):
            kept = kept_rows if block is self.blocks[-1] else None
            hidden = block(ops, hidden, (windowed if window else full)._replace(kept_rows=kept))
        return hidden

    def logits(self, ops: Ops, hidden: Tensor) -> Tensor:
        raise NotImplementedError("only a cross-encoder has a head")

    def as_model(self) -> Model:
        return Model(self, two_way_tokens=self.context_length)


def read_heads(config: Settings) -> Heads:
    width, heads = config.width("hidden_size"), config.count("num_attention_heads")
    if width % (2 * heads):
        raise ModelError(f"{config.origin}: {heads} heads in a width of {width} cannot work")
    return Heads(heads, heads, width // heads)


def _later_in_window(window: int, parts: Sequence[Tokens]) -> Indices:
    """A window counts the token itself."""
    return np.minimum(later_rows(parts), np.int32(window - 1))
