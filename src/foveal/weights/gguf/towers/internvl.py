"""InternVL's mmproj, which stands for a checkpoint in its authors' layout."""

from foveal.weights.gguf.text_config import Config
from foveal.weights.gguf.text_tensors import Tensors
from foveal.weights.gguf.towers.base import (
    POSITIONS,
    SCALE,
    TILES,
    Tower,
    join_qkv,
    under,
)


class InternVL(Tower):
    architectures = dict.fromkeys(("qwen2", "qwen3", "qwen3moe"), "InternVLChatModel")
    image_tokens = ("<IMG_CONTEXT>",)
    keys = (SCALE, *TILES)
    blocks = "vision_model.encoder.layers"
    block_names = {
        **{f"ln{n}": f"norm{n}" for n in (1, 2)},
        **{f"ls{n}.weight": f"ls{n}" for n in (1, 2)},
        **{f"attn_{part}_norm": f"attn.{part}_norm" for part in "qk"},
        "attn_qkv": "attn.qkv",
        "attn_out": "attn.proj",
        "ffn_up": "mlp.fc1",
        "ffn_down": "mlp.fc2",
    }
    names = {"mm.model.mlp": "mlp1"} | under(
        "vision_model.embeddings",
        {
            "v.patch_embd": "patch_embedding",
            "v.class_embd": "class_embedding",
            POSITIONS: "position_embedding",
        },
    )

    def vision(self) -> Config:
        return super().vision() | {
            "hidden_act": "silu" if self.header.section("clip").get("use_silu", False) else "gelu",
            "layer_norm_eps": self.own.positive("attention.layer_norm_epsilon"),
            "norm_type": "layer_norm" if "v.blk.0.ln1.bias" in self.stored else "rms_norm",
            "qkv_bias": "v.blk.0.attn_q.bias" in self.stored,
            "qk_normalization": "v.blk.0.attn_q_norm.weight" in self.stored,
        }

    def connector(self) -> Config:
        least, most = map(self.own.values.get, TILES)
        return {
            "llm_config": self.text,
            "downsample_ratio": 1 / self.own.size(SCALE, 2),
            "min_dynamic_patch": least,
            "max_dynamic_patch": most,
        }

    def restore(self, tensors: Tensors) -> None:
        join_qkv(tensors)
