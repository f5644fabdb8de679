"""A fault in one request's work fails that request alone, and a stall shows in the health."""

import asyncio
import threading

import pytest

from foveal import LLM, AsyncLLM, EngineError, InputError
from foveal.errors import StepError
from foveal.media.views import View
from foveal.requests.generation import GenerationRequest
from foveal.worker.runner import Runner
from support.engines import add, client_of, drain, engine_of, new_engine
from support.helpers import answer, generate, greedy, picture, token_ids, with_images
from support.servers import wait_until

POISON = 301
# All share a prefix, whose blocks the faulty one is the first to publish.
TEXTS = [token_ids(40) + token_ids(5, seed) for seed in (1, 2)]
GOOD = [*TEXTS, with_images("A <image>", picture())]


def fail_in(monkeypatch, owner, name, is_poisoned):
    original = getattr(owner, name)

    def failing(*arguments):
        if is_poisoned(*arguments):
            raise ZeroDivisionError("a fault")
        return original(*arguments)

    monkeypatch.setattr(owner, name, failing)


@pytest.fixture(params=["chunk", "decoder", "accept", "tower"])
def poisoned(request, monkeypatch):
    """A prompt whose work fails at one place of a step."""
    if request.param == "tower":
        fail_in(monkeypatch, View, "patches", lambda view, *rest: (view.pixels == 7).all())
        return with_images("A <image>", picture().point(lambda _: 7))
    if request.param == "decoder":
        fail_in(
            monkeypatch,
            Runner,
            "run",
            lambda _, cs: any(c.token_ids[-2:] == [POISON] * 2 for c in cs),
        )
    else:
        fail_in(
            monkeypatch,
            GenerationRequest,
            request.param,
            lambda r, *_: r.prompt.token_ids[-1] == POISON,
        )
    return [*token_ids(40), POISON, POISON]


async def last(engine, prompt, params):
    return [output async for output in engine.generate(prompt, params)][-1]


@pytest.mark.parametrize("place", [0, 3])
def test_the_other_prompts_of_a_call_get_their_answers(vision_folder, vlm, poisoned, place, caplog):
    params = [greedy(count, logprobs=2) for count in (1, 5, 5)]
    expected = vlm.generate(GOOD, params, use_tqdm=False)
    llm, prompts = LLM(vision_folder), [*GOOD]
    prompts.insert(place, poisoned)
    params.insert(place, greedy())
    outputs = llm.generate(prompts, params, use_tqdm=False)
    assert outputs.pop(place).outputs[0].finish_reason == "error"
    assert [*map(answer, outputs)] == [*map(answer, expected)]
    assert "ZeroDivisionError: a fault" in caplog.text
    assert engine_of(llm).scheduler.pool.free == engine_of(llm).scheduler.capacity.blocks
    with pytest.raises(ZeroDivisionError):
        generate(llm, poisoned)


def test_the_others_keep_their_keys_and_values(vision_folder, vlm, poisoned):
    engine, params, computed = new_engine(vision_folder), greedy(20, logprobs=2), []
    add(engine, "cached", cached := token_ids(50, 3), greedy(1))
    add(engine, "running", long := token_ids(99, 4), params)
    engine.step()
    engine.observer.step = computed.append
    add(engine, "poisoned", poisoned, greedy())
    with pytest.raises(StepError) as failure:
        drain(engine)
    assert failure.value.request_ids == ["poisoned"]
    engine.abort("poisoned", "error")
    assert answer(drain(engine)[-1]) == answer(generate(vlm, long, params))
    assert sum(computed) < len(long)
    add(engine, "again", cached, greedy(1))
    assert drain(engine)[-1].num_cached_tokens == 48


def test_the_other_streams_go_on(vision_folder, vlm, poisoned):
    engine, params = AsyncLLM(vision_folder), greedy(60, logprobs=2)

    async def together():
        streams = (last(engine, prompt, params) for prompt in [*GOOD, poisoned])
        return await asyncio.gather(*streams, return_exceptions=True)

    *outputs, error = asyncio.run(together())
    assert isinstance(error, EngineError) and "a fault" in str(error)
    assert [*map(answer, outputs)] == [answer(generate(vlm, prompt, params)) for prompt in GOOD]


def test_a_stall_is_unhealthy_until_it_passes(text_folder, monkeypatch):
    monkeypatch.setattr("foveal.serving.loop.TICK_SECONDS", 0.01)
    engine, released = AsyncLLM(text_folder), threading.Event()
    fail_in(monkeypatch, Runner, "run", lambda *_: not released.wait())
    [loop] = client_of(engine).replicas.loops

    async def stall():
        stream = asyncio.create_task(last(engine, "x", greedy()))
        await asyncio.to_thread(wait_until, lambda: loop.trouble)
        for call in (engine.check_health, lambda: last(engine, "y", greedy())):
            with pytest.raises(EngineError, match="no kernel has made progress"):
                await call()
        released.set()
        assert (await stream).outputs[0].finish_reason == "length"
        await asyncio.to_thread(wait_until, lambda: not loop.trouble)

    asyncio.run(stall())


def test_a_long_step_whose_kernels_work_is_no_stall(text_folder, monkeypatch):
    monkeypatch.setattr("foveal.serving.loop.STALL_TICKS", 1)
    engine, run, seen = AsyncLLM(text_folder), Runner.run, []
    [loop] = client_of(engine).replicas.loops
    looks, progress = [], loop.engine.executor.progress
    monkeypatch.setattr(loop.engine.executor, "progress", lambda: looks.append(1) or progress())

    def slow(*arguments):
        while len(looks) < 4:
            results = run(*arguments)
            seen.append(loop.trouble)
        return results

    monkeypatch.setattr(Runner, "run", slow)
    asyncio.run(last(engine, "x", greedy(1)))
    assert set(seen) == {None}


def test_a_request_that_can_never_fit_is_refused_at_once(text_folder):
    engine = AsyncLLM(text_folder, kv_cache_memory_bytes=100_000, max_model_len="auto")
    with pytest.raises(InputError, match="max_model_len"):
        asyncio.run(last(engine, token_ids(500), greedy()))


def test_an_id_can_come_again_before_its_abort_has_been_seen(text_folder, monkeypatch):
    engine, released, steps = AsyncLLM(text_folder), threading.Event(), []
    fail_in(
        monkeypatch,
        Runner,
        "run",
        lambda *_: steps.append(1) or (steps[1:] and not released.wait()),
    )
    [loop] = client_of(engine).replicas.loops

    async def twice():
        first = engine.generate("x", greedy(9), "same")
        await anext(first)
        await asyncio.to_thread(wait_until, lambda: steps[1:])
        await first.aclose()
        second = asyncio.create_task(anext(engine.generate("y", greedy(1), "same")))
        await asyncio.to_thread(wait_until, lambda: loop.sequences == 2)
        released.set()
        assert (await second).outputs[0].finish_reason == "length"

    asyncio.run(twice())
    assert (loop.sequences, loop.trouble) == (0, None)
