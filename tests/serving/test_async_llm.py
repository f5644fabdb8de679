"""`AsyncLLM`."""

import asyncio
import subprocess
import sys
import threading
from contextlib import aclosing

import pytest

from foveal import AsyncEngineArgs, AsyncLLMEngine, EngineError, InputError, RequestOutputKind
from foveal.engine.engine import Engine
from foveal.prompts.multimodal.items import ItemLoader
from support.helpers import answer, chat, generate, greedy, picture, token_ids, user, with_images


@pytest.fixture
def engine(vision_folder):
    engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(model=vision_folder, seed=1))
    yield engine
    engine.shutdown()


async def last(stream):
    return [output async for output in stream][-1]


def test_streams_share_the_engine_and_end_as_llm_s_answers(engine, vlm):
    prompts = [token_ids(70), with_images("<image>", picture()), "The cat"]
    params = greedy(9, logprobs=2)

    async def run():
        streams = [engine.generate(prompt, params, str(n)) for n, prompt in enumerate(prompts)]
        return await asyncio.gather(*map(last, [*streams, engine.chat(user(picture()), params)]))

    expected = [*(generate(vlm, p, params) for p in prompts), chat(vlm, user(picture()), params)]
    for _ in range(2):  # An engine outlives an event loop, and an id can be used again.
        assert [*map(answer, asyncio.run(run()))] == [*map(answer, expected)]


@pytest.fixture
def one_step_only(monkeypatch):
    steps, step = iter([True]), Engine.step
    monkeypatch.setattr(Engine, "step", lambda e, **k: step(e, **k) if next(steps, False) else [])


def test_abort_ends_a_stream_and_a_busy_id_is_refused(engine, one_step_only):
    async def run():
        stream = engine.generate("a", greedy(99, output_kind=RequestOutputKind.DELTA), "x")
        await anext(stream)
        with pytest.raises(InputError, match="running already"):
            await anext(engine.generate("b", greedy(), "x"))
        await engine.abort(["x", "unknown"])
        return await last(stream)

    assert asyncio.run(run()).outputs[0].finish_reason == "abort"


def test_shutdown_fails_the_streams_that_are_left(engine, one_step_only):
    async def run():
        async with aclosing(engine.generate("a", greedy(99))) as stream:
            await anext(stream)
            engine.shutdown()
            for failing in (anext(stream), engine.check_health(), anext(engine.generate("a"))):
                with pytest.raises(EngineError, match="shut down"):
                    await failing

    asyncio.run(run())


def test_text_passes_while_every_image_is_stuck_and_a_stuck_one_can_be_aborted(engine, monkeypatch):
    free, load = threading.Event(), ItemLoader.load
    monkeypatch.setattr(ItemLoader, "load", lambda *a: free.wait(60) and load(*a))

    async def run():
        streams = (engine.chat(user(picture()), greedy(99), str(n)) for n in range(40))
        stuck = [asyncio.create_task(last(stream)) for stream in streams]
        await last(engine.generate("a", greedy()))
        assert not any(task.done() for task in stuck)
        await engine.abort("0")
        free.set()
        return [output.outputs[0].finish_reason for output in await asyncio.gather(*stuck)]

    assert asyncio.run(run()) == ["abort"] + ["length"] * 39


def test_a_program_can_exit_in_the_middle_of_a_request(text_folder):
    program = """
import asyncio, sys
from foveal import SamplingParams
from foveal.engine.arg_utils import AsyncEngineArgs
from foveal.engine.async_llm_engine import AsyncLLMEngine
from foveal.v1.engine.async_llm import AsyncLLM

assert AsyncLLM is AsyncLLMEngine
engine = AsyncLLM.from_engine_args(AsyncEngineArgs(sys.argv[1], enable_log_requests=False))
stream = engine.generate("a", SamplingParams(n=64, max_tokens=None, ignore_eos=True))
asyncio.new_event_loop().run_until_complete(anext(stream))
"""
    done = subprocess.run([sys.executable, "-c", program, text_folder], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
