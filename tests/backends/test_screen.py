"""The 8-bit copy of the head never changes a greedy token."""

from pathlib import Path

import numpy as np
import pytest

from foveal import LLM
from foveal.backends.native import NativeOps, open_device
from foveal.backends.native.ops import Screening
from support import checkpoints
from support.engines import count_screens, engine_of
from support.helpers import InMemory, answer, greedy, token_ids


def both(weights, x):
    ops = NativeOps(open_device(2), "bfloat16")
    matrix, x = (
        ops.load_matrix([InMemory(weights.astype(np.float32))]),
        ops.tensor(x.astype(np.float32)),
    )
    return [ops.to_numpy(each.linear(x, matrix)) for each in (ops, ops.screening())]


@pytest.mark.parametrize("rows", [1, 3, 7])
@pytest.mark.parametrize("size", [1e-25, 1, 1e10])
def test_the_largest_is_exact_and_the_rest_are_bounds(isa, rows, size):
    random = np.random.default_rng(rows)
    weights = random.standard_t(3, (1003, 96)) * random.lognormal(size=(1003, 1)) * size
    weights[5] = 0
    exact, screened = both(weights, random.standard_normal((rows, 96)))
    assert (screened >= exact).all()
    np.testing.assert_array_equal(screened.argmax(1), exact.argmax(1))
    np.testing.assert_array_equal(screened.max(1), exact.max(1))
    assert size < 1 or (screened > exact).mean() > 0.5


def test_the_bound_holds_for_an_input_that_lines_up_with_the_errors(isa):
    # 8 bits keep the first weight, and round each of the others down by nearly half a step.
    weights = np.tile([127, *[3.484375] * 63], (64, 1))
    weights[:32, 1:] = [4] * 30 + [3] * 33  # Exact in 8 bits, and just behind.
    exact, screened = both(weights, np.array([[0, *[1.001] * 63]]))
    assert exact.argmax() == screened.argmax() == 32
    np.testing.assert_array_equal(screened[0, 32:], exact[0, 32:])


@pytest.mark.parametrize(
    ("row", "winners"),
    [
        ([1, 2, 0], [1]),
        ([2, 2, 0], None),
        ([30, 29.9999, 0], None),
        ([np.nan, 1, 0], None),
        ([np.inf, 1, 0], None),
    ],
)
def test_only_a_clear_lead_counts(row, winners):
    ops = NativeOps(open_device(1), "bfloat16")
    assert ops.clear_winners(ops.tensor(np.array([row], np.float32))) == winners


GEMMA = {"architectures": ["Gemma2ForCausalLM"], "model_type": "gemma2"}


@pytest.mark.parametrize(
    ("changes", "options"),
    [({}, {}), ({}, {"tensor_parallel_size": 2}), (GEMMA | {"final_logit_softcapping": 0.3}, {})],
    ids=["plain", "two ranks", "ties at the cap"],
)
def test_greedy_answers_are_those_of_the_whole_head(tmp_path, monkeypatch, changes, options):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))  # For the ranks.
    folder = checkpoints.save_llama(tmp_path, hidden_size=96, **changes)
    prompts = [token_ids(9, seed) for seed in range(3)]
    params = [greedy(90), greedy(60), greedy(30, logit_bias={70: 3}, repetition_penalty=1.5)]

    def run(**more):
        llm = LLM(folder, speculative_config={"method": "none"}, **options, **more)
        ranks = engine_of(llm).executor
        outputs = llm.generate(prompts, params, use_tqdm=False)
        screens = ranks.call_all(count_screens)
        return [*map(answer, outputs)], screens

    calls, linear = [], Screening.linear
    monkeypatch.setattr(Screening, "linear", lambda *x: calls.append(1) or linear(*x))
    ranks = options.get("tensor_parallel_size", 1)
    expected, screens = run(screened_head=False)
    assert (screens, calls) == ([0] * ranks, [])
    assert run() == (expected, [1] * ranks)
    assert len(calls) == (60 if ranks == 1 else 0)  # From when the biased one has ended.
