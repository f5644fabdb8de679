"""Quantization with no calibration data, while loading and by `foveal quantize`."""

import re

import numpy as np
import pytest
import torch
import transformers

from foveal import LLM, cli
from foveal.backends.native import NativeOps, open_device
from foveal.backends.quantized import QuantizedMatrix
from foveal.backends.torch import TorchOps
from foveal.options import EngineOptions
from foveal.utils.arrays import to_float32
from foveal.weights.quant.layers import values_of
from foveal.worker.model_spec import ModelSpec
from support import checkpoints, families
from support.helpers import (
    all_logprobs,
    answer,
    chat,
    every_logprob,
    generate,
    picture,
    reference_logprobs,
    slow,
    token_ids,
    user,
)

METHODS = {"w8a16": 0.007, "w8a8": 0.01, "fp8": 0.03, "w4a16": 0.08}  # And their relative errors.


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Its MLP's inner width is no multiple of a group."""
    return checkpoints.save_llama(tmp_path_factory.mktemp("source"), hidden_size=96, head_dim=16)


def saved(source, folder, method):
    cli.main(["quantize", str(source), str(folder), "-q", method])
    return folder


def checkpoint_in(folder):
    return ModelSpec(folder, EngineOptions("")).open_checkpoint()


def bits_in(folder):
    tensors = checkpoint_in(folder).unused.items()
    return {name: t.scheme.bits for name, t in tensors if isinstance(t, QuantizedMatrix)}


def run(folder, **options):
    return generate(LLM(folder, max_logprobs=-1, **options), token_ids(30), every_logprob(2))


def test_the_search_beats_the_extremes_and_agrees_with_pytorch(isa):
    values = np.random.default_rng(0).standard_normal((3000, 32), np.float32)
    values[:4] = np.array([0, 1, -3, 1e-36], np.float32)[:, None]
    errors = []
    for ops in (NativeOps(open_device(2), "bfloat16"), TorchOps("float32")):
        codes, scales, zeros = ops.quantize_groups(values)
        assert max(codes.max(), zeros.max()) == 15
        decoded = (codes - zeros[:, None].astype(np.float32)) * to_float32(scales)[:, None]
        errors.append(np.square(decoded - values).mean(axis=1))
    np.testing.assert_allclose(*errors, 1e-4, 1e-12)
    assert errors[0][0] == 0 and errors[0][:4].max() < 2e-3
    assert errors[0].mean() < 0.92 * np.mean((np.ptp(values, axis=1) / 15) ** 2 / 12)


@pytest.mark.parametrize("method", METHODS)
def test_a_saved_model_is_near_its_source_and_has_the_bits_that_it_has_in_flight(
    source, tmp_path, method
):
    folder, name = saved(source, tmp_path, method), "model.layers.1.mlp.up_proj.weight"
    # With rounded inputs, w8a8 in flight is rotated, which no saved format holds.
    exact_inputs = {"quantize_activations": False} if method == "w8a8" else {}
    assert answer(run(folder, **exact_inputs)) == answer(
        run(source, quantization=method, **exact_inputs)
    )
    ours, exact = (values_of(checkpoint_in(f).take(name, (107, 96))) for f in (folder, source))
    assert (
        METHODS[method] / 3 < np.linalg.norm(ours - exact) / np.linalg.norm(exact) < METHODS[method]
    )


@pytest.mark.parametrize("method", METHODS)
def test_transformers_opens_it(tmp_path, method):
    source = checkpoints.save_llama(tmp_path, torch.float32, hidden_size=96, head_dim=16)
    folder = saved(source, tmp_path / "out", method)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model(torch.tensor([[1]]))  # It decodes the weights when it first runs.
    for module in model.modules():
        module.quantization_enabled = False  # It would round the inputs of w8a8.
    output = run(folder, dtype="float32")
    np.testing.assert_allclose(all_logprobs(output), reference_logprobs(model, output), 0, 1e-4)


def test_a_tower_keeps_8_bits_and_so_do_the_keys_and_values(family, tmp_path):
    """A row that is not whole groups gets 8 bits anyway. This family has others, of each kind."""
    folder = saved(family("qwen2.5-vl").folder, tmp_path, "w4a16")
    bits, stored = bits_in(folder), checkpoint_in(folder)
    found = {"tower": set(), "keys and values": set(), "rest": set()}
    for layer in (layer for layer in bits if stored.unused[layer].shape[1] % 32 == 0):
        is_tower, is_cached = "visual" in layer, re.search(r"[kv]_proj", layer)
        found["tower" if is_tower else "keys and values" if is_cached else "rest"].add(bits[layer])
    assert found == {"tower": {8}, "keys and values": {8}, "rest": {4}}


@pytest.mark.parametrize("method", ["w4a16", "bitsandbytes"])
@pytest.mark.parametrize("name", ["gemma4-sparse", *map(slow, ["gpt-oss", "qwen3.5-moe"])])
def test_a_router_is_never_quantized(family, tmp_path, name, method):
    folder = saved(family(name).folder, tmp_path, method)
    is_router = re.compile(r".*\.(router|router\.proj|gate)\.weight").fullmatch
    assert any(map(is_router, checkpoint_in(folder).unused))
    assert any(".experts." in layer for layer in bits_in(folder))
    assert not any(map(is_router, bits_in(folder)))
    assert answer(run(folder)) == answer(run(family(name).folder, quantization=method))


def test_layers_that_the_model_skips_are_saved_as_their_namesakes_are(family, tmp_path):
    def add_a_draft_head(tensors):
        for name in ("embed_tokens", "self_attn.k_proj", "self_attn.q_proj", "eh_proj"):
            tensors[f"model.language_model.layers.2.{name}.weight"] = torch.ones(8, 64)

    source = checkpoints.copy_with(family("glm-ocr").folder, tmp_path / "in", add_a_draft_head)
    bits = bits_in(saved(source, tmp_path / "out", "w4a16"))
    own = {name.split(".")[-2]: bits[name] for name in bits if "language_model.layers.2." in name}
    assert own == {"k_proj": 8, "q_proj": 4, "eh_proj": 4}


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("name", families.tiered(["qwen3", "qwen3-moe"]))
def test_float32_rounds_the_inputs_of_w8a8_too(family, name, backend):
    def logprobs(**options):
        return all_logprobs(run(family(name).folder, backend=backend, **options))

    exact = logprobs(dtype="float32")
    rounded, unrounded, in_bf16 = (
        np.median(abs(logprobs(quantization="w8a8", **options) - exact))
        for options in (
            {"dtype": "float32"},
            {"dtype": "float32", "quantize_activations": False},
            {},
        )
    )
    assert 1.1 * unrounded < rounded < 1.2 * in_bf16


@pytest.mark.parametrize(
    "name",
    families.tiered(["idefics3", "qwen2.5-vl", "qwen3.5-moe", "gemma4-small", "minicpmv-2.6"]),
)
def test_every_kind_of_layer_is_saved_as_it_is_quantized_in_flight(family, tmp_path, name):
    folder = saved(family(name).folder, tmp_path, "w4a16")
    messages = user(picture(), "The cat sat")
    ours, theirs = (
        answer(chat(llm, messages, every_logprob(1)))
        for llm in (
            LLM(folder, max_logprobs=-1),
            LLM(family(name).folder, quantization="w4a16", max_logprobs=-1),
        )
    )
    assert ours == theirs


def test_ranks_quantize_as_one_does(source):
    whole, split = (
        run(source, dtype="float32", quantization="w4a16", tensor_parallel_size=n) for n in (1, 2)
    )
    np.testing.assert_allclose(all_logprobs(split), all_logprobs(whole), 0, 1e-4)
