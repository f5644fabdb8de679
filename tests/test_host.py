"""The engines of one process share its threads and its memory."""

import gc
import multiprocessing
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from foveal import LLM, ModelError
from foveal.host import HOST
from foveal.utils import system
from support.engines import settled
from support.helpers import answer, generate, greedy, slow, token_ids
from support.servers import wait_until

MEMORY = 256 << 20
SMALL = {"max_model_len": 256, "max_num_batched_tokens": 32, "max_num_seqs": 4}


@pytest.fixture
def little_memory(monkeypatch):
    monkeypatch.setattr(system, "available_memory", lambda: MEMORY)
    monkeypatch.setattr(system, "total_memory", lambda: MEMORY)


def cache_bytes(llm):
    """The most that its KV cache may come to take, as its scheduler has it at the next step."""
    generate(llm, "cat", greedy(1))
    engine = settled(llm)
    return engine.scheduler.pool.blocks * engine.claim.block_bytes


@pytest.mark.skipif(sys.platform != "linux", reason="counts the threads in /proc")
def test_a_second_model_starts_no_kernel_threads(text_folder, vision_folder):
    def started_by(folder):
        before = set(os.listdir("/proc/self/task"))
        return LLM(folder, num_threads=13), len(set(os.listdir("/proc/self/task")) - before)

    (_first, many), (_second, few) = started_by(text_folder), started_by(vision_folder)
    assert few < 12 <= many


def test_models_that_run_at_once_keep_their_bits(text_folder, family):
    llms = [
        LLM(text_folder, num_threads=3),
        LLM(text_folder, num_threads=3, quantization="w8a8"),
        LLM(family("qwen3-moe").folder, num_threads=3, quantization="w4a16"),
    ]

    def answers(llm):
        llm.reset_prefix_cache()
        prompts = [token_ids(150, seed) for seed in range(6)]
        return [*map(answer, llm.generate(prompts, greedy(30, logprobs=2), use_tqdm=False))]

    with ThreadPoolExecutor(len(llms)) as pool:
        assert [*pool.map(answers, llms)] == [*map(answers, llms)]


@pytest.mark.parametrize("options", [{}, {"gpu_memory_utilization": 0.9}])
def test_two_caches_share_the_memory_that_one_had(text_folder, little_memory, options):
    first = LLM(text_folder, **SMALL, **options)
    alone = cache_bytes(first)
    second = LLM(text_folder, **SMALL, **options)
    sizes = cache_bytes(first), cache_bytes(second)
    assert alone > 0.8 * MEMORY
    assert 0.8 * MEMORY < sum(sizes) < MEMORY
    assert min(sizes) > 0.4 * MEMORY
    del second
    gc.collect()
    assert cache_bytes(first) > 0.8 * MEMORY


@pytest.mark.parametrize("ranks", [1, slow(2)])
def test_a_size_that_was_asked_for_is_not_promised_twice(text_folder, little_memory, ranks):
    first = LLM(
        text_folder, **SMALL, kv_cache_memory_bytes=0.6 * MEMORY / ranks, tensor_parallel_size=ranks
    )
    asked = {**SMALL, "kv_cache_memory_bytes": 0.6 * MEMORY}
    with pytest.raises(ModelError, match=r"needed for the KV cache.*other models of this process"):
        LLM(text_folder, **asked)
    assert cache_bytes(LLM(text_folder, **SMALL)) < 0.4 * MEMORY < cache_bytes(first)
    del first
    assert cache_bytes(LLM(text_folder, **asked)) > 0.59 * MEMORY


def test_models_that_start_at_once_are_not_promised_the_same_memory(text_folder, little_memory):
    with ThreadPoolExecutor(2) as pool:
        starts = [
            pool.submit(LLM, text_folder, **SMALL, kv_cache_memory_bytes=0.6 * MEMORY)
            for _ in range(2)
        ]
    assert {type(start.exception()) for start in starts} == {type(None), ModelError}


def test_a_cache_keeps_what_it_has_filled_and_room_for_one_context(text_folder, monkeypatch):
    first, prompts = LLM(text_folder, **SMALL), [token_ids(200, seed) for seed in range(3)]
    expected = [*map(answer, first.generate(prompts, greedy(50), use_tqdm=False))]
    second, third = LLM(text_folder, **SMALL), LLM(text_folder, **SMALL)
    monkeypatch.setattr(system, "available_memory", lambda: 0)
    del third  # The memory is divided again, and now none is spare.
    gc.collect()
    assert generate(first, prompts[0]).num_cached_tokens == 192
    assert [*map(answer, second.generate(prompts, greedy(50), use_tqdm=False))] == expected
    assert settled(second).scheduler.pool.blocks == 256 // 16


@pytest.mark.slow
def test_a_forked_child_leaves_its_parent_s_ranks_alone(text_folder, cheap_models, monkeypatch):
    parent, params = LLM(text_folder, tensor_parallel_size=2), greedy(200, ignore_eos=True)
    for seed in range(2):
        generate(parent, token_ids(9, seed), params)
    wait_until(lambda: settled(parent).speculator.model.is_ready)
    monkeypatch.setattr(HOST, "spare_bytes", lambda: 0)  # A load takes back all that it can.
    child = multiprocessing.get_context("fork").Process(target=LLM, args=[text_folder])
    child.start()
    child.join(60)
    assert child.exitcode == 0 and settled(parent).speculator.model.is_ready
