"""Whose image the tower works on."""

import pytest

from support.engines import add, drain, new_engine
from support.helpers import answer, greedy, picture, with_images
from support.insides import requests_of

PLACE = "<|vision_start|><|image_pad|><|vision_end|>"


@pytest.fixture(params=["one view", "many tiles"])
def case(request, family, monkeypatch):
    """A new engine, and prompts with an image of a given side."""
    monkeypatch.setattr("foveal.engine.startup.SLICE_FLOPS_PER_THREAD", 1e5)
    is_one = request.param == "one view"

    def prompt(side, seed=0):
        if is_one:
            return with_images(PLACE, picture(side, side, seed))
        size = {"size": {"longest_edge": side // 4}}
        return with_images("<image>", picture(side, side, seed), mm_processor_kwargs=size)

    folder = family("qwen2.5-vl" if is_one else "idefics3").folder
    return lambda: new_engine(folder), prompt


def step(engine):
    return engine.step(has_news=lambda: True)


def finishing(engine):
    outputs = []
    while engine.busy:
        outputs += step(engine)
    return {output.request_id: answer(output) for output in outputs}


@pytest.mark.parametrize(("priority", "first"), [(-1, "small"), (0, "small"), (1, "huge")])
def test_a_small_image_passes_a_huge_one_that_has_begun(case, priority, first):
    new, prompt = case
    engine, prompts = new(), {"huge": prompt(448), "small": prompt(56)}
    add(engine, "huge", prompts["huge"], greedy(1, logprobs=3))
    assert not step(engine) and not step(engine)
    add(engine, "small", prompts["small"], greedy(1, logprobs=3), priority)
    together = finishing(engine)
    assert next(iter(together)) == first
    for name, each in prompts.items():
        add(alone := new(), name, each, greedy(1, logprobs=3))
        assert answer(drain(alone)[-1]) == together[name]


def test_images_of_one_size_go_by_priority_and_then_by_arrival(case):
    new, prompt = case
    engine = new()
    for number, priority in enumerate([0, 0, -1]):
        add(engine, str(number), prompt(224, number), greedy(1), priority)
    assert [*finishing(engine)] == ["2", "0", "1"]


def test_small_images_without_end_do_not_starve_a_huge_one(case):
    new, prompt = case
    engine, ended = new(), []
    add(engine, "huge", prompt(448), greedy(1))
    for number in range(5000):
        if len(requests_of(engine)) < 4:
            add(engine, str(number), prompt(56, number + 1), greedy(1))
        ended += [output.request_id for output in step(engine)]
        if "huge" in ended:
            break
    assert ended.index("huge") > 3
