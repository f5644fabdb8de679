"""Gemma 4's mmprojs: a tower, or the 12B's embedders."""

import math

from foveal.utils.arrays import Floats
from foveal.weights.gguf.text_config import Config
from foveal.weights.gguf.text_tensors import Tensors
from foveal.weights.gguf.towers.base import (
    PATCHES,
    POSITIONS,
    SCALE,
    Tower,
    attention,
    gated,
    under,
)
from foveal.weights.gguf.views import computed
from foveal.weights.safetensors_file import require_shape


class Gemma4(Tower):
    architectures = {"gemma4": "Gemma4ForConditionalGeneration"}
    image_tokens = ("<|image>",)
    keys = (SCALE,)
    blocks = "model.vision_tower.encoder.layers"
    _linears = attention("self_attn", "o_proj") | gated("mlp")
    block_names = (
        _linears
        | {f"{ours}.weight": f"{theirs}.linear.weight" for ours, theirs in _linears.items()}
        | {f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"}
        | {"ln1": "input_layernorm", "attn_post_norm": "post_attention_layernorm"}
        | {"ln2": "pre_feedforward_layernorm", "ffn_post_norm": "post_feedforward_layernorm"}
    )
    names = {
        "v": "model.vision_tower",
        "v.patch_embd": "model.vision_tower.patch_embedder.input_proj",
        POSITIONS: "model.vision_tower.patch_embedder.position_embedding_table",
        "mm.input_projection": "model.embed_vision.embedding_projection",
    }

    def vision(self) -> Config:
        return super().vision() | {
            "rms_norm_eps": self.own.positive("attention.layer_norm_epsilon"),
            "pooling_kernel_size": self.own.size(SCALE, 3),
            "position_embedding_size": self.header.shape(POSITIONS)[-2:][0],
            "use_clipped_linears": "v.blk.0.attn_q.input_min" in self.stored,
            "standardize": "v.std_scale" in self.stored,
        }

    def connector(self) -> Config:
        """The sizes without per-layer embeddings are those whose image tokens see each other."""
        if self.text["hidden_size_per_layer_input"]:
            return {}
        return {"text_config": self.text | {"use_bidirectional_attention": "vision"}}

    def normalization(self) -> Config:
        return {"do_normalize": False}

    def restore(self, tensors: Tensors) -> None:
        self.flatten_channels_last(tensors)
        tensors |= {n: t.reshaped() for n, t in tensors.items() if n.endswith(("_min", "_max"))}


class Gemma4Unified(Tower):
    architectures = {"gemma4": "Gemma4UnifiedForConditionalGeneration"}
    image_tokens = ("<|image>",)
    keys = (SCALE,)
    has_blocks = False
    _hearing = "mm.a.input_projection"
    names = under(
        "model",
        {
            "v.patch_embd": "vision_embedder.patch_dense",
            "v.patch_norm.1": "vision_embedder.patch_ln1",
            "v.patch_norm.2": "vision_embedder.patch_ln2",
            "v.patch_norm.3": "vision_embedder.pos_norm",
            POSITIONS: "vision_embedder.pos_embedding",
            "mm.input_projection": "embed_vision.embedding_projection",
            _hearing: "embed_audio.embedding_projection",
        },
    )

    def vision(self) -> Config:
        return {
            "mm_embed_dim": self.width,
            "patch_size": self.patch,
            "pooling_kernel_size": self._side // self.patch,
            "rms_norm_eps": self.own.positive("attention.layer_norm_epsilon"),
        }

    def connector(self) -> Config:
        matrix = self.header.tensors.get(f"{self._hearing}.weight")
        return {"audio_config": matrix and {"audio_embed_dim": matrix.shape[-1]}}

    def restore(self, tensors: Tensors) -> None:
        def channels_last(values: Floats) -> Floats:
            return values.reshape(*values.shape[:-1], 3, -1).swapaxes(-1, -2)

        tensors |= {n: t for n, t in self.header.tensors.items() if n.startswith(self._hearing)}
        for name in (PATCHES, "v.patch_norm.1.weight", "v.patch_norm.1.bias"):
            require_shape(name, self.header.shape(name)[-1:], (3 * self._side**2,))
            tensors[name] = computed(channels_last, tensors[name])
        require_shape(POSITIONS, (shape := self.header.shape(POSITIONS))[::2], (2, self.width))
        swapped = shape[1], 2, self.width
        tensors[POSITIONS] = computed(lambda t: t.swapaxes(0, 1), tensors[POSITIONS], shape=swapped)

    @property
    def _side(self) -> int:
        return math.isqrt(self.header.shape(PATCHES)[-1] // 3)
