"""The CLIP, SigLIP and SigLIP 2 vision towers, which differ only in how they start."""

import math
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from foveal.backends.ops import Ops, Tensor
from foveal.hub.settings import Settings
from foveal.layers.attention import Patches, TowerAttention
from foveal.layers.mlp import MLP
from foveal.layers.norm import LayerNorm
from foveal.layers.tower import TowerBlock, TowerConfig, resized_table
from foveal.media.views import Patching, View
from foveal.utils.arrays import Indices
from foveal.weights.precision import Role
from foveal.weights.source import Weights

SIGLIP_DEFAULTS: dict[str, Any] = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 16,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}
CLIP_DEFAULTS = SIGLIP_DEFAULTS | {
    "patch_size": 32,
    "hidden_act": "quick_gelu",
    "layer_norm_eps": 1e-5,
}


def patches_per_side(vision: Settings) -> int:
    """Returns the side of the square table of learned positions, in patches."""
    return vision.count("image_size") // vision.count("patch_size")


class Siglip:
    has_class_token = False
    is_channels_last = False  # In a patch.

    def __init__(self, vision: Settings, weights: Weights, depth: int | None = None) -> None:
        """With a depth, only that many blocks are loaded, and only `states` can be called."""
        vision = vision.with_defaults(SIGLIP_DEFAULTS)
        c = TowerConfig.read(vision)
        self.width, self.patch_size, self.side = c.width, c.patch_size, patches_per_side(vision)
        self._load_embeddings(c, weights)
        layers = weights / "encoder.layers"
        self.blocks = [_block(c, layers / i) for i in range(c.layers if depth is None else depth)]
        for i in range(len(self.blocks), c.layers):
            layers.skip(f"{i}.*")
        weights.skip("head.*")
        if depth is None:
            self.norm = LayerNorm(weights / "post_layernorm", c.width, c.epsilon)
        weights.skip("post_layernorm.*")

    def __call__(self, ops: Ops, view: View, positions: Indices | None = None) -> Tensor:
        """Returns one row per patch. `positions` picks each patch's row of the position table."""
        return self.norm(ops, deque(self.states(ops, view, positions), maxlen=1).pop())

    def states(self, ops: Ops, view: View, positions: Indices | None = None) -> Iterator[Tensor]:
        """Yields the first block's input, then each block's output. Frames attend separately."""
        x, patches = self._embed(ops, view, positions), self._patches(ops, view)
        yield x
        for block in self.blocks:
            x = block(ops, x, patches)
            yield x

    def _rows(self, view: View) -> int:
        return math.prod(view.grid(self.patch_size)) + self.has_class_token

    def _patches(self, ops: Ops, view: View) -> Patches:
        return Patches([self._rows(view)] * view.frames)

    def _placed(self, ops: Ops, view: View, positions: Indices | None) -> Tensor:
        picks = np.arange(self._rows(view), dtype=np.int32) if positions is None else positions
        return ops.gather_rows(
            self.position_table, ops.tensor(np.tile(picks, view.frames)[:, None])
        )

    def _load_embeddings(self, c: TowerConfig, weights: Weights) -> None:
        scope, size = weights / "embeddings", c.patch_size
        kernel = 3 * size**2 if self.is_channels_last else (3, size, size)
        scope.skip("position_ids")
        bias = not self.has_class_token
        self.patch_embedding = scope.linear("patch_embedding", c.width, kernel, bias, Role.OTHER)
        rows = self.side**2 + self.has_class_token
        table = scope.array("position_embedding.weight", rows, c.width)
        if self.has_class_token:
            table[0] += scope.array("class_embedding", c.width)
        self.position_table = weights.ops.tensor(table)

    def _embed(self, ops: Ops, view: View, positions: Indices | None) -> Tensor:
        # The class token is a zero patch, plus its row of the table.
        patching = Patching(self.patch_size, 1, self.is_channels_last, self.has_class_token)
        patches, placed = ops.patches(view, patching), self._placed(ops, view, positions)
        return ops.linear(patches, self.patch_embedding, residual=placed)


class Siglip2(Siglip):
    """NaFlex takes a view of any shape, and resizes its table of positions to that."""

    is_channels_last = True

    def __init__(self, vision: Settings, weights: Weights) -> None:
        patch = vision.count("patch_size", SIGLIP_DEFAULTS["patch_size"])
        side = math.isqrt(vision.width("num_patches", 256))
        super().__init__(vision.overridden({"image_size": side * patch}), weights)

    def _placed(self, ops: Ops, view: View, positions: Indices | None) -> Tensor:
        grid = view.grid(self.patch_size)
        return resized_table(ops, self.position_table, self.side, grid, "antialiased")


class Clip(Siglip):
    """SigLIP with a class token as its first row, and a layer norm on the embeddings."""

    has_class_token = True

    def __init__(self, vision: Settings, weights: Weights, depth: int | None = None) -> None:
        super().__init__(vision.with_defaults(CLIP_DEFAULTS), weights, depth)

    def _load_embeddings(self, c: TowerConfig, weights: Weights) -> None:
        super()._load_embeddings(c, weights)
        self.first_norm = LayerNorm(weights / "pre_layrnorm", c.width, c.epsilon)  # Sic.

    def _embed(self, ops: Ops, view: View, positions: Indices | None) -> Tensor:
        return self.first_norm(ops, super()._embed(ops, view, positions))


def _block(c: TowerConfig, weights: Weights) -> TowerBlock:
    return TowerBlock(
        LayerNorm(weights / "layer_norm1", c.width, c.epsilon),
        TowerAttention(weights / "self_attn", c.width, c.heads, out="out_proj"),
        LayerNorm(weights / "layer_norm2", c.width, c.epsilon),
        MLP(weights / "mlp", c.width, c.inner, c.activation),
    )
