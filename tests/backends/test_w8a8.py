"""8-bit weights with 8-bit inputs."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from foveal import LLM, ModelError
from foveal.backends.native import NativeOps, open_device
from foveal.backends.torch import TorchOps
from foveal.weights.checkpoint import Checkpoint
from foveal.weights.quant.in_flight import W8A8
from foveal.weights.quant.rounding import with_rounded_inputs
from support import families
from support.families.quantized import four_bit, quantize
from support.helpers import all_logprobs, answer, chat, every_logprob, picture, user
from support.ops import normal, run


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (37, 107), (130, 256), (70, 1699)])
def test_a_product_is_its_definition_with_the_same_bits_for_any_rows(
    isa, tmp_path, outputs, inputs
):
    weights, x = normal(outputs, inputs, scale=inputs**-0.5), normal(103, inputs, seed=1)
    x[3], x[4, 0] = 0, 50
    save_file({"w": weights}, path := tmp_path / "model.safetensors")
    part = with_rounded_inputs(
        W8A8("w", Checkpoint.of_safetensors([path]).take("w", weights.shape), None, lambda _: None)
    )

    def product(ops, x):
        return run(ops, lambda ops, x: ops.linear(x, ops.load_matrix([part])), x)

    native = NativeOps(open_device(2), "bfloat16")
    whole = product(native, x)
    np.testing.assert_allclose(whole, product(TorchOps("bfloat16"), x), 2e-5, 2e-5)
    assert (
        np.abs(whole - x @ weights.T).mean() < 0.012
    )  # Two roundings, each to 0.7% of the spread.
    for rows in (1, 2, 5, 7, 20):
        np.testing.assert_array_equal(product(native, x[:rows]), whole[:rows])
    x[1, -1] = np.inf
    spoiled = product(native, x)
    assert np.isnan(spoiled[1]).all()
    np.testing.assert_array_equal(np.delete(spoiled, 1, 0), np.delete(whole, 1, 0))


@pytest.mark.parametrize("name", families.tiered(families.VISION))
def test_a_model_loses_far_less_than_in_nf4(family, name):
    def logprobs(**options):
        llm = LLM(family(name).folder, max_logprobs=-1, **options)
        return all_logprobs(chat(llm, user(picture(), "The cat sat"), every_logprob(1)))

    exact = logprobs()
    ours, nf4 = (np.abs(logprobs(quantization=q) - exact).mean() for q in ("w8a8", "bitsandbytes"))
    assert 0 < ours < nf4 / 4
    if name == "qwen2.5-vl":
        assert (
            np.abs(logprobs(quantization="w8a8", tensor_parallel_size=2) - exact).mean() < nf4 / 4
        )


def test_chunks_and_threads_change_no_bit(vision_folder):
    first, second = (
        answer(chat(LLM(vision_folder, quantization="w8a8", **options), user(picture(), "A")))
        for options in ({"num_threads": 1}, {"num_threads": 3, "max_num_batched_tokens": 7})
    )
    assert first == second


def test_it_is_refused_where_it_cannot_run(text_folder, tmp_path):
    with pytest.raises(ModelError, match="needs 16-bit weights"):
        LLM(quantize(text_folder, tmp_path, [four_bit()])[0], quantization="w8a8")
