"""Published configs, templates and tensor indexes, from the folder in FOVEAL_PUBLISHED_FILES.

It has a subfolder per model, with no weights. Models are built on tensors that hold nothing.
"""

import csv
import json
import math
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tokenizers

from foveal.hub.settings import Settings
from foveal.models import find_family
from foveal.models.files import ModelFiles
from foveal.options import EngineOptions
from foveal.prompts.chat import ChatOptions
from foveal.prompts.multimodal.media import PromptMedia
from foveal.prompts.processor import PromptProcessor
from foveal.prompts.tokenizer import load_tokenizer
from foveal.weights.checkpoint import Checkpoint
from foveal.weights.dry_run import BlankCheckpoint, BlankTensor, blank_weights
from foveal.weights.experts import unstacked
from foveal.worker.model_spec import ModelSpec
from support import random_checkpoint, random_models
from support.helpers import picture, user

ROOT = Path(os.environ.get("FOVEAL_PUBLISHED_FILES", "nowhere"))
pytestmark = pytest.mark.skipif(not ROOT.is_dir(), reason="FOVEAL_PUBLISHED_FILES names no folder")

LLAVA, QWEN, QWEN_3B = "llava-1.5-7b-hf", "Qwen2.5-VL-7B-Instruct", "Qwen2.5-VL-3B-Instruct"
MINI_2_5, MINI_2_6, MINI_4 = "MiniCPM-Llama3-V-2_5", "MiniCPM-V-2_6", "MiniCPM-V-4"
# Width, MLP, layers, (heads, KV heads, head size), vocabulary, context, theta, epsilon, tied.
GEOMETRY = {
    "gemma-2-2b": (2304, 9216, 26, (8, 4, 256), 256_000, 8192, 1e4, 1e-6, True),
    "gemma-2-2b-it": (2304, 9216, 26, (8, 4, 256), 256_000, 8192, 1e4, 1e-6, True),
    "gemma-2-9b": (3584, 14_336, 42, (16, 8, 256), 256_000, 8192, 1e4, 1e-6, True),
    LLAVA: (4096, 11_008, 32, (32, 32, 128), 32_064, 4096, 1e4, 1e-5, False),
    QWEN_3B: (2048, 11_008, 36, (16, 2, 128), 151_936, 8192, 1e6, 1e-6, True),
    QWEN: (3584, 18_944, 28, (28, 4, 128), 152_064, 128_000, 1e6, 1e-6, False),
    MINI_2_5: (4096, 14_336, 32, (32, 8, 128), 128_256, 8192, 5e5, 1e-5, False),
    MINI_2_6: (3584, 18_944, 28, (28, 4, 128), 151_666, 32_768, 1e6, 1e-6, False),
    MINI_4: (2560, 10_240, 32, (32, 2, 128), 73_448, 32_768, 1e4, 1e-6, False),
}
# Blocks that run, (heads, KV heads, head size), activation, epsilon.
TOWERS = {
    LLAVA: (23, (16, 16, 64), "quick_gelu", 1e-5),
    **dict.fromkeys((QWEN, QWEN_3B), (32, (16, 16, 80), "silu", 1e-6)),
    **dict.fromkeys((MINI_2_5, MINI_2_6, MINI_4), (27, (16, 16, 72), "gelu_tanh", 1e-6)),
}
# The ids of added tokens that the folders have no tokenizer_config.json to tell of.
ADDED = {
    MINI_4: {
        0: "<unk>",
        1: "<s>",
        101: "<image>",
        102: "</image>",
        111: "<slice>",
        112: "</slice>",
        113: "<image_id>",
        114: "</image_id>",
        73_440: "<|im_end|>",
        73_441: "<|im_start|>",
    },
    "gemma-2-2b-it": {1: "<eos>", 2: "<bos>", 106: "<start_of_turn>", 107: "<end_of_turn>"},
}


class Listed(BlankCheckpoint):
    """Has the tensors of an index, or any at all. Where no shape is listed, any will do."""

    def __init__(self, shapes=None):
        super().__init__()
        self.unused = {name: self._empty(name, shape) for name, shape in (shapes or {}).items()}
        self._listed = shapes

    def take(self, name, shape):
        if self._listed is None or self._listed.get(name, ()) is None:
            self.unused[name] = self._empty(name, shape)
        self.taken[name] = shape
        return Checkpoint.take(self, name, shape)

    tie = Checkpoint.tie

    def _empty(self, name, shape):
        return BlankTensor(name, "F32", shape, Path(), 0, 0)


def read_config(name):
    [path] = (ROOT / name).glob("config*.json")
    return Settings.read(path)


def build(name, checkpoint):
    config = read_config(name)
    return find_family(config).build(config, blank_weights(checkpoint))


def test_every_published_checkpoint_of_our_families_is_covered():
    """Each builds with the parameters that transformers gives it. Its format has a reader."""
    for path in sorted(ROOT.glob("*/config.json")):
        assert ModelSpec(path.parent, EngineOptions("")).family
        if path.parent.name not in GEOMETRY:
            stored = {
                name: BlankTensor(name, "F32", shape, Path(), 0, 0)
                for name, shape in random_checkpoint.hub_shapes(path.parent).items()
            }
            tensors = unstacked(
                {name: replace(t, size=4 * math.prod(t.shape)) for name, t in stored.items()}, False
            )
            build(
                path.parent.name,
                checkpoint := Listed({name: t.shape for name, t in tensors.items()}),
            )
            checkpoint.require_all_used()


@pytest.mark.parametrize("name", ["Qwen3-VL-8B-Instruct", "Qwen3.6-35B-A3B", "gpt-oss-20b"])
def test_the_tensors_that_a_config_asks_for_are_the_published_ones(name):
    build(name, checkpoint := Listed())

    def as_stored(names):
        stacked = (re.sub(r"experts\.(\d+\.)?(gate|up|down).*", r"experts.\2", n) for n in names)
        stacked = (
            re.sub(r"(layers|blocks|list)\.\d+", "N", n) for n in stacked
        )  # A few are listed.
        stacked = (n.replace("model.language_model", "model") for n in stacked)
        return {n.replace("experts.up", "experts.gate") for n in stacked if not n.startswith("mtp")}

    assert as_stored(checkpoint.taken) == as_stored(
        (ROOT / name / "tensor-names.txt").read_text().split()
    )


@pytest.mark.parametrize("name", GEOMETRY)
def test_a_config_gives_the_published_geometry(name):
    model = build(name, Listed())
    decoder, c = model.decoder, model.decoder.config
    sizes = c.width, c.inner, len(decoder.blocks), c.heads, c.vocab_size, decoder.default_length
    assert (*sizes, c.rope.theta, c.epsilon, c.tied) == GEOMETRY[name]
    if name.startswith("gemma"):
        assert c.scorings == ((1 / 16, 50, 4096), (1 / 16, 50, 0)) * (len(c.scorings) // 2)
        assert (c.logit_cap, c.activation) == (30, "gelu_tanh")
        assert decoder.embedding_scale == {2304: 48, 3584: 59.75}[c.width]
        return
    assert set(c.scorings) == {(128**-0.5, 0, 0)}
    assert np.bincount(c.rope.axes).tolist() == ([16, 24, 24] if "Qwen" in name else [64])
    blocks = getattr(model.encode, "tower", model.encode).blocks
    tower = blocks[0].attention.heads, blocks[0].mlp.activation, blocks[0].mlp_norm.epsilon
    assert (len(blocks), *tower) == TOWERS[name]


def test_minicpm_4_divides_every_frequency_at_every_length():
    rope = build(MINI_4, Listed()).decoder.config.rope
    factors = read_config(MINI_4).section("rope_scaling").values["short_factor"]
    for length in (2, 32_768):
        np.testing.assert_allclose(
            rope.table(length)[0] * factors, 1e4 ** -(np.arange(64) / 64), 1e-6
        )


@pytest.mark.parametrize(
    ("name", "skipped"),
    [
        (
            LLAVA,
            (
                "vision_tower.vision_model.encoder.layers.23.",
                "vision_tower.vision_model.post_layernorm.",
            ),
        ),
        (QWEN, ()),
        (MINI_2_5, ()),
        (MINI_4, ()),
    ],
)
def test_every_listed_tensor_is_used_or_skipped_on_purpose(name, skipped):
    if name == MINI_4:
        rows = csv.DictReader(
            (ROOT / name / "safetensors_tensor_info.csv").read_text().splitlines()
        )
        shapes = {row["tensor_name"]: tuple(json.loads(row["shape"])) for row in rows}
    else:
        index = json.loads((ROOT / name / "model.safetensors.index.json").read_text())
        shapes = dict.fromkeys(index["weight_map"])
    build(name, checkpoint := Listed(shapes))
    checkpoint.require_all_used()
    assert checkpoint.taken.keys() == {key for key in shapes if not key.startswith(skipped)}


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("gemma-2-2b-it", random_models.save_gemma2),
        (LLAVA, random_models.save_llava),
        (QWEN_3B, random_models.save_qwen2_5_vl),
    ],
)
def test_the_full_size_random_checkpoints_have_the_published_shapes(
    tmp_path, monkeypatch, name, save
):
    monkeypatch.setattr(random_models, "save_weights", lambda *_: None)
    build(name, checkpoint := Listed(random_checkpoint.hub_shapes(save(tmp_path))))
    checkpoint.require_all_used()


def open_prompts(name, folder):
    """With a tokenizer of bytes, but for the added tokens, which have their real ids."""
    shutil.copytree(ROOT / name, folder, dirs_exist_ok=True)
    folder.chmod(0o700)
    source = ROOT / (QWEN if name == QWEN_3B else name) / "tokenizer_config.json"
    config = json.loads(source.read_text()) if source.exists() else {"bos_token": "<bos>"}
    added = ADDED.get(name) or {
        int(id_): t["content"] for id_, t in config["added_tokens_decoder"].items()
    }
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    vocabulary = {token: id_ for id_, token in added.items()} | {
        byte: 200 + i for i, byte in enumerate(alphabet)
    }
    backend = random_checkpoint.byte_level_tokenizer([])
    backend.model = tokenizers.models.BPE(vocabulary, [])
    backend.add_special_tokens([*added.values()])
    (folder / "tokenizer_config.json").unlink(missing_ok=True)
    config.pop("added_tokens_decoder", None)
    random_checkpoint.save_tokenizer(folder, backend, config.get("add_bos_token", False), **config)

    settings, tokenizer, media = read_config(name), load_tokenizer(folder), None
    if make_processor := find_family(settings).processor:
        media = PromptMedia(
            make_processor(ModelFiles(settings, folder, tokenizer)), tokenizer, 1, EngineOptions("")
        )
    return PromptProcessor(tokenizer, media, 300_000, 8192)


CHATML = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
HELPFUL = "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
SLICED = "<image_id>0</image_id><image>U</image><slice>U</slice><slice>U</slice>"


@pytest.mark.parametrize(
    ("name", "slot", "count", "expected", "stops"),
    [
        (LLAVA, 32_000, 576, "<s>USER: U\nHi ASSISTANT:", {2}),
        *(
            (
                name,
                151_655,
                391,
                HELPFUL + CHATML.format("Hi<|vision_start|>U<|vision_end|>"),
                {151_643, 151_645},
            )
            for name in (QWEN, QWEN_3B)
        ),
        (
            MINI_2_5,
            128_002,
            96,
            "<|begin_of_text|><|start_header_id|>user<|end_header_id|>\n\nHi\n<image>U</image>"
            "<slice><image>U</image><image>U</image></slice><|eot_id|>"
            "<|start_header_id|>assistant<|end_header_id|>\n\n",
            {128_001, 128_009},
        ),
        (MINI_2_6, 128_244, 64, HELPFUL + CHATML.format(f"Hi\n{SLICED}"), {151_643, 151_645}),
        (MINI_4, 0, 64, "<s>" + CHATML.format(f"Hi\n{SLICED}"), {2, 73_440}),
        (
            "gemma-2-2b-it",
            1,
            1,
            "<bos><start_of_turn>user\nHi<end_of_turn>\n<start_of_turn>model\n",
            {1, 107},
        ),
    ],
)
def test_a_template_renders_a_photo_s_tokens(tmp_path, name, slot, count, expected, stops):
    prompts, config = open_prompts(name, tmp_path), read_config(name)
    prompt = prompts.from_chat(
        user("Hi", *[picture(640, 480)] * bool(prompts.media)), ChatOptions()
    )
    tokenizer = prompts.tokenizer
    assert (
        tokenizer.decode(prompt.token_ids).replace(tokenizer.decode([slot] * count), "U")
        == expected
    )
    assert "Hi" in prompts.from_chat([{"role": "user", "content": "Hi"}], ChatOptions()).text
    spec = ModelSpec(tmp_path, EngineOptions(""))
    spec.config = config  # Some of these folders have it under another name.
    assert spec.eos_ids == stops


def test_qwen_s_template_places_a_video_and_its_sampling_defaults_load(tmp_path):
    messages = user({"type": "video", "video": [picture(56, 56)] * 4})
    prompt = open_prompts(QWEN, tmp_path).from_chat(messages, ChatOptions())
    [span] = prompt.media
    assert prompt.token_ids[span.start - 1 : span.end + 1] == [151_652, *[151_656] * 8, 151_653]
    assert span.item.positions[:, 0].tolist() == [0] * 4 + [2] * 4
    assert ModelSpec(ROOT / QWEN, EngineOptions("")).sampling_defaults["repetition_penalty"] == 1.05
