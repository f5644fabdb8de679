"""Engines that a test steps by hand, and the engine behind an `LLM`."""

import threading
from dataclasses import replace

from foveal.backends.ops import BLOCK_TOKENS
from foveal.engine.startup import open_engines
from foveal.options import EngineOptions
from foveal.requests.observer import Observer
from foveal.scheduler.scheduler import Scheduler
from foveal.worker.model_spec import ModelSpec


def new_engine(folder, **options):
    return open_engines(ModelSpec.resolve(EngineOptions.from_keywords(folder, **options)))[0]


def new_request(engine, name, prompt, params, priority=0):
    builder = engine.builder
    prepared = builder.prompts.from_prompt(prompt)
    return builder.request(name, prepared, params, builder.arrival(params, priority))


def add(engine, *arguments):
    engine.submit(new_request(engine, *arguments))


def drain(engine):
    outputs = []
    while engine.busy:
        outputs += engine.step()
    return outputs


def client_of(llm):
    """The one place where tests look inside an `LLM`, an `AsyncLLM` or an `LLMEngine`."""
    return llm._client


def engine_of(llm):
    return client_of(llm).engines[0]


def model_of(llm):
    return engine_of(llm).executor.rank._model


def kv_cache_of(llm):
    return engine_of(llm).executor.rank._runner._caches[0]


def kv_blocks_of(llm):
    """The native KV cache's memory, by block."""
    return kv_cache_of(llm).blocks


def items_in_progress(engine):
    """The keys of the items that the dispatcher or the rank holds unfinished views of."""
    return {*engine._views._started, *engine.executor.rank._embeddings._views}


def settled(llm):
    """Its engine, once that has carried out every order so far."""
    done, loop = threading.Event(), client_of(llm).replicas.loops[0]
    loop.call(done.set)
    assert done.wait(60)
    return loop.engine


class Counts(Observer):
    steps = drafted = accepted = 0

    def step(self, tokens):
        self.steps += 1

    def draft(self, tokens, accepted):
        self.drafted += tokens
        self.accepted += accepted


def counting(llm):
    settled(llm).observer = counts = Counts()
    return llm, counts


def shrink(llm, blocks, **changes):
    """Gives it a scheduler with the KV cache for one sequence of this many blocks' tokens."""
    engine = settled(llm)
    capacity = replace(engine.scheduler.capacity, **changes)
    blocks = capacity.peak_blocks(blocks * BLOCK_TOKENS)
    engine.scheduler = Scheduler(replace(capacity, blocks=blocks))
    return engine.scheduler


def force_preemption(llm, blocks):
    """While two sequences run, every free block is taken away, until one of them yields."""
    scheduler, taken = shrink(llm, blocks), []

    def starve(*arguments, schedule=scheduler.schedule):
        if len(scheduler.running) > 1 and not scheduler.preemptions:
            taken.extend(scheduler.pool.allocate() for _ in range(scheduler.pool.free))
        else:
            while taken:
                scheduler.pool.release(taken.pop())
        return schedule(*arguments)

    scheduler.schedule = starve
    return scheduler


def count_screens(worker):
    """Runs on a rank, and tells how many of its heads have an 8-bit copy."""
    screens = getattr(worker._runner._screening, "_screens", {})
    return sum(screen is not None for screen in screens.values())
