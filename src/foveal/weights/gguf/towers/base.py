"""Each kind of mmproj: the settings of its model and its processor, and its tensors' names.

An mmproj leaves out most of a processor's limits. They are those of the published checkpoints.
"""

import math
import re
from collections.abc import Mapping

import numpy as np

from foveal.weights.gguf.header import Header, Strings
from foveal.weights.gguf.text_config import Config
from foveal.weights.gguf.text_tensors import Tensors, renamed
from foveal.weights.gguf.views import computed, half_split, joined, loadable
from foveal.weights.quant.layers import Stored
from foveal.weights.safetensors_file import require_shape

BLOCK = re.compile(r"v\.blk\.(\d{1,6})\.(.*)")
AUDIO = ("a.", "mm.a.")
PATCHES, POSITIONS = "v.patch_embd.weight", "v.position_embd.weight"
# The keys under `clip.vision` that any mmproj may have. An unknown one may change the mathematics.
KEYS = (
    *("projector_type", "image_size", "patch_size", "image_mean", "image_std", "block_count"),
    *("embedding_length", "feed_forward_length", "projection_dim", "attention.head_count"),
    *("attention.head_count_kv", "attention.head_dim", "attention.layer_norm_epsilon"),
)
SCALE, EDGE, MERGE = "projector.scale_factor", "preproc_image_size", "spatial_merge_size"
PIXELS = ("image_min_pixels", "image_max_pixels")


def _attention(scope: str, out: str) -> dict[str, str]:
    return {f"attn_{part}": f"{scope}.{part}_proj" for part in "qkv"} | {
        "attn_out": f"{scope}.{out}"
    }


def _gated(scope: str) -> dict[str, str]:
    return {f"ffn_{part}": f"{scope}.{part}_proj" for part in ("gate", "up", "down")}


def _under(prefix: str, names: Mapping[str, str]) -> dict[str, str]:
    return {ours: f"{prefix}.{theirs}" for ours, theirs in names.items()}


class Tower:
    # By the GGUF architecture of the decoder, the class that runs both.
    architectures: Mapping[str, str]
    image_tokens: tuple[str, ...]  # The vocabulary must have one of these.
    body = "model.language_model"
    blocks: str
    block_names: Mapping[str, str]
    names: Mapping[str, str]
    keys: tuple[str, ...] = ()  # Beside KEYS.

    def __init__(self, header: Header, text: Config, vocabulary: Strings) -> None:
        self.vocabulary = vocabulary
        self.header, self.own, self.text = header, header.section("clip.vision"), text
        self.own.require_only([*KEYS, *self.keys])
        self.width, self.patch = self.own.size("embedding_length"), self.own.size("patch_size")
        self.image_token = next((token for token in self.image_tokens if token in vocabulary), None)
        self.stored: Tensors = {n: t for n, t in header.tensors.items() if not n.startswith(AUDIO)}
        if header.shape("v.blk.0.ffn_up.weight")[0] < header.shape("v.blk.0.ffn_down.weight")[0]:
            # Early converters swapped the two names.
            swaps = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
            self.stored = {
                re.sub(r"ffn_(up|down)", lambda part: swaps[part[0]], name): tensor
                for name, tensor in self.stored.items()
            }

    def fits(self, decoder: Header) -> bool:
        name = decoder.metadata["general.architecture"]
        taps = decoder.section(name).get("n_deepstack_layers", 0)
        return (
            name in self.architectures
            and self.image_token is not None
            and self.own.get("projection_dim", 0) in (0, self.text["hidden_size"])
            and sum(self.own.get("is_deepstack_layers", list[bool]())) == taps
        )

    def config(self, architecture: str) -> Config:
        return {
            "architectures": [self.architectures[architecture]],
            "text_config": self.text,
            "vision_config": self.vision(),
            "tie_word_embeddings": self.text["tie_word_embeddings"],
        } | self.connector()

    def vision(self) -> Config:
        return {
            "hidden_size": self.width,
            "intermediate_size": self.stored["v.blk.0.ffn_up.weight"].shape[0],
            "num_hidden_layers": self.own.size("block_count"),
            "num_attention_heads": self.own.size("attention.head_count"),
            "image_size": self.own.size("image_size", 224),
            "patch_size": self.patch,
        }

    def connector(self) -> Config:
        return {}

    def processor(self) -> Config:
        """processor_config.json, with the settings for images and videos inside it."""
        return {"image_processor": self.normalization() | self.images()}

    def normalization(self) -> Config:
        return {key: [*self.own.numbers(key, 3)] for key in ("image_mean", "image_std")}

    def images(self) -> Config:
        return {}

    def restore(self, tensors: Tensors) -> None:
        """Undoes the converter's changes, under its names."""

    def tensors(self) -> dict[str, Stored]:
        self.restore(tensors := dict(self.stored))
        return {self.name_of(name): loadable(tensor) for name, tensor in tensors.items()}

    def name_of(self, name: str) -> str:
        if match := BLOCK.fullmatch(name):
            return f"{self.blocks}.{match[1]}.{renamed(match[2], self.block_names)}"
        return renamed(name, self.names)


_SIGLIP = {
    "v.patch_embd": "embeddings.patch_embedding",
    "v.position_embd": "embeddings.position_embedding",
    "v.post_ln": "post_layernorm",
}


class Siglip(Tower):
    blocks = "model.vision_tower.encoder.layers"
    block_names = _attention("self_attn", "out_proj") | {
        "ln1": "layer_norm1",
        "ln2": "layer_norm2",
        "ffn_up": "mlp.fc1",
        "ffn_down": "mlp.fc2",
    }

    def vision(self) -> Config:
        return super().vision() | {
            "image_size": math.isqrt(self.header.shape(POSITIONS)[0]) * self.patch,
            "layer_norm_eps": self.own.positive("attention.layer_norm_epsilon"),
        }


class Idefics3(Siglip):
    architectures = {"llama": "Idefics3ForConditionalGeneration"}
    image_tokens = ("<fake_token_around_image>",)
    keys = (SCALE, EDGE)
    body, blocks = "model.text_model", "model.vision_model.encoder.layers"
    names = _under("model.vision_model", _SIGLIP) | {
        "mm.model.fc": "model.connector.modality_projection.proj"
    }

    def connector(self) -> Config:
        """Only its name tells that a model was trained on videos."""
        name = self.header.section("general").get("name", "").lower()
        video = {"architectures": ["SmolVLMForConditionalGeneration"]} if "smolvlm2" in name else {}
        return {"scale_factor": self.own.size(SCALE), **video}

    def images(self) -> Config:
        tile = self.own.size("image_size")
        edge = self.own.size(EDGE, 4 * tile)
        return {"max_image_size": {"longest_edge": tile}, "size": {"longest_edge": edge}}


class Gemma3(Siglip):
    architectures = {"gemma3": "Gemma3ForConditionalGeneration"}
    image_tokens = ("<start_of_image>",)
    keys = (SCALE,)
    names = _under("model.vision_tower", _SIGLIP) | {
        "mm.input_projection.weight": "model.multi_modal_projector.mm_input_projection_weight",
        "mm.soft_emb_norm": "model.multi_modal_projector.mm_soft_emb_norm",
    }

    def connector(self) -> Config:
        side = self.own.size("image_size") // self.patch
        tokens = (side // self.own.size(SCALE, 4)) ** 2
        # The converter may have dropped the slots' token. Their embeddings are replaced anyway.
        slot = None if "<image_soft_token>" in self.vocabulary else 0
        return {"mm_tokens_per_image": tokens, "image_token_id": slot}

    def restore(self, tensors: Tensors) -> None:
        if norm := tensors.get("mm.soft_emb_norm.weight"):
            tensors["mm.soft_emb_norm.weight"] = computed(lambda weight: weight - 1, norm)


class MiniCPMV4_6(Siglip):
    architectures = {"qwen35": "MiniCPMV4_6ForConditionalGeneration"}
    image_tokens = ("<slice>",)
    keys = (SCALE, "wa_layer_indexes", "max_slice_nums")
    _merger = _attention("self_attn", "out_proj") | {
        "ln1": "layer_norm1",
        "ds_ln": "pre_norm",
        "ds_ffn_up": "linear_1",
        "ds_ffn_down": "linear_2",
    }
    names = (
        _under("model.vision_tower", _SIGLIP)
        | {f"v.vit_merger.{k}": f"model.vision_tower.vit_merger.{v}" for k, v in _merger.items()}
        | _under(
            "model.merger.mlp.0",
            {"mm.input_norm": "pre_norm", "mm.up": "linear_1", "mm.down": "linear_2"},
        )
    )

    def connector(self) -> Config:
        self.own.require(SCALE, 4)
        return {"insert_layer_id": min(self.own.sizes("wa_layer_indexes", [6]), default=6)}

    def images(self) -> Config:
        slices = self.own.size("max_slice_nums", 9)
        return {"scale_resolution": self.own.size("image_size"), "max_slice_nums": slices}


class Gemma4(Tower):
    architectures = {"gemma4": "Gemma4ForConditionalGeneration"}
    image_tokens = ("<|image>",)
    keys = (SCALE,)
    blocks = "model.vision_tower.encoder.layers"
    _linears = _attention("self_attn", "o_proj") | _gated("mlp")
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
        width, *kernel = self.header.shape(PATCHES)
        shape = width, math.prod(kernel)
        tensors[PATCHES] = computed(lambda w: np.moveaxis(w, 1, -1), tensors[PATCHES], shape=shape)
        tensors |= {n: t.reshaped() for n, t in tensors.items() if n.endswith(("_min", "_max"))}


class Pixtral(Tower):
    architectures = dict.fromkeys(("llama", "mistral3"), "Mistral3ForConditionalGeneration")
    image_tokens: tuple[str, ...] = ("[IMG]",)
    keys = (MERGE, EDGE)
    blocks = "model.vision_tower.transformer.layers"
    block_names = (
        _attention("attention", "o_proj")
        | _gated("feed_forward")
        | {"ln1": "attention_norm", "ln2": "ffn_norm"}
    )
    names = _under("model.vision_tower", {"v.patch_embd": "patch_conv", "v.pre_ln": "ln_pre"}) | {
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


_MERGER = {"mm.0": "merger.mlp.0", "mm.2": "merger.mlp.2", "v.post_ln": "merger.ln_q"}


class Qwen2(Tower):
    architectures = {"qwen2vl": "Qwen2VLForConditionalGeneration"}
    image_tokens: tuple[str, ...] = ("<|image_pad|>",)
    blocks = "model.visual.blocks"
    block_names = {
        "ln1": "norm1",
        "ln2": "norm2",
        "attn_qkv": "attn.qkv",
        "attn_out": "attn.proj",
        "ffn_up": "mlp.fc1",
        "ffn_down": "mlp.fc2",
    }
    names = _under("model.visual", _MERGER | {"v.patch_embd": "patch_embed.proj"})
    keys: tuple[str, ...] = (MERGE, *PIXELS)
    pixels = 3136, 12_845_056

    def vision(self) -> Config:
        vision = super().vision()
        return vision | {
            "depth": vision["num_hidden_layers"],
            "num_heads": vision["num_attention_heads"],
            "embed_dim": self.width,
            "mlp_ratio": (vision["intermediate_size"] + 0.5) / self.width,  # It is rounded down.
            "spatial_merge_size": self.own.size(MERGE, 2),
        }

    def images(self) -> Config:
        least, most = map(self.own.size, PIXELS, self.pixels)
        return {"size": {"shortest_edge": least, "longest_edge": most}}

    def restore(self, tensors: Tensors) -> None:
        second, side = f"{PATCHES}.1", (self.patch, self.patch)
        for name in (PATCHES, second):
            require_shape(name, self.header.shape(name), (self.width, 3, *side))
        frames, shape = (tensors[PATCHES], tensors.pop(second)), (self.width, 3, 2, *side)
        tensors[PATCHES] = computed(lambda *each: np.stack(each, axis=2), *frames, shape=shape)
        for name in [name for name in tensors if ".attn_q." in name]:
            parts = [name.replace("attn_q", f"attn_{part}") for part in "qkv"]
            if tensors.keys() >= {*parts}:
                tensors[name.replace("attn_q", "attn_qkv")] = joined(*map(tensors.pop, parts))


class Qwen2_5(Qwen2):
    architectures = {"qwen2vl": "Qwen2_5_VLForConditionalGeneration"}
    block_names = Qwen2.block_names | _gated("mlp")
    keys = (*Qwen2.keys, "n_wa_pattern", "window_size")

    def vision(self) -> Config:
        period, depth = self.own.size("n_wa_pattern"), self.own.size("block_count")
        return super().vision() | {
            "fullatt_block_indexes": [*range(period - 1, min(depth, len(self.stored)), period)],
            "window_size": self.own.size("window_size", 112),
            "tokens_per_second": 2,
        }


class Qwen3(Qwen2):
    architectures = {
        "qwen3vl": "Qwen3VLForConditionalGeneration",
        "qwen3vlmoe": "Qwen3VLMoeForConditionalGeneration",
        "qwen35": "Qwen3_5ForConditionalGeneration",
        "qwen35moe": "Qwen3_5MoeForConditionalGeneration",
    }
    block_names = Qwen2.block_names | {"ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"}
    names = Qwen2.names | {
        "v.position_embd": "model.visual.pos_embed",
        "v.post_ln": "model.visual.merger.norm",
        "mm.0": "model.visual.merger.linear_fc1",
        "mm.2": "model.visual.merger.linear_fc2",
    }
    keys = (*Qwen2.keys, "is_deepstack_layers")
    pixels = 65_536, 16_777_216

    @property
    def tapped(self) -> list[int]:
        return [
            i for i, taps in enumerate(self.own.get("is_deepstack_layers", list[bool]())) if taps
        ]

    def vision(self) -> Config:
        rows = self.header.shape(POSITIONS)[0]
        return super().vision() | {
            "num_position_embeddings": rows,
            "deepstack_visual_indexes": self.tapped,
        }

    def processor(self) -> Config:
        videos = {"size": {"shortest_edge": 4096, "longest_edge": 25_165_824}}
        return super().processor() | {"video_processor": self.normalization() | videos}

    def name_of(self, name: str) -> str:
        """The file numbers a deepstack merger by its block."""
        mergers = {
            f"v.deepstack.{n}": f"model.visual.deepstack_merger_list.{i}"
            for i, n in enumerate(self.tapped)
        }
        own = renamed(name, mergers)
        return super().name_of(name) if own == name else own.replace(".fc", ".linear_fc")


class GlmOcr(Qwen2):
    architectures = {"glm4": "GlmOcrForConditionalGeneration"}
    image_tokens = ("<|image|>",)
    block_names = Qwen2_5.block_names | {f"attn_{part}_norm": f"attn.{part}_norm" for part in "qk"}
    names = {
        "v.patch_embd": "model.visual.patch_embed.proj",
        "v.post_ln": "model.visual.post_layernorm",
        "mm.patch_merger": "model.visual.downsample",
        "mm.model.fc": "model.visual.merger.proj",
        "mm.post_norm": "model.visual.merger.post_projection_norm",
    } | {f"mm.{part}": f"model.visual.merger.{part}_proj" for part in ("gate", "up", "down")}
    pixels = 12_544, 9_633_792

    def vision(self) -> Config:
        return super().vision() | {
            "rms_norm_eps": self.own.positive("attention.layer_norm_epsilon"),
            "attention_bias": "v.blk.0.attn_out.bias" in self.stored,
        }


TOWERS: dict[str, type[Tower]] = {
    "gemma3": Gemma3,
    "gemma4v": Gemma4,
    "glm4v": GlmOcr,
    "idefics3": Idefics3,
    "lightonocr": LightOnOcr,
    "minicpmv4_6": MiniCPMV4_6,
    "pixtral": Pixtral,
    "qwen2vl_merger": Qwen2,
    "qwen2.5vl_merger": Qwen2_5,
    "qwen3vl_merger": Qwen3,
}
