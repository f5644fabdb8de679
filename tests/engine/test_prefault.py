"""KV blocks that are committed while the engine is idle."""

import asyncio

import pytest

from foveal import AsyncEngineArgs, AsyncLLMEngine
from foveal.backends.native.ops import NativeOps
from foveal.engine.prefault import MOST_BYTES, Prefaulter
from foveal.scheduler.block_pool import BlockPool
from support.helpers import answer, generate, greedy, token_ids
from support.servers import wait_until


@pytest.mark.parametrize(
    ("block_bytes", "spells", "expected"),
    [
        (1, [0], [[]]),
        (1, [3, 3, 0], [[3, 4, 5], [6, 7, 8], []]),
        (1, [4, 1, 2], [[4, 5, 6, 7], [], [8]]),  # None is committed twice.
        (1, [1, 5], [[1], [6, 7, 8, 9, 10]]),
        (1, [14, 2], [[14, 15], []]),  # The pool ends.
        (MOST_BYTES // 2, [5, 3], [[5, 6], [8, 9]]),
        (0, [5], [[5]]),
    ],
)
def test_a_rest_commits_as_many_fresh_blocks_as_the_work_before_it_took(
    block_bytes, spells, expected
):
    pool, rests = BlockPool(16), []
    headroom = Prefaulter(lambda block: rests[-1].append(block) or block_bytes)
    for blocks in spells:
        for _ in range(blocks):
            pool.allocate()
        rests.append([])
        while headroom.is_short(pool):
            headroom.extend()
    assert rests == expected


def test_an_idle_engine_commits_blocks_and_spoils_no_cached_one(text_folder, llm, monkeypatch):
    committed, commit = [], NativeOps.commit_kv_block

    def noted(ops, cache, block):
        committed.append(block)
        return commit(ops, cache, block)

    monkeypatch.setattr(NativeOps, "commit_kv_block", noted)
    engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(model=text_folder))
    prompt, params = token_ids(40), greedy(2, logprobs=2)

    async def run():
        return [output async for output in engine.generate(prompt, params)][-1]

    try:
        asyncio.run(run())
        wait_until(lambda: len(committed) == 3)
        assert committed == [3, 4, 5]
        again = asyncio.run(run())
    finally:
        engine.shutdown()
    assert again.num_cached_tokens == 32
    assert answer(again) == answer(generate(llm, prompt, params))
