"""MiniCPM-V from stock parts of transformers and torch, with its published slicing as a table."""

import json

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file
from torch import nn
from transformers.models.idefics2.modeling_idefics2 import Idefics2VisionTransformer

from support.checkpoints import SIZES, TEXT_TEMPLATE
from support.families.reference import Inputs, as_patches
from support.random_checkpoint import (
    byte_level_tokenizer,
    save_tokenizer,
    save_weights,
    sentencepiece_tokenizer,
    write_json,
)

# Image size: columns x rows, overview, slice. From the authors' code.
SLICING = {
    (1, 1): (None, (448, 448), None),
    (900, 3): (None, (7504, 28), None),
    (3, 900): (None, (28, 7756), None),
    (31, 50): (None, (350, 574), None),  # 25 patches wide, where float32 moves a bucket.
    (100, 50): (None, (630, 322), None),
    (448, 448): (None, (448, 448), None),
    (449, 448): ((2, 1), (448, 448), (322, 630)),
    (640, 480): ((2, 1), (518, 392), (364, 546)),
    (800, 800): ((2, 2), (448, 448), (448, 448)),
    (1920, 1080): ((4, 2), (602, 336), (420, 476)),
    (1080, 1920): ((2, 4), (336, 602), (476, 420)),
    (4032, 3024): ((3, 3), (518, 392), (518, 392)),
    (3000, 100): ((3, 1), (2436, 84), (1414, 140)),
}
QUERIES, WIDTH = 7, 256
FACTORS = [1 + 0.4 * pair for pair in range(10)]
LONGROPE = {
    "rope_type": "longrope",
    "factor": 1.0,
    "short_factor": FACTORS,
    "long_factor": FACTORS,
    "original_max_position_embeddings": 2066,
}
VERSIONS = {
    "2.5": ("Llama", {"version": "2.5"}),
    "2.6": ("Qwen2", {"version": 2.6, "sliding_window": 5, "use_sliding_window": False}),
    "4.0": ("Llama", {"version": 4.0, "rope_scaling": LONGROPE, "use_image_id": True}),
    "4.5": ("Qwen3", {"version": 4.5}),
}
TOWER = {
    "model_type": "siglip",
    "hidden_size": 36,
    "intermediate_size": 51,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 980,
    "patch_size": 14,
}
TOKENS = [
    "<unk>",
    "<s>",
    "<|im_start|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<image>",
    "</image>",
    "<slice>",
    "</slice>",
    "<image_id>",
    "</image_id>",
]
THINKING = "{{ {True: '<think>\n', False: '<think>\n\n</think>\n\n'}.get(enable_thinking, '') }}"


def save(folder, version):
    template = {"2.5": "{{ bos_token }}" + TEXT_TEMPLATE, "4.5": TEXT_TEMPLATE + THINKING}
    save_tokenizer(
        folder,
        (sentencepiece_tokenizer if version == "4.0" else byte_level_tokenizer)(TOKENS),
        adds_bos=version == "4.0",
        tokenizer_class="MiniCPMVTokenizerFast",
        bos_token="<s>",
        chat_template=template.get(version, TEXT_TEMPLATE),
    )
    write_json(folder / "preprocessor_config.json", {"image_feature_size": QUERIES, "version": 3.0})
    config = (
        SIZES
        | VERSIONS[version][1]
        | {
            "architectures": ["MiniCPMV"],
            "model_type": "minicpmv",
            "hidden_size": WIDTH,
            "num_attention_heads": 4,
            "max_position_embeddings": 2048,
            "query_num": QUERIES,
            "vision_config": TOWER,
        }
    )
    if version != "2.6":  # Every published config says so, but the default is the opposite.
        config["drop_vision_last_layer"] = False
    write_json(folder / "config.json", config)
    shapes = {name: tensor.shape for name, tensor in Network(config).named_parameters()}
    save_weights(folder, shapes, torch.bfloat16)
    return folder


def sinusoids(positions, width):
    angles = positions[:, None] * 10_000 ** (-torch.arange(width // 2) / (width // 2))
    return torch.cat([angles.sin(), angles.cos()], dim=1)


def authors_buckets(patches):
    fractions = torch.arange(0, 1 - 1e-6, 1 / torch.tensor(patches))
    return torch.bucketize(fractions, torch.arange(1 / 70, 1.0, 1 / 70), right=True)


class Resampler(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = nn.Parameter(torch.empty(QUERIES, WIDTH))
        self.proj = nn.Parameter(torch.empty(WIDTH, WIDTH))
        self.kv_proj = nn.Linear(TOWER["hidden_size"], WIDTH, bias=False)
        self.ln_q, self.ln_kv, self.ln_post = (nn.LayerNorm(WIDTH, eps=1e-6) for _ in range(3))
        self.attn = nn.MultiheadAttention(WIDTH, WIDTH // 128)

    def forward(self, x, places):
        x = self.ln_kv(self.kv_proj(x))
        mixed, _ = self.attn(self.ln_q(self.query), x + places.to(x.dtype), x)
        return self.ln_post(mixed) @ self.proj


class Network(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.version, self.drops_last = (
            str(config["version"]),
            "drop_vision_last_layer" not in config,
        )
        name = VERSIONS[self.version][0]
        text = {k: v for k, v in config.items() if k not in ("model_type", "vision_config")}
        self.llm = getattr(transformers, f"{name}ForCausalLM")(
            getattr(transformers, f"{name}Config")(**text)
        )
        tower = {k: v for k, v in TOWER.items() if k != "model_type"}
        self.vpm = Idefics2VisionTransformer(
            transformers.Idefics2VisionConfig(**tower, attn_implementation="sdpa")
        )
        self.resampler = Resampler()

    def encode(self, frames, times=None):
        """From the same view of one or several frames, each [channel, height, width]."""
        rows, columns = (side // 14 for side in frames[0].shape[1:])
        told = (1, rows * columns) if self.version == "2.5" else (rows, columns)
        positions = (70 * authors_buckets(told[0])[:, None] + authors_buckets(told[1])).flatten()
        embeddings = self.vpm.embeddings
        x = embeddings.patch_embedding(torch.stack(frames).to(self.llm.dtype)).flatten(2).mT
        x = x + embeddings.position_embedding(positions)
        for layer in self.vpm.encoder.layers[: -1 if self.drops_last else None]:
            x = layer(x, None)
        patch = torch.arange(rows * columns)
        places = torch.cat(
            [sinusoids(n, WIDTH // 2) for n in (patch % columns, patch // columns)], 1
        )
        when = sinusoids(torch.tensor(times), WIDTH) if times else torch.zeros(len(frames), WIDTH)
        return self.resampler(
            self.vpm.post_layernorm(x).flatten(0, 1), (places + when[:, None]).flatten(0, 1)
        )


def normalised(image):
    return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 127.5 - 1


class Reference:
    def __init__(self, folder):
        self.folder = folder
        self.config = json.loads((folder / "config.json").read_text())
        self.version = str(self.config["version"])
        self.tokenizer = transformers.TokenizersBackend.from_pretrained(folder)

    def model(self, dtype=torch.float32):
        network = Network(self.config)
        network.load_state_dict(load_file(self.folder / "model.safetensors"))
        for parameter in network.parameters():  # The rotary frequencies stay in float32.
            parameter.data = parameter.data.to(dtype)
        return network.eval()

    def cut(self, image, sliced=True):
        """An image's views, and its layout."""
        grid, overview, piece = SLICING[image.size]
        views, slots = [image.resize(overview, Image.BICUBIC)], "<unk>" * QUERIES
        layout = f"<image>{slots}</image>"
        if grid and sliced:
            (columns, rows), (w, h) = grid, piece
            whole = image.resize((columns * w, rows * h), Image.BICUBIC)
            views += [
                whole.crop((c * w, r * h, c * w + w, r * h + h))
                for r in range(rows)
                for c in range(columns)
            ]
            if self.version == "2.5":
                layout += "<slice>" + "\n".join([layout * columns] * rows) + "</slice>"
            else:
                layout += "\n".join([f"<slice>{slots}</slice>" * columns] * rows)
        return [*map(normalised, views)], layout

    def prepare(self, messages):
        """A part may also be {"groups": [(frames, times)], "sliced": bool}, for a video."""
        groups, images = [], []

        def text(part):
            if "text" in part:
                return part["text"]
            if "groups" in part:
                for frames, times in part["groups"]:
                    views, layouts = zip(
                        *(self.cut(f, part["sliced"]) for f in frames), strict=True
                    )
                    groups.extend((same, times) for same in zip(*views, strict=True))
                return "\n".join(layouts[:1] * len(part["groups"]))
            views, layout = self.cut(part["image_pil"])
            groups.extend(([view], None) for view in views)
            images.append(len(views))
            return (
                "" if self.version == "2.5" else f"<image_id>{len(images) - 1}</image_id>"
            ) + layout

        joined = [m | {"content": "\n".join(map(text, m["content"]))} for m in messages]
        prompt = self.tokenizer.apply_chat_template(
            joined, tokenize=False, add_generation_prompt=True, enable_thinking=False
        )
        patches = [np.concatenate([as_patches(f, 14) for f in frames]) for frames, _ in groups]
        return Inputs(self.tokenizer.encode(prompt), patches, {"groups": groups, "views": images})

    @torch.no_grad()
    def logprobs(self, inputs, answer, dtype=torch.float32):
        model, ids = self.model(dtype), torch.tensor(inputs.ids + answer[:-1])
        x = model.llm.get_input_embeddings()(ids)
        slots = (torch.tensor(inputs.ids) == TOKENS.index("<unk>")).nonzero()[:, 0]
        x[slots] = torch.cat([model.encode(*group) for group in inputs.tensors["groups"]])
        return model.llm(inputs_embeds=x[None]).logits[0].float().log_softmax(-1).numpy()

    @torch.no_grad()
    def embeddings(self, inputs):
        """For each image, [view, token, width]."""
        model = self.model()
        views = torch.stack([model.encode(*group) for group in inputs.tensors["groups"]])
        return list(views.split(inputs.tensors["views"]))
