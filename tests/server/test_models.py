"""Which of a server's models are in memory, and when. The memory is made up, and has no HTTP."""

import asyncio
import gc
import logging
import math
import threading
import time
import weakref
from contextlib import AsyncExitStack

import pytest

from foveal import SamplingParams
from foveal.engine import load_log
from foveal.errors import InputError, OverloadedError
from foveal.host import HOST
from foveal.options import EngineOptions
from foveal.protocols.errors import APIError
from foveal.protocols.keep_alive import seconds_of
from foveal.server import models as models_module
from foveal.server.catalog import Catalog, Entry
from foveal.server.models import Models
from foveal.server.options import ModelOptions, ServerOptions
from foveal.serving.client import Submission
from foveal.serving.coroutines import running
from foveal.utils import system
from foveal.worker.worker import Worker
from support import checkpoints
from support.servers import wait_until

MEMORY = 256 << 20
SMALL = {"max_num_batched_tokens": 32, "max_num_seqs": 4, "speculative_config": {"method": "none"}}
TWO_FIT = SMALL | {"kv_cache_memory_bytes": 0.4 * MEMORY}


@pytest.fixture
def serving(text_folder, monkeypatch):
    """Runs a coroutine function on the models a, b and c, and on any further ones."""
    monkeypatch.setattr(system, "available_memory", lambda: MEMORY)
    monkeypatch.setattr(system, "total_memory", lambda: MEMORY)
    monkeypatch.setattr(models_module, "TICK_SECONDS", 0.01)

    def run(test, **further):
        every = {name: {"model": text_folder, **TWO_FIT} for name in "abc"} | further
        entries = [
            Entry(EngineOptions.from_keywords(**own), ModelOptions(served_model_name=[name]))
            for name, own in every.items()
        ]
        flags = ServerOptions()
        models = Models(Catalog(entries, EngineOptions(""), flags), flags)
        try:
            asyncio.run(asyncio.wait_for(test(models), 60))
        finally:
            models.stop()

    gc.freeze()  # As a server does, or each unload would walk all of PyTorch.
    yield run
    gc.unfreeze()


async def ask(models, name, keep_alive=None):
    async with models.hold(name, keep_alive=keep_alive) as served:
        client, params = served.client, SamplingParams(temperature=0, max_tokens=3)
        request = Submission(str(id(params)), lambda: client.prompts.from_prompt("cat"), params)
        async with running(client, [request]) as outputs:
            return [output async for output in outputs][-1].outputs[0].token_ids


def loaded(models):
    return "".join(sorted(entry.name for entry in models.loaded()))


def loads(models, name):
    return models.metrics.registry.get_sample_value(
        "foveal:model_loads_total", {"model_name": name}
    )


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


async def turn_is_over(models):
    """A turn lasts as long as the load did, so a later model's could otherwise end sooner."""
    await until(lambda: any(time.monotonic() > on.turn_end for on in models.loaded().values()))


def test_the_idle_model_that_was_used_longest_ago_makes_room(serving):
    async def test(models):
        found = []
        for name in "abacb":
            await ask(models, name)
            found.append(loaded(models))
        assert found == ["a", "ab", "ab", "ac", "bc"]

    serving(test)


def test_requests_that_come_together_share_one_load(serving):
    async def test(models):
        first, *others = await asyncio.gather(*(ask(models, "a") for _ in range(5)))
        assert others == [first] * 4 and loads(models, "a") == 1

    serving(test)


def test_a_busy_model_finishes_first_and_takes_no_new_request_meanwhile(serving):
    async def test(models):
        async with AsyncExitStack() as first, AsyncExitStack() as second:
            await first.enter_async_context(models.hold("a"))
            [load] = models.loaded().values()
            await turn_is_over(models)
            await second.enter_async_context(models.hold("b"))
            third = asyncio.create_task(ask(models, "c"))
            await until(lambda: load.is_draining)
            late = asyncio.create_task(ask(models, "a"))
            await ask(models, "b")
            assert not (third.done() or late.done()) and models.sequences == 2
            await second.aclose()  # The other one is idle first, so this one stays after all.
            assert await third == await late
            assert (loaded(models), loads(models, "a")) == ("ac", 1)

    serving(test)


def test_clients_on_more_models_than_fit_are_all_answered(serving):
    async def test(models):
        async def client(name):
            return [await ask(models, name) for _ in range(3)]

        expected = await ask(models, "a")
        assert await asyncio.gather(*map(client, "aabbcc")) == [[expected] * 3] * 6
        assert len(loaded(models)) == 2

    serving(test)


def test_a_client_that_reads_nothing_cannot_keep_another_model_out(serving, monkeypatch):
    monkeypatch.setattr(models_module, "UNREAD_SECONDS", 0)

    async def test(models):
        async def stall(name):
            async with models.hold(name):
                await asyncio.Event().wait()

        first = asyncio.create_task(stall("a"))
        await turn_is_over(models)
        second = asyncio.create_task(stall("b"))
        await until(lambda: loaded(models) == "ab")
        await ask(models, "c")
        assert first.cancelled() and not second.done()

    serving(test)


def test_an_unload_frees_the_engine_even_if_its_client_is_still_referred_to(serving):
    async def test(models):
        async with models.hold("a") as served:
            engine = weakref.ref(served.client.engines[0])
        await ask(models, "a")
        await models.unload("a")
        assert not (engine() or HOST.has_models or loaded(models))
        assert served.client

    serving(test)


def test_keep_alive_is_the_last_that_a_request_gave(serving):
    async def test(models):
        await ask(models, "a", math.inf)
        await ask(models, "a")
        assert [load.expires_at for load in models.loaded().values()] == [math.inf]
        await ask(models, "b", 0.02)
        await until(lambda: loaded(models) == "a")

    serving(test)


def test_no_model_is_loaded_for_a_client_that_has_left(serving, monkeypatch):
    monkeypatch.setattr(models_module, "MOST_WAITING", 2)
    gate, load = threading.Event(), Worker.load
    monkeypatch.setattr(Worker, "load", lambda *given: gate.wait(60) and load(*given))

    async def test(models):
        staying = asyncio.create_task(ask(models, "a"))
        await until(lambda: models.is_working)
        leaving = asyncio.create_task(ask(models, "b"))
        await until(lambda: models.sequences == 2)
        with pytest.raises(OverloadedError, match="2 requests are waiting"):
            await ask(models, "c")
        leaving.cancel()
        await until(leaving.done)
        gate.set()
        await staying
        await ask(models, "c")
        assert (loaded(models), loads(models, "b"), models.sequences) == ("ac", None, 0)

    serving(test)


def test_a_model_that_cannot_load_harms_no_other(serving, text_folder, tmp_path, caplog):
    damaged = checkpoints.copy_with(text_folder, tmp_path, lambda t: t.pop("model.norm.weight"))
    large = {"model": text_folder, **SMALL, "kv_cache_memory_bytes": 2 * MEMORY}

    async def test(models):
        expected = await asyncio.gather(ask(models, "a"), ask(models, "b"))
        for name, cause in [("d", "model.norm.weight"), ("e", "not enough memory")] * 2:
            with pytest.raises(APIError, match=f"the model '{name}' cannot be loaded: .*{cause}"):
                await ask(models, name)
            assert loaded(models) == "ab"
        assert [await ask(models, name) for name in "ab"] == expected
        assert caplog.text.count("cannot be loaded") == 2

    serving(test, d={"model": damaged}, e=large)


def test_a_model_whose_engine_has_died_is_loaded_again(serving):
    async def test(models):
        expected = await ask(models, "a")
        [load] = models.loaded().values()
        load.served.client.replicas.loops[0].stop("it broke")
        await until(lambda: not loaded(models))
        models.check_health()
        assert (await ask(models, "a"), loads(models, "a"), models.death) == (expected, 2, None)

    serving(test)


def test_a_default_context_leaves_room_and_is_the_same_beside_other_models(serving, tmp_path):
    folder = checkpoints.save_llama(tmp_path, max_position_embeddings=1 << 19)

    async def context(models, name):
        async with models.hold(name, keep_alive=0) as served:
            return served.client.builder.rules.max_length, served.client.planned_bytes

    async def test(models):
        length, size = await context(models, "long")
        assert 4096 < length < 1 << 19 and size < 0.5 * MEMORY
        await until(lambda: not HOST.has_models)
        await asyncio.gather(ask(models, "a"), ask(models, "b"))
        assert (await context(models, "long"))[0] == length

    serving(test, long={"model": folder, **SMALL})


def test_a_large_model_s_default_context_leaves_room_for_an_embedder(
    serving, embedder_folder, tmp_path, monkeypatch
):
    folder = checkpoints.save_llama(tmp_path, max_position_embeddings=1 << 19)
    set_aside = Worker.set_aside

    def with_large_buffers(worker):
        fixed, block = set_aside(worker)
        return fixed + int(0.8 * MEMORY), block

    async def test(models):
        with monkeypatch.context() as patch:
            patch.setattr(Worker, "set_aside", with_large_buffers)
            await ask(models, "large")
        async with models.hold("embedder") as served:
            claim = served.client.engines[0].claim
        assert loaded(models) == "embedderlarge"
        assert claim.most_blocks == claim.least_blocks * SMALL["max_num_seqs"]

    embedder = {"model": embedder_folder, "max_num_seqs": SMALL["max_num_seqs"]}
    serving(test, large={"model": folder, **SMALL}, embedder=embedder)


def test_counters_outlive_an_unload_and_gauges_do_not(serving):
    async def test(models):
        def value(name, **labels):
            return models.metrics.registry.get_sample_value(name, {"model_name": "a", **labels})

        for _ in range(2):
            await ask(models, "a")
            [load] = models.loaded().values()
            load.served.client.engines[0].scheduler.preemptions += 5
            assert value("vllm:engine_up", engine="0") == value("foveal:model_loaded") == 1
            await models.unload("a")
        assert value("vllm:generation_tokens_total", engine="0") == 6
        assert value("vllm:num_preemptions_total", engine="0") == 10
        assert (value("vllm:engine_up", engine="0"), value("foveal:model_loaded")) == (None, 0)

    serving(test)


def test_a_slow_load_shows_its_progress(serving, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "foveal")
    monkeypatch.setattr(load_log, "PROGRESS_SECONDS", 0.01)
    resident, load = [0], Worker.load
    monkeypatch.setattr(system, "resident_memory", lambda *_: resident[0])

    def load_half_first(worker, find_spec, owed):
        resident[0] = find_spec().weight_bytes // 2
        wait_until(lambda: ": 50% of " in caplog.text)
        return load(worker, find_spec, owed)

    monkeypatch.setattr(Worker, "load", load_half_first)
    serving(lambda models: ask(models, "a"))
    assert caplog.messages[-1].startswith("loaded ") and "1,024 tokens" in caplog.messages[-1]


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        *[(None, None), ("", None), (0, 0), ("0", 0), ("0s", 0), (2.5, 2.5), ("300", 300)],
        *[("5m", 300), ("1h30m", 5400), ("1.5s", 1.5), ("250ms", 0.25)],
        *[(-1, math.inf), ("-1", math.inf), ("-1m", math.inf)],
    ],
)
def test_keep_alive_as_ollama_s_clients_write_it(value, seconds):
    assert seconds_of(value) == seconds


@pytest.mark.parametrize("value", ["soon", "5 m", "5d", "m", "nan", True, [5], 10**400, "1s" * 9])
def test_another_keep_alive_is_refused(value):
    with pytest.raises(InputError, match="keep_alive must be seconds"):
        seconds_of(value)
