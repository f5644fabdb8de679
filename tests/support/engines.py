"""Engines that a test steps by hand, and the engine behind an `LLM`."""

import threading

from foveal.engine.engine import open_engines
from foveal.options import EngineOptions


def new_engine(folder, **options):
    return open_engines(EngineOptions.from_keywords(folder, **options))[0]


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


def settled(llm):
    """Its engine, once that has carried out every order so far."""
    done, loop = threading.Event(), llm._client.replicas.loops[0]
    loop.call(done.set)
    assert done.wait(60)
    return loop.engine
