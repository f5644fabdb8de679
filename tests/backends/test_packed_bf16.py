"""12-bit weights give the very bits of bf16 ones."""

import numpy as np
import pytest

from foveal import LLM, FovealError
from foveal.backends.native import NativeOps, _kernels, open_device
from support import checkpoints
from support.helpers import InMemory, answer, generate, token_ids
from support.ops import normal


def is_slim(matrix):
    return isinstance(matrix.segments[0].weights, _kernels.PackedBf16)


@pytest.fixture
def ops(isa):
    if not open_device(1).has_packed_bf16:
        pytest.skip("this instruction set keeps its weights plain")
    return NativeOps(open_device(2), "bfloat16")


@pytest.mark.parametrize(("outputs", "inputs"), [(16, 8), (37, 104), (112, 1704)])
@pytest.mark.parametrize("gated", [False, True])
def test_any_weights_and_rows_give_the_plain_bits(ops, monkeypatch, outputs, inputs, gated):
    monkeypatch.setattr("foveal.backends.native.matrices.MAX_PATCHED_SHARE", 1)
    random = np.random.default_rng(0)
    weights = normal(2, outputs, inputs) * np.float32(2) ** random.integers(-3, 3, (2, outputs, 1))
    weights[random.random(weights.shape) < 0.01] *= 2.0**-15  # Around the table's end.
    weights[0, 0, 0], weights[0, 1, -1], weights[0, 5, 3], weights[0, 9, 2] = 0, -0.0, 1e30, np.inf
    weights[0, 12:16] *= 2.0**-124
    parts = [InMemory(part.astype(np.float32)) for part in weights[: 1 + gated]]
    plain, slim = (ops.load_matrix(parts, None, gated, slim) for slim in (False, True))
    assert is_slim(slim) and not is_slim(plain)
    for x in [normal(rows, inputs) for rows in (1, 2, 3, 6, 7, 16, 100)] + [
        np.eye(inputs, dtype=np.float32)
    ]:
        expected, found = (ops.to_numpy(ops.linear(ops.tensor(x), m)) for m in (plain, slim))
        np.testing.assert_array_equal(found, expected)


def test_a_pruned_matrix_stays_plain(ops):
    dense = normal(64, 256)
    pruned = dense * (dense > 0)
    matrices = [ops.load_matrix([InMemory(weights)], slim=True) for weights in (pruned, dense)]
    assert [*map(is_slim, matrices)] == [False, True]
    for matrix, weights in zip(matrices, (pruned, dense), strict=True):
        units = ops.tensor(np.eye(256, dtype=np.float32))
        np.testing.assert_array_equal(ops.to_numpy(ops.linear(units, matrix)), weights.T)


def test_a_decoder_is_slim_if_that_is_asked(ops, tmp_path):
    folder = checkpoints.save_llama(tmp_path, hidden_size=96, intermediate_size=128)
    plain, slim = LLM(folder), LLM(folder, slim_weights=True)
    for llm in (plain, slim):
        decoder = llm._client.engines[0].executor.rank._model.decoder
        assert is_slim(decoder.blocks[1].feed_forward.down) == (llm is slim)
        assert not is_slim(decoder.embeddings)
    assert answer(generate(slim, token_ids(40))) == answer(generate(plain, token_ids(40)))


@pytest.mark.parametrize(
    "options", [{}, {"dtype": "float32"}, {"backend": "torch"}, {"quantization": "bitsandbytes"}]
)
def test_it_is_refused_where_it_cannot_be(tmp_path, monkeypatch, options):
    monkeypatch.setenv("FOVEAL_ISA", "portable")
    with pytest.raises(FovealError, match=r"slim_weights (needs|is for)"):
        LLM(checkpoints.save_llama(tmp_path), slim_weights=True, **options)
