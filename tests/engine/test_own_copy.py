"""When a model makes its 4-bit copy, and when it gives the memory back."""

import gc
import threading
import weakref

import pytest

from foveal import LLM, SamplingParams
from foveal.engine.speculation import own_copy
from foveal.host import HOST
from foveal.utils import system
from foveal.worker import worker
from support import checkpoints
from support.engines import add, drain, new_engine, settled
from support.helpers import answer, generate, slow, token_ids
from support.servers import wait_until

PARAMS = SamplingParams(seed=0, max_tokens=200, ignore_eos=True, logprobs=1)


@pytest.fixture
def copies(monkeypatch):
    """The decoders that have been copied, for as long as they live."""
    made = weakref.WeakSet()

    def copy_model(*arguments, copy=worker.copy_model):
        made.add((model := copy(*arguments)).decoder)
        return model

    monkeypatch.setattr(worker, "copy_model", copy_model)
    return made


def ask(engine, *seeds):
    for seed in seeds:
        add(engine, str(seed), {"prompt_token_ids": token_ids(9, seed)}, PARAMS)
        drain(engine)


def idle(engine):
    while engine.has_chores:
        engine.step()


def test_one_long_answer_makes_no_copy_and_two_do(text_folder, copies, monkeypatch):
    monkeypatch.setattr(own_copy, "LEAST_STEPS", 50)
    ask(engine := new_engine(text_folder), 0)
    idle(engine)
    assert not copies
    ask(engine, 1)
    assert not copies
    idle(engine)
    assert len(copies) == 1 and engine.speculator.model.is_ready


def test_short_answers_make_none(text_folder, copies):
    engine = new_engine(text_folder)
    for name in "abcde":
        add(engine, name, name, SamplingParams(max_tokens=9))
        drain(engine)
        idle(engine)
    assert not copies


def test_an_engine_that_is_never_idle_makes_it_between_steps(text_folder, copies, monkeypatch):
    monkeypatch.setattr(own_copy, "BUSY_SHARE", 1e9)
    ask(new := new_engine(text_folder), 0, 1, 2)
    assert len(copies) == 1 and new.speculator.model.is_ready


def test_it_needs_ample_memory_and_goes_when_memory_is_short(text_folder, copies, monkeypatch):
    engine = new_engine(text_folder)
    for available, count in ((0, 0), (1 << 34, 1), (0, 0), (1 << 34, 1)):
        monkeypatch.setattr(system, "available_memory", lambda available=available: available)
        ask(engine, 0, 1)
        engine.reset_prefix_cache()
        idle(engine)
        assert len(copies) == count


@pytest.mark.parametrize("pieces", [3, 10_000])
def test_it_goes_whole_or_half_made_only_if_another_model_needs_the_memory(
    text_folder, copies, pieces, monkeypatch
):
    ask(engine := new_engine(text_folder), 0, 1)
    threads = set(threading.enumerate())
    for _ in range(pieces):
        engine.speculator.model.do_chore()
    new_engine(text_folder)
    gc.collect()
    assert copies or engine.speculator.model.has_chores
    monkeypatch.setattr(HOST, "spare_bytes", lambda: 0)
    new_engine(text_folder)
    gc.collect()
    assert not (
        copies or engine.speculator.model.has_chores or set(threading.enumerate()) - threads
    )
    ask(engine, 2)


def test_a_model_whose_files_are_gone_runs_as_before(text_folder, tmp_path, caplog):
    engine = new_engine(checkpoints.copy_with(text_folder, tmp_path))
    (tmp_path / "model.safetensors").unlink()
    ask(engine, 0, 1)
    idle(engine)
    ask(engine, 2, 3)
    assert caplog.text.count("cannot draft for itself") == 1
    assert not engine.speculator.model.has_chores


@pytest.mark.parametrize("ranks", [1, slow(2)])
def test_an_answer_is_the_same_before_and_after(text_folder, cheap_models, ranks):
    llm = LLM(text_folder, tensor_parallel_size=ranks, enable_prefix_caching=False)
    before = [answer(generate(llm, token_ids(9, seed), PARAMS)) for seed in range(2)]
    wait_until(lambda: settled(llm).speculator.model.is_ready)
    assert [answer(generate(llm, token_ids(9, seed), PARAMS)) for seed in range(2)] == before
