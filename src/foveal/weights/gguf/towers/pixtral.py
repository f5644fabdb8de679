"""The mmprojs whose tower is Pixtral's."""

import math

from foveal.weights.gguf.text_config import Config
from foveal.weights.gguf.text_tensors import Tensors
from foveal.weights.gguf.towers.base import (
    EDGE,
    MERGE,
    Tower,
    attention,
    gated,
    under,
)
from foveal.weights.gguf.views import half_split


class Pixtral(Tower):
    architectures = dict.fromkeys(("llama", "mistral3"), "Mistral3ForConditionalGeneration")
    image_tokens: tuple[str, ...] = ("[IMG]",)
    keys = (MERGE, EDGE)
    blocks = "model.vision_tower.transformer.layers"
    block_names = (
        attention("attention", "o_proj")
        | gated("feed_forward")
        | {"ln1": "attention_norm", "ln2": "ffn_norm"}
    )
    names = under("model.vision_tower", {"v.patch_embd": "patch_conv", "v.pre_ln": "ln_pre"}) | {
        "mm.1": "model.multi_modal_projector.linear_1",
        "mm.2": "model.multi_modal_projector.linear_2",
        "mm.input_norm": "model.multi_modal_projector.norm",
        "mm.patch_merger": "model.multi_modal_projector.patch_merger.merging_layer",
    }

    def vision(self) -> Config:
        activation = "gelu" if self.header.section("clip").get("use_gelu", False) else "silu"
        theta = self.header.section("clip").values.get("rope.freq_base")
        own = {"model_type": "pixtral", "hidden_act": activation, "rope_theta": theta}
        return super().vision() | own

    def connector(self) -> Config:
        own = {"vision_feature_layer": -1, "multimodal_projector_bias": "mm.1.bias" in self.stored}
        if "mm.patch_merger.weight" not in self.stored:
            return own | {"architectures": ["LlavaForConditionalGeneration"]}
        merged = self.header.shape("mm.patch_merger.weight")[-1]
        return own | {"spatial_merge_size": math.isqrt(merged // self.width)}

    def images(self) -> Config:
        return {"size": {"longest_edge": self.own.size(EDGE, self.own.size("image_size"))}}

    def restore(self, tensors: Tensors) -> None:
        tensors.pop("v.token_embd.img_break", None)  # It is a copy of a row of the embeddings.
        head_dim = self.width // self.own.size("attention.head_count")
        rotated = ("attn_q.weight", "attn_k.weight")
        tensors |= {n: half_split(t, head_dim) for n, t in tensors.items() if n.endswith(rotated)}


class LightOnOcr(Pixtral):
    architectures = {"qwen3": "LightOnOcrForConditionalGeneration"}
    image_tokens = ("<|image_pad|>",)

    def processor(self) -> Config:
        tokens = {
            "image_token": self.image_token,
            "image_break_token": "<|vision_pad|>",
            "image_end_token": "<|vision_end|>",
        }
        return super().processor() | tokens
