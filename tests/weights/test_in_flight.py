"""Quantization with no calibration data, while loading and by `foveal quantize`."""

import numpy as np
import pytest
import torch
import transformers

from foveal import LLM, cli
from foveal.backends.native import NativeOps, open_device
from foveal.backends.torch import TorchOps
from foveal.options import EngineOptions
from foveal.utils.arrays import to_float32
from foveal.weights.quant.layers import values_of
from foveal.worker.model_spec import open_checkpoint
from support import checkpoints, families
from support.helpers import (
    all_logprobs,
    answer,
    chat,
    every_logprob,
    generate,
    picture,
    reference_logprobs,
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
    ours, exact = (
        values_of(open_checkpoint(f, EngineOptions("")).take(name, (107, 96)))
        for f in (folder, source)
    )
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


@pytest.mark.parametrize(
    "name", families.tiered(["idefics3", "qwen3.5-moe", "gemma4-small", "minicpmv-2.6"])
)
def test_a_tower_keeps_8_bits_and_every_kind_of_layer_is_saved(family, tmp_path, name):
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
