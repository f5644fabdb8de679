"""GLM-OCR: a tower of Qwen2-VL's kind with normed heads, a convolution, and a gated merger."""

from foveal.backends.ops import Ops, Tensor
from foveal.hub.settings import Settings
from foveal.layers.attention import TowerAttention
from foveal.layers.block import Block
from foveal.layers.mlp import FUSED, GatedMLP
from foveal.layers.norm import LayerNorm, RMSNorm
from foveal.layers.rotary import Rope, read_rope
from foveal.layers.tower import TowerConfig
from foveal.media.resizing import Size
from foveal.media.views import View
from foveal.models.base import Family, Model
from foveal.models.decoders.architecture import Architecture, HeadLayout
from foveal.models.decoders.qwen import with_sections
from foveal.models.decoders.transformer import Transformer, read_text
from foveal.models.files import ModelFiles
from foveal.models.ocr_recipe import OcrRecipe
from foveal.models.processor import Placeholder
from foveal.models.qwen_vl.processor import DynamicProcessor
from foveal.models.towers.dynamic import DynamicConfig, DynamicTower
from foveal.weights.source import Weights

BODY = "model.language_model"
VISION_DEFAULTS = {
    "depth": 24,
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "patch_size": 14,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
}


class Processor(DynamicProcessor):
    """The checkpoint's limits on pixels count an image once for each frame of a patch."""

    usual_pixels = 112 * 112, 28 * 28 * 15_000

    def __init__(self, files: ModelFiles) -> None:
        config = DynamicConfig.read(files.config.section("vision_config"), VISION_DEFAULTS)
        super().__init__(files, config, counted_frames=config.frames)
        slot = files.token("image_token_id", default="<|image|>")
        start = files.token("image_start_token_id", default="<|begin_of_image|>")
        end = files.token("image_end_token_id", default="<|end_of_image|>")
        self.placeholders = {"image": Placeholder(slot, wrapped=start + slot + end)}

    def _fit(self, size: Size, least: int, most: float, frames: int = 1) -> Size:
        return super()._fit(self._enlarged(size), least, most, frames)


class GlmOcr(Architecture):
    """The decoder: a norm after each branch too, and rotary pairs of neighbouring channels."""

    defaults = Architecture.defaults | {
        "vocab_size": 59_392,
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_hidden_layers": 16,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
    }

    def read_rope(self) -> Rope:
        return read_rope(with_sections(self.settings, [8, 12, 12]), self.heads.size, True)

    def head_layout(self) -> HeadLayout:
        """The head is stored as one more layer."""
        scope, copies = f"{BODY}.layers.{self.layers}", ("embed_tokens", "shared_head.head")
        names = "enorm", "hnorm", "eh_proj", "", "shared_head.norm"
        return HeadLayout(scope, *names, copies, passes_normed=False)

    def block(self, weights: Weights, layer: int) -> Block:
        attention = self.attention(weights / "self_attn", layer)
        attention.pair_distance = 1
        return Block(
            self.norm(weights / "input_layernorm"),
            attention,
            self.norm(weights / "post_attention_layernorm"),
            GatedMLP(weights / "mlp", self.width, self.inner, self.activation, False, FUSED),
            after_mixer=self.norm(weights / "post_self_attn_layernorm"),
            after_feed_forward=self.norm(weights / "post_mlp_layernorm"),
        )


class Tower(DynamicTower):
    Norm = RMSNorm

    def __init__(self, vision: Settings, weights: Weights, outputs: int) -> None:
        self.has_bias = vision.get("attention_bias", True)
        super().__init__(config := DynamicConfig.read(vision, VISION_DEFAULTS), weights, bias=True)
        c, merger = config.tower, weights / "merger"
        self.norm = RMSNorm(weights / "post_layernorm", c.width, c.epsilon)
        kernel = c.width, config.merge, config.merge
        self.downsample = weights.linear("downsample", outputs, kernel, bias=True)
        self.projection = merger.linear("proj", outputs, outputs)
        self.merger_norm = LayerNorm(merger / "post_projection_norm", outputs, 1e-5)
        self.merger = GatedMLP(merger, outputs, 3 * outputs, c.activation, bias=False)

    def __call__(self, ops: Ops, view: View) -> Tensor:
        x, patches = self.embed(ops, view), self.patches(ops, view)
        for block in self.blocks:
            x = block(ops, x, patches)
        x = ops.gather_rows(self.norm(ops, x), self.squares(ops, view), interleaves=True)
        x = ops.linear(ops.linear(x, self.downsample), self.projection)
        return self.merger(ops, ops.elementwise(self.merger_norm(ops, x), "gelu"))

    def attention(self, c: TowerConfig, weights: Weights) -> TowerAttention:
        attention = super().attention(c, weights)
        attention.q_norm = RMSNorm(weights / "q_norm", c.head_dim, c.epsilon)
        attention.k_norm = RMSNorm(weights / "k_norm", c.head_dim, c.epsilon)
        return attention

    def mlp(self, c: TowerConfig, weights: Weights) -> GatedMLP:
        return GatedMLP(weights, c.width, c.inner, c.activation, self.has_bias)


def build(config: Settings, weights: Weights) -> Model:
    body = weights / BODY
    decoder = Transformer(read_text(config), body, weights, GlmOcr)
    body.skip(f"layers.{len(decoder.blocks)}.*")  # A draft head.
    vision = config.section("vision_config")
    return Model(decoder, Tower(vision, weights / "model.visual", decoder.width))


FAMILY = Family(
    build,
    Processor,
    stop_tokens=("<|endoftext|>", "<|user|>"),
    splits_reasoning=True,
    ocr=OcrRecipe("Text Recognition:", dpi=200),
)
