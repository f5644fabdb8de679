"""Steps that overlap, as on a GPU, give what steps in turn give. The reference back end runs."""

import gc
import math
from dataclasses import replace

import numpy as np
import pytest

from foveal import SamplingParams
from foveal.engine import overlapping
from foveal.engine.overlapping import OverlappingEngine
from foveal.errors import StepError
from foveal.requests.generation import GenerationRequest
from foveal.sampling_params import RequestOutputKind, StructuredOutputsParams
from foveal.scheduler.scheduler import Scheduler
from foveal.worker import worker
from foveal.worker.overlapping_runner import OverlappingRunner
from foveal.worker.runner import Runner
from support.engines import add, drain, new_engine
from support.helpers import greedy, token_ids

OPTIONS = {"backend": "torch", "dtype": "float32", "max_num_batched_tokens": 24, "max_num_seqs": 4}


@pytest.fixture
def engines(monkeypatch):
    """From a checkpoint to an engine that takes its steps in turn, and one that overlaps them."""

    def make(folder, **options):
        serial = new_engine(folder, **OPTIONS | options)
        monkeypatch.setattr(worker, "may_overlap", lambda _: True)
        return serial, new_engine(folder, **OPTIONS | options)

    return make


def sampled(seed, **fields):
    return SamplingParams(**{"seed": seed, "max_tokens": 20, "ignore_eos": True} | fields)


EVERY_KIND = [
    greedy(1),
    greedy(35),
    greedy(9, logprobs=2, prompt_logprobs=1),
    greedy(20, repetition_penalty=1.5, frequency_penalty=0.5),
    greedy(20, no_repeat_ngram_size=1),
    sampled(1, n=3, top_p=0.9),
    sampled(2, stop_token_ids=[*range(60, 130)]),
    sampled(3, stop=["a", "e"]),
    sampled(4, structured_outputs=StructuredOutputsParams(regex="(ab|cd){3}")),
]


def answers(outputs):
    return {
        output.request_id: [(c.token_ids, c.text, c.finish_reason) for c in output.outputs]
        for output in outputs
        if output.finished
    }


def assert_idle(engine):
    scheduler = engine.scheduler
    assert scheduler.pool.free == scheduler.pool.blocks
    assert not scheduler.states or scheduler.states.pool.free == scheduler.states.pool.blocks - 1


@pytest.mark.parametrize("blocks", [None, 5])
@pytest.mark.parametrize("name", ["gemma2", "qwen3.5-moe"])
def test_every_kind_of_request_gets_the_same_answer(engines, family, name, blocks):
    def run(engine):
        if blocks:
            capacity = engine.scheduler.capacity
            fewer = capacity.peak_blocks(16 * blocks)
            engine.scheduler = Scheduler(replace(capacity, blocks=fewer))
        for number, params in enumerate(EVERY_KIND):
            add(engine, str(number), token_ids(5 + 6 * number, number % 3), params)
        outputs = drain(engine)
        assert_idle(engine)
        assert bool(engine.scheduler.preemptions) == bool(blocks)
        [scored] = [output for output in outputs if output.finished and output.request_id == "2"]
        return answers(outputs), scored.outputs[0].cumulative_logprob

    serial, overlapping = engines(family(name).folder)
    assert isinstance(overlapping, OverlappingEngine)
    (expected, exact), (found, logprob) = run(serial), run(overlapping)
    assert found == expected
    assert logprob == pytest.approx(exact, abs=1e-4)


def test_a_step_starts_before_the_last_one_s_token_is_known(engines, text_folder, monkeypatch):
    _, engine = engines(text_folder)
    begun, begin = [], OverlappingRunner.begin
    monkeypatch.setattr(
        OverlappingRunner,
        "begin",
        lambda *x: begun.append([c.token_ids for c in x[1]]) or begin(*x),
    )
    add(engine, "a", [60, 61], greedy(2))
    add(engine, "b", [70], greedy(3))
    drain(engine)
    assert begun == [[[60, 61], [70]], [[-1], [-2]], [[-2]], []]


@pytest.mark.parametrize("name", ["gemma2", "qwen3.5-moe"])
def test_an_answer_s_blocks_are_cached_under_its_real_tokens(engines, family, name):
    def follow_up(engine):
        add(engine, "first", prompt := token_ids(10), greedy(26))
        add(engine, "second", prompt + drain(engine)[-1].outputs[0].token_ids, greedy(5))
        last = drain(engine)[-1]
        return last.num_cached_tokens, last.outputs[0].token_ids

    expected, found = map(follow_up, engines(family(name).folder))
    assert found == expected
    assert found[0] == 32


def test_requests_may_come_and_go_between_any_two_steps(engines, text_folder):
    serial, engine = engines(text_folder)
    generator, outputs, aborted = np.random.default_rng(0), [], set()
    for number in range(30):
        for each in (serial, engine):
            add(each, str(number), token_ids(1 + 7 * (number % 6)), sampled(number, max_tokens=6))
        for _ in range(generator.integers(4)):
            outputs += engine.step()
        if engine.abort(victim := str(generator.integers(number + 1))):
            aborted.add(victim)
    expected = {k: v for k, v in answers(drain(serial)).items() if k not in aborted}
    assert len(aborted) > 3 < len(expected)
    assert answers(outputs + drain(engine)) == expected
    assert_idle(engine)


def test_many_streams_get_their_first_token_and_their_last_at_once(
    engines, text_folder, monkeypatch
):
    monkeypatch.setattr(overlapping, "FEW_STREAMS", 1)
    monkeypatch.setattr(overlapping, "REPORT_SECONDS", math.inf)

    def deltas(engine):
        for name, length in (("a", 5), ("b", 8)):
            add(engine, name, [60, 61], greedy(length, output_kind=RequestOutputKind.DELTA))
        return [(output.request_id, output.outputs[0].token_ids) for output in drain(engine)]

    serial, found = map(deltas, engines(text_folder))
    b = [ids[0] for name, ids in serial if name == "b"]
    # Once "b" is alone, it gets what it has been waiting for, and then each token.
    assert found == [
        ("a", b[:1]),
        ("b", b[:1]),
        ("a", b[1:5]),
        ("b", b[1:6]),
        ("b", b[6:7]),
        ("b", b[7:]),
    ]


def fail_when(monkeypatch, owner, method, is_faulty):
    original = getattr(owner, method)

    def faulty(*arguments):
        if is_faulty(*arguments):
            raise MemoryError
        return original(*arguments)

    monkeypatch.setattr(owner, method, faulty)


@pytest.mark.parametrize(
    ("owner", "method", "is_faulty"),
    [
        (
            Runner,
            "_replay",
            lambda _, chunks: any(c.start <= 33 < c.start + len(c.token_ids) for c in chunks),
        ),
        (
            Runner,
            "_logits",
            lambda _, hidden, chunks: any(c.start + len(c.token_ids) == 34 for c in chunks),
        ),
        (GenerationRequest, "chunk", lambda request, sequence, *_: len(sequence.token_ids) == 34),
        (
            GenerationRequest,
            "set_draws",
            lambda request, sequence, *_: len(sequence.token_ids) == 34,
        ),
        (GenerationRequest, "accept", lambda request, sequence, *_: len(sequence.token_ids) == 34),
    ],
)
def test_a_fault_ends_its_own_request_alone(
    engines, text_folder, monkeypatch, owner, method, is_faulty
):
    """Only the second request gets as far as 34 tokens."""
    serial, engine = engines(text_folder)
    for each in (serial, engine):
        add(each, "short", token_ids(5), greedy(20))
    add(engine, "long", token_ids(30, 1), greedy(20))
    expected, outputs, blamed = answers(drain(serial)), [], []
    fail_when(monkeypatch, owner, method, is_faulty)
    while engine.busy:
        try:
            outputs += engine.step()
        except StepError as error:
            blamed += error.request_ids
            engine.abort("long", "error")
    assert (blamed, answers(outputs)) == (["long"], expected)
    assert_idle(engine)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gemma4-small", {}),  # Its host reads each token's row of a table.
        ("gemma2", {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}),
    ],
)
def test_steps_that_need_their_tokens_on_the_host_take_turns(engines, family, name, options):
    assert not isinstance(engines(family(name).folder, **options)[1], OverlappingEngine)


@pytest.mark.parametrize(("before", "after"), [(700, 50_000), (0, 0), (90_000, 90_000)])
def test_the_collector_is_slowed_but_never_hastened_or_started(engines, text_folder, before, after):
    usual = gc.get_threshold()
    gc.set_threshold(before)
    try:
        engines(text_folder)
        assert gc.get_threshold()[0] == after
    finally:
        gc.set_threshold(*usual)
