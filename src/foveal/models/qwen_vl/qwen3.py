"""The tower of Qwen3-VL and Qwen3.5. Some blocks' outputs go deep into the decoder too."""

from foveal.backends.ops import Ops, Tensor
from foveal.errors import ModelError
from foveal.hub.settings import Settings
from foveal.layers.mlp import MLP
from foveal.layers.norm import LayerNorm
from foveal.layers.tower import TowerConfig, resized_table
from foveal.media.views import View
from foveal.models.base import Model
from foveal.models.decoders.architecture import Architecture
from foveal.models.decoders.transformer import DRAFT_HEAD, Transformer, read_text
from foveal.models.towers.dynamic import DynamicConfig, DynamicTower
from foveal.weights.source import Weights

VISION_DEFAULTS = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "patch_size": 16,
    "hidden_act": "gelu_pytorch_tanh",
}
LINEARS = "linear_fc1", "linear_fc2"


def read_vision(config: Settings) -> DynamicConfig:
    return DynamicConfig.read(config.section("vision_config"), VISION_DEFAULTS)


class Merger:
    def __init__(
        self, c: DynamicConfig, weights: Weights, outputs: int, norms_squares: bool
    ) -> None:
        width, self.norms_squares = c.tower.width * c.merge**2, norms_squares
        normed = width if norms_squares else c.tower.width
        self.norm = LayerNorm(weights / "norm", normed, c.tower.epsilon)
        self.mlp = MLP(weights, width, width, "gelu", outputs, LINEARS)

    def __call__(self, ops: Ops, x: Tensor, squares: Tensor) -> Tensor:
        if self.norms_squares:
            return self.mlp(ops, self.norm(ops, ops.gather_rows(x, squares)))
        return self.mlp(ops, ops.gather_rows(self.norm(ops, x), squares))


class Tower(DynamicTower):
    def __init__(self, config: Settings, weights: Weights, outputs: int, tapped: list[int]) -> None:
        super().__init__(c := read_vision(config), weights, bias=True)
        vision = config.section("vision_config")
        rows = vision.width("num_position_embeddings", 2304)
        self.side = int(rows**0.5)
        self.table = weights.ops.tensor(weights.array("pos_embed.weight", rows, c.tower.width))
        self.merger = Merger(c, weights / "merger", outputs, norms_squares=False)
        if tapped != sorted(set(tapped) & set(range(c.tower.layers))):
            raise ModelError(
                f"{vision.origin}: deepstack_visual_indexes must list blocks, in order"
            )
        self.deepstack = {
            block: Merger(c, weights / "deepstack_merger_list" / i, outputs, norms_squares=True)
            for i, block in enumerate(tapped)
        }

    def __call__(self, ops: Ops, view: View) -> Tensor:
        placed = resized_table(ops, self.table, self.side, self.grid(view), "corners")
        x = self.embed(ops, view, residual=placed)
        patches, squares, deep = self.patches(ops, view), self.squares(ops, view), []
        for number, block in enumerate(self.blocks):
            x = block(ops, x, patches)
            if number in self.deepstack:
                deep.append(self.deepstack[number](ops, x, squares))
        return ops.join([self.merger(ops, x, squares), *deep])

    def mlp(self, c: TowerConfig, weights: Weights) -> MLP:
        return MLP(weights, c.width, c.inner, c.activation, names=LINEARS)


def build(
    architecture: type[Architecture], usual_taps: list[int], config: Settings, weights: Weights
) -> Model:
    weights.skip(DRAFT_HEAD)
    body = weights.first_of("model.language_model", "model", "language_model")
    decoder = Transformer(read_text(config), body, weights, architecture)
    tapped = config.section("vision_config").sizes("deepstack_visual_indexes", usual_taps)
    if decoder.position_axes != 3 or len(tapped) >= len(decoder.blocks):
        raise ModelError(
            f"{config.origin}: mrope_section must have three parts, "
            "and the decoder more layers than deepstack_visual_indexes has"
        )
    decoder.deepstack = len(tapped)
    visual = weights.first_of("model.visual", "visual", "model.language_model.visual")
    return Model(decoder, Tower(config, visual, decoder.width, tapped), deepstack=len(tapped))
