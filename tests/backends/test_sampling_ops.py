"""The native draw and score against their PyTorch references."""

import numpy as np
import pytest
import torch

from foveal.backends.backend import NO_EDITS, Draw, LogitEdits
from foveal.backends.native import NativeOps, open_device
from foveal.backends.torch import TorchOps

EDITS = LogitEdits(
    allowed=np.arange(0, 30, dtype=np.int32),
    biased=np.array([1, 2], np.int32),
    bias=np.array([2, -np.inf], np.float32),
    repeated=np.arange(1, 20, dtype=np.int32),
    repetition_penalty=1.5,
    penalized=np.array([1, 25], np.int32),
    penalty=np.array([0.5, -1], np.float32),
)


@pytest.fixture
def ops(isa):
    return NativeOps(open_device(2), "float32")


def sample(ops, logits, draws):
    return ops.sample(ops.tensor(np.broadcast_to(logits, (len(draws), len(logits)))), draws)


@pytest.mark.parametrize("size", [37, 5003])
@pytest.mark.parametrize(
    "draw",
    [
        Draw(),
        Draw(edits=EDITS),
        Draw(edits=EDITS._replace(pooled_from=20)),
        Draw(1, edits=EDITS._replace(allowed=None, pooled_from=11)),
        Draw(temperature=1),
        Draw(temperature=0.01),
        Draw(temperature=2, top_k=1),
        Draw(temperature=2, top_k=25),
        Draw(temperature=1, top_k=10**6),
        Draw(temperature=0.7, top_p=0.9),
        Draw(temperature=1, top_p=1e-9),
        Draw(temperature=1.3, min_p=0.05),
        Draw(temperature=1, min_p=1),
        Draw(temperature=1.5, min_p=0.01, top_k=20, top_p=0.8, edits=EDITS),
    ],
)
def test_draws(ops, size, draw):
    logits = np.random.default_rng(size).standard_normal(size, np.float32) * 2
    draws = [draw._replace(uniform=point) for point in np.linspace(0.001, 0.999, 101)]
    assert sample(ops, logits, draws) == sample(TorchOps("float32"), logits, draws)


def test_the_ends_of_the_unit_interval_give_tokens_that_were_kept(ops):
    logits = np.zeros(100, np.float32)
    logits[[40, 41, 70]] = 5, 6, 5.5
    draws = [Draw(temperature=1, top_k=3, uniform=point) for point in (0, 1 - 2**-53)]
    assert sample(ops, logits, draws) == [40, 70]


def test_ties_go_to_the_lower_id_when_greedy_and_all_stay_at_a_cutoff(ops):
    logits = np.array([0, 3, 1, 3, 3], np.float32)
    assert sample(ops, logits, [Draw()]) == [1]
    draws = [Draw(temperature=1, top_k=2, uniform=point) for point in (0.1, 0.5, 0.9)]
    assert sample(ops, logits, draws) == [1, 3, 4]


@pytest.mark.parametrize("logits", [[1, np.nan, 2], [1, np.inf, 2], [-np.inf] * 3])
def test_logits_without_a_finite_largest_give_no_token(ops, logits):
    draws = [Draw(), Draw(temperature=1, top_p=0.5)]
    for each in (ops, TorchOps("float32")):
        assert sample(each, np.array(logits, np.float32), draws) == [-1, -1]


@pytest.mark.parametrize(("size", "top"), [(1, 1), (37, 0), (37, 37), (49_153, 20)])
def test_scores(ops, size, top):
    generator = np.random.default_rng(0)
    logits = (generator.standard_normal((4, size), np.float32) * 4).round(1)  # With ties.
    rows, tokens = np.array([3, 0, 3], np.int32), generator.integers(0, size, 3, np.int32)
    actual = ops.score(ops.tensor(logits), rows, tokens, top)
    # In float64: on Arm, PyTorch's own float32 sum is off by more than the tolerance.
    expected = TorchOps("float32").score(torch.from_numpy(logits).double(), rows, tokens, top)
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5)


def test_pooled_tokens_win_only_if_together_they_are_likelier(ops):
    draws = [Draw(edits=NO_EDITS._replace(pooled_from=first)) for first in (0, 1, 2)]
    assert sample(ops, np.log(np.float32([0.4, 0.21, 0.19, 0.2])), draws) == [0, 1, 0]
