"""A family from another package, copied out of the source tree: examples/plugin."""

import importlib
import shutil
import subprocess
import sys
import tomllib
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

import foveal
from foveal import LLM, InputError, ModelError, plugin, register_model
from support import checkpoints
from support.helpers import (
    EXAMPLES,
    all_logprobs,
    every_logprob,
    generate,
    picture,
    reference_logprobs,
    with_images,
)
from support.random_checkpoint import byte_level_tokenizer, random_tensors

NAME = "PatchworkForCausalLM"
PATCHES = dict(
    random_tensors({"patches.weight": (78, 3, 4, 4), "patches.bias": (78,)}, torch.float32)
)
PROMPT = with_images("The cat<picture>sat", picture())


@pytest.fixture
def package(tmp_path, monkeypatch):
    folder = shutil.copytree(EXAMPLES / "plugin", tmp_path / "site")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(foveal.models, "FAMILIES", dict(foveal.models.FAMILIES))
    yield folder
    sys.modules.pop("patchwork", None)


@pytest.fixture
def folder(text_folder, tmp_path):
    config = {"architectures": [NAME], "image_token_id": 3, "image_size": 12, "patch_size": 4}
    folder = checkpoints.copy_with(
        text_folder, tmp_path / "model", lambda t: t.update(PATCHES), config=config
    )
    byte_level_tokenizer([*checkpoints.SPECIAL, "<picture>"]).save(str(folder / "tokenizer.json"))
    return folder


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_registered_family_matches_its_definition(package, folder, text_folder, backend):
    with pytest.raises(ModelError, match=f"{NAME} is not supported"):
        LLM(folder)
    register_model(NAME, importlib.import_module("patchwork").FAMILY)
    llm = LLM(folder, dtype="float32", backend=backend, max_logprobs=-1, max_num_batched_tokens=5)
    output = generate(llm, PROMPT, every_logprob(1))

    model = transformers.LlamaForCausalLM.from_pretrained(text_folder, dtype="float32")
    pixels = torch.from_numpy(np.array(picture().resize((12, 12)))).permute(2, 0, 1) / 255
    with torch.no_grad():
        ids = torch.tensor(output.prompt_token_ids)
        x = model.get_input_embeddings()(ids)
        x[ids == 3] = torch.conv2d(pixels, *PATCHES.values(), stride=4).flatten(1).T
        expected = model(inputs_embeds=x[None]).logits[0].log_softmax(-1)
    np.testing.assert_allclose(all_logprobs(output), expected, 0, 1e-4)


def test_an_installed_package_needs_no_call_even_on_the_command_line(package, folder):
    points = tomllib.loads((package / "pyproject.toml").read_text())["project"]["entry-points"]
    [(group, families)] = points.items()
    (record := package / "patchwork-0.1.0.dist-info").mkdir()
    (record / "METADATA").write_text("Name: patchwork\nVersion: 0.1.0\n")
    (record / "entry_points.txt").write_text(f"[{group}]\n{NAME} = {families[NAME]}\n")
    command = ["chat", folder, "--image", EXAMPLES / "cat.jpg", "--max-tokens", "2", "What?"]
    done = subprocess.run(
        [sys.executable, "-m", "foveal", *command], cwd=package, capture_output=True, check=True
    )
    assert b"cut off by --max-tokens" in done.stderr


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("nowhere:FAMILY", "cannot be imported"),
        ("patchwork:OTHER", "cannot be imported"),
        ("patchwork:build", "not a Family"),
    ],
)
def test_a_wrong_name_is_reported_when_it_is_needed(package, folder, name, cause):
    register_model(NAME, name)
    with pytest.raises(ModelError, match=cause):
        LLM(folder)
    with pytest.raises(InputError, match="expected a Family"):
        register_model(NAME, object)


def test_a_layout_that_misfits_its_encoder_is_an_error(package, folder):
    patchwork = importlib.import_module("patchwork")

    class Short(patchwork.PatchworkProcessor):
        def process(self, image, options):
            return replace(super().process(image, options), text="<picture>" * 8)

    register_model(NAME, replace(patchwork.FAMILY, processor=Short))
    llm = LLM(folder)
    with pytest.raises(ModelError, match="9 embeddings for 8 slots"):
        generate(llm, PROMPT)
    assert generate(llm, "The cat").finished


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_family_brings_its_own_mixer_and_step_input(package, text_folder, backend):
    """Each block also adds one of two vectors, by an input that tells each token's parity."""

    class Adding:
        def __init__(self, attention):
            self.attention, self.cache_spec = attention, attention.cache_spec

        def __call__(self, ops, x, step, residual):
            rows = step.kept(ops, ops.gather_rows(ops.tensor(table), step.inputs["parity"]))
            added = ops.rms_norm(rows, ops.tensor(np.ones(78, np.float32)), 0, residual)
            return self.attention(ops, x, step, added)

    class Own(plugin.Architecture):
        def mixer(self, weights, layer):
            return Adding(super().mixer(weights, layer))

    def parity(parts):
        return np.array([[token % 2] for part in parts for token in part.token_ids], np.int32)

    def build(config, weights):
        decoder = plugin.Transformer(config, weights / "model", weights, Own)
        return plugin.Model(decoder, inputs={"parity": plugin.TokenInput(1, parity)})

    table = np.random.default_rng(0).choice(np.float32([-1, 1]), (2, 78))
    register_model("LlamaForCausalLM", plugin.Family(build))
    llm = LLM(
        text_folder, dtype="float32", backend=backend, max_logprobs=-1, max_num_batched_tokens=5
    )
    output = generate(llm, "The cat sat on the mat", every_logprob(3))

    model = transformers.LlamaForCausalLM.from_pretrained(text_folder, dtype="float32")
    ids = np.array(output.prompt_token_ids + output.outputs[0].token_ids[:-1])
    for layer in model.model.layers:
        layer.self_attn.register_forward_hook(
            lambda _, x, y: (y[0] + torch.tensor(table[ids % 2]), y[1])
        )
    np.testing.assert_allclose(all_logprobs(output), reference_logprobs(model, output), 0, 1e-4)
