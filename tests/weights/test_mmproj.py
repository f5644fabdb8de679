"""Which mmproj is a model's own. Fine-tunes of one base have towers of the same shapes."""

import gguf
import numpy as np
import pytest

from foveal import LLM, InputError, ModelError
from foveal.weights.gguf.header import read_header
from support import checkpoints
from support.gguf_llama import SIZES, write_llama
from support.helpers import chat, generate, picture, user
from support.hub import NAME, running_hub
from support.llama_cpp import finish, rewrite

WIDTH = 16
BLOCK = {
    **{f"attn_{part}": (WIDTH, WIDTH) for part in ("q", "k", "v", "out")},
    "ln1": (WIDTH,),
    "ln2": (WIDTH,),
    "ffn_up": (24, WIDTH),
    "ffn_down": (WIDTH, 24),
}
LAYERS = {f"v.blk.0.{name}": shape for name, shape in BLOCK.items()} | {
    "v.patch_embd": (WIDTH, 3, 4, 4),
    "v.post_ln": (WIDTH,),
}
KEYS = {
    "image_size": 8,
    "patch_size": 4,
    "preproc_image_size": 8,
    "projector.scale_factor": 2,
    "embedding_length": WIDTH,
    "block_count": 1,
    "attention.head_count": 2,
    "attention.layer_norm_epsilon": 1e-6,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}


def write_mmproj(path, title, keys=()):
    """SmolVLM's kind."""
    writer, rng = gguf.GGUFWriter(path, "clip"), np.random.default_rng(0)
    metadata = {f"clip.vision.{key}": value for key, value in (KEYS | dict(keys)).items()}
    metadata |= {"clip.projector_type": "idefics3"} | ({"general.name": title} if title else {})
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    shapes = {"v.position_embd.weight": (4, WIDTH), "mm.model.fc.weight": (256, 4 * WIDTH)}
    for name, shape in LAYERS.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    for name, shape in shapes.items():
        writer.add_tensor(name, rng.standard_normal(shape, np.float32))
    finish(writer, path)


@pytest.fixture(scope="module")
def write_model(tmp_path_factory):
    source = checkpoints.save_llama(tmp_path_factory.mktemp("source"), **SIZES)
    write_llama(source, plain := source / "plain.gguf")
    own, added = read_header(plain).section("tokenizer.ggml").values, checkpoints.IMAGE_SPECIAL
    metadata = {
        "tokenizer.ggml.tokens": [*own["tokens"].decoded(), *added],
        "tokenizer.ggml.token_type": [*own["token_type"], *[3] * len(added)],
        "tokenizer.chat_template": checkpoints.VISION_TEMPLATE,
    }
    return lambda path, title: rewrite(plain, path, metadata=metadata | {"general.name": title})


def ask(llm):
    return chat(llm, user(picture(), "What is this?"))


@pytest.mark.parametrize(
    ("file", "title"),
    [
        ("mmproj-F16.gguf", "doctor 2b"),
        ("mmproj-F16.gguf", None),
        ("Doctor.mmproj-f16.gguf", "Base"),
    ],
)
def test_one_that_is_named_for_the_model_or_for_none_is_taken(write_model, tmp_path, file, title):
    write_mmproj(tmp_path / file, title)
    assert ask(LLM(write_model(tmp_path / "doctor-UD-Q4_K_XL.gguf", "Doctor-2B"))).finished


@pytest.mark.parametrize(("title", "others"), [("Lawyer", []), (None, ["lawyer-Q8_0.gguf"])])
def test_one_that_may_be_another_model_s_is_not(write_model, tmp_path, title, others):
    write_mmproj(tmp_path / "mmproj-model-f16.gguf", title)
    for name in others:
        (tmp_path / name).touch()
    llm = LLM(write_model(tmp_path / "model-Q4_K_M.gguf", "Doctor"))
    assert generate(llm, "cat").finished
    with pytest.raises(InputError, match=r"f16\.gguf fits, but may be another model's.* one name"):
        ask(llm)


def test_one_that_was_uploaded_with_the_model_alone_is_taken(write_model, tmp_path, monkeypatch):
    (source := tmp_path / "source").mkdir()
    write_mmproj(source / "mmproj-F16.gguf", "Base")
    write_model(source / "doctor-Q4_K_M.gguf", "Doctor")
    with running_hub(source, monkeypatch):
        assert ask(LLM(NAME, download_dir=tmp_path / "cache")).finished


def test_each_model_of_a_repository_gets_its_own(write_model, tmp_path, monkeypatch):
    (source := tmp_path / "source").mkdir()
    for name in ("doctor", "lawyer"):
        write_mmproj(source / f"mmproj-{name}-F16.gguf", name)
        write_model(source / f"{name}-Q4_K_M.gguf", name)
    with running_hub(source, monkeypatch) as hub:
        assert ask(LLM(f"{NAME}:lawyer", download_dir=tmp_path / "cache")).finished
    assert hub.fetched == ["mmproj-lawyer-F16.gguf", "lawyer-Q4_K_M.gguf"]


def test_one_with_an_unknown_key_is_not_used(write_model, tmp_path):
    write_mmproj(tmp_path / "mmproj.gguf", "Doctor", {"feature_layer": [0]})
    with pytest.raises(InputError, match=r"feature_layer=\[0\] is not supported"):
        ask(LLM(write_model(tmp_path / "doctor.gguf", "Doctor")))


def test_a_size_beyond_any_model_s_is_refused(write_model, tmp_path):
    write_mmproj(tmp_path / "mmproj.gguf", "Doctor", {"attention.head_count": 10**8})
    with pytest.raises(ModelError, match="num_attention_heads must be at most 4,096"):
        LLM(write_model(tmp_path / "doctor.gguf", "Doctor"))
