"""Ranks that die or hang, and replicas that go on without them."""

import gc
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import openai
import pytest

from foveal import LLM, EngineError
from foveal.worker.worker import Worker
from support.engines import client_of, engine_of, new_engine, new_request
from support.helpers import answer, generate, greedy, token_ids
from support.servers import running_server, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it looks at processes in /proc")


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("foveal.parallel.executor.PATIENCE_TICKS", 8)


def pids(executor):
    return [link.process.pid for link in executor.links]


def is_gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


def children(pid):
    listed = (file.read_text().split() for file in Path(f"/proc/{pid}/task").glob("*/children"))
    return sorted(int(child) for own in listed for child in own)


@pytest.mark.parametrize(
    ("number", "cause"),
    [(signal.SIGKILL, r"rank 1 .* ended by signal 9"), (signal.SIGSTOP, "rank 1 has not answered")],
)
def test_a_lost_rank_fails_the_call_and_takes_the_others_along(
    text_folder, impatient, number, cause
):
    llm = LLM(text_folder, tensor_parallel_size=2)
    ranks = pids(engine_of(llm).executor)
    os.kill(ranks[1], number)
    for _ in range(2):
        with pytest.raises(EngineError, match=cause):
            generate(llm, "x")
    wait_until(lambda: all(map(is_gone, ranks)))


def test_a_rank_that_waits_for_ever_is_noticed(text_folder, impatient):
    engine = new_engine(text_folder, tensor_parallel_size=2)
    request = new_request(engine, "a", "x", greedy())
    request.sequences[0].tables = [[0]]
    with pytest.raises(EngineError, match="no progress"):  # The other never joins its collective.
        engine.executor.call(Worker.run, {0: ([request.chunk(request.sequences[0], 1, [])],)})


def test_an_interrupt_leaves_the_ranks_in_step(text_folder):
    llm = LLM(text_folder, tensor_parallel_size=2)
    expected, ranks = answer(generate(llm, "x")), pids(engine_of(llm).executor)
    os.kill(ranks[1], signal.SIGSTOP)  # So that the interrupt comes during a call.

    def interrupt():
        [loop] = client_of(llm).replicas.loops
        wait_until(lambda: loop.sequences and loop.engine.executor.is_calling)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job has none.
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        generate(llm, token_ids(99))
    signal.signal(signal.SIGINT, before)
    os.kill(ranks[1], signal.SIGCONT)
    assert answer(generate(llm, "x")) == expected


def test_ranks_have_their_threads_and_end_with_their_model(text_folder, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    llm = LLM(text_folder, tensor_parallel_size=2)
    ranks = pids(engine_of(llm).executor)
    # The pool's, and one for the pulse.
    assert [len(os.listdir(f"/proc/{pid}/task")) for pid in ranks] == [4, 4]
    del llm
    gc.collect()
    assert all(map(is_gone, ranks))


def test_nothing_outlives_a_parent_that_is_killed(text_folder):
    script = (
        f"import foveal; llm = foveal.LLM({str(text_folder)!r}, tensor_parallel_size=2); "
        "print(flush=True); llm.generate('x' * 50, foveal.SamplingParams(n=500, max_tokens=900))"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        ranks = children(parent.pid)
        maps = [line for pid in ranks for line in Path(f"/proc/{pid}/maps").read_text().split("\n")]
        parent.kill()
    shared = [line for line in maps if " rw-s " in line]
    assert len(ranks) == len(shared) == 2
    assert all("/memfd:" in line for line in shared)  # Which has no name to leave behind.
    wait_until(lambda: all(map(is_gone, ranks)))


def test_a_call_goes_on_when_a_replica_dies_under_it(text_folder, llm):
    prompts = [token_ids(20, seed) for seed in range(12)]
    expected = llm.generate(prompts, greedy(30, logprobs=2), use_tqdm=False)
    fleet = LLM(text_folder, data_parallel_size=2, max_num_seqs=2)
    first = client_of(fleet).replicas.loops[0].engine
    first.observer.step = lambda _: os.kill(pids(first.executor)[0], signal.SIGKILL)
    outputs = fleet.generate(prompts, greedy(30, logprobs=2), use_tqdm=False)
    assert first.executor.failure
    assert [*map(answer, outputs)] == [*map(answer, expected)]


def test_the_server_routes_by_load_and_cache_and_around_the_dead(text_folder):
    with running_server(text_folder, "-dp", 2, "-tp", 2) as server:

        def complete(prompt, **fields):
            fields = {"max_tokens": 1, "extra_body": {"ignore_eos": True}} | fields
            return server.client.completions.create(model="", prompt=prompt, **fields)

        def by_replica(name):
            return [server.metric(name, engine=str(number)) for number in range(2)]

        complete([token_ids(70, seed) for seed in range(2)], max_tokens=20)
        assert by_replica("prompt_tokens_total") == [70, 70]
        for seed in (0, 0, 0, 1, 1):
            assert complete(token_ids(70, seed)).usage.prompt_tokens_details.cached_tokens == 64

        ranks = children(server.process.pid)
        os.kill(ranks[0], signal.SIGKILL)
        wait_until(lambda: sum(by_replica("engine_up")) == 1)
        assert server.request("/health")[0] == 200
        for seed in range(4):
            complete(token_ids(70, seed))

        stream = complete("x", stream=True, n=60, max_tokens=1000)
        next(stream)
        os.kill(ranks[3], signal.SIGKILL)
        with pytest.raises(openai.APIError, match=r"rank \d .* ended by signal 9"):
            list(stream)
        assert server.request("/health")[0] == 503
        wait_until(lambda: all(map(is_gone, ranks)))
