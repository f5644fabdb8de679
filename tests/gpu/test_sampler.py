"""The CPU's tests of drawing and scoring, on the GPU's sampler. Then whole batches."""

import numpy as np
import pytest

from backends.test_sampling_ops import *  # noqa: F403
from backends.test_sampling_ops import EDITS
from foveal.backends.backend import Draw
from foveal.backends.cuda.kernels import drawing
from foveal.backends.cuda.ops import CudaOps
from foveal.backends.torch import TorchOps


@pytest.fixture
def ops(gpu):
    return CudaOps(gpu, "float32")


def test_each_row_has_its_own_settings_and_padding_is_left_out(ops, monkeypatch):
    monkeypatch.setattr(drawing, "LOGITS_AT_ONCE", 16)
    none = EDITS.biased[:0]
    only_bias = EDITS._replace(allowed=None, repeated=none, penalized=none, penalty=EDITS.bias[:0])
    kinds = [
        Draw(),
        Draw(temperature=1e-300),
        Draw(temperature=1e6, top_k=2),
        Draw(temperature=1, top_p=0.6, edits=EDITS),
        Draw(edits=only_bias),
        Draw(temperature=0.8, min_p=0.1),
        Draw(temperature=2),
    ]
    generator = np.random.default_rng(0)
    draws = [kind._replace(uniform=generator.random()) for kind in kinds * 5]
    logits = generator.standard_normal((len(draws) + 3, 37), np.float32)
    reference, on_gpu = TorchOps("float32"), ops.tensor(logits)
    assert ops.sample(on_gpu, draws) == reference.sample(reference.tensor(logits[:-3]), draws)
    np.testing.assert_array_equal(ops.to_numpy(on_gpu), logits)


def test_a_grammar_s_mask_bars_tokens(ops):
    logits = ops.tensor(np.tile(np.arange(11, dtype=np.float32), (2, 1)))
    ops.keep_only(logits, 1, bytes([0b101, 0b001]))
    assert ops.sample(logits, [Draw(), Draw()]) == [10, 8]
