"""Buckets, padding and the reuse of buffers."""

import numpy as np
import pytest
import torch

from foveal import LLM
from foveal.backends.backend import Input
from foveal.backends.cuda.graphs import buckets
from foveal.backends.cuda.ops import CudaOps
from foveal.worker.chunk import Chunk
from foveal.worker.worker import Worker
from support.engines import engine_of, kv_cache_of
from support.helpers import InMemory
from support.ops import indices

INPUTS = Input((20, 2), np.float32), Input((6,)), Input((60,), per_row=3), Input((4,), per_row=0)


def recorded(gpu, is_eager=False):
    """Gives what it was given, and notes the shapes whenever its Python runs."""
    calls = []

    def echo(ops, *tensors):
        calls.append([len(x) for x in tensors])
        return [x + 0 for x in tensors]

    return CudaOps(gpu, "float32", is_eager).record(echo, *INPUTS), calls


def inputs(*lengths):
    first = np.arange(1, 2 * lengths[0] + 1, dtype=np.float32).reshape(-1, 2)
    return first, *(indices(range(1, length + 1)) for length in lengths[1:])


def test_buckets_end_at_the_largest_step_and_waste_little():
    assert buckets(20) == [1, 2, 4, 8, 16, 20]
    sizes = np.array(buckets(8192))
    assert sizes[-1] == 512
    assert max((sizes[1:] / (sizes[:-1] + 1))[sizes[:-1] >= 32]) < 1.25


def test_a_step_is_padded_with_zeros_whatever_came_before(gpu):
    replay, calls = recorded(gpu)
    calls.clear()
    for lengths, padded in [
        ((20, 6, 60, 0), (20, 6, 60, 0)),
        ((3, 1, 12, 0), (4, 4, 12, 0)),
        ((1, 0, 2, 0), (1, 1, 3, 0)),
        ((9, 6, 1, 0), (16, 6, 48, 0)),
    ]:
        given = inputs(*lengths)
        for values, out, size in zip(given, replay(*given), padded, strict=True):
            zeros = np.zeros((size - len(values), *values.shape[1:]))
            np.testing.assert_array_equal(out.cpu(), np.concatenate([values, zeros]))
    assert not calls


def test_a_bucket_has_the_same_buffers_each_time(gpu):
    replay, _ = recorded(gpu)
    first, second = (replay(*inputs(rows, 1, 1, 0))[0].data_ptr() for rows in (5, 8))
    assert first == second


@pytest.mark.parametrize("lengths", [[2, 1, 7, 0], [2, 3, 1, 0], [2, 1, 1, 1]])
def test_a_step_that_fits_no_graph_runs_unpadded_and_leaves_nothing_behind(gpu, lengths):
    replay, calls = recorded(gpu)
    replay(*inputs(*lengths))
    assert calls[-1] == lengths
    assert [x.count_nonzero().item() for x in replay(*inputs(4, 0, 0, 0))] == [8, 0, 0, 0]


def test_enforce_eager_captures_nothing(gpu):
    replay, calls = recorded(gpu, is_eager=True)
    replay(*inputs(3, 1, 1, 0))
    assert calls == [[3, 1, 1, 0]]


def test_a_graph_sees_the_values_of_each_replay(gpu):
    ops = CudaOps(gpu, "float32")
    table = ops.load_matrix([InMemory(np.arange(12, dtype=np.float32).reshape(6, 2))])
    replay = ops.record(lambda ops, ids: [ops.embed(table, ids)], Input((2,)))
    assert [replay(indices([id_]))[0].tolist() for id_ in (5, 1)] == [[[10, 11]], [[2, 3]]]


def test_padded_rows_touch_no_live_keys(text_folder, stand_in):
    """Padding has token 0, position 0 and block 0, and here block 0 is another sequence's."""
    llm = LLM(
        text_folder,
        device="cuda",
        dtype="float16",
        max_num_batched_tokens=4,
        kv_cache_memory_bytes=1 << 20,
    )
    executor = engine_of(llm).executor
    cache = kv_cache_of(llm).normal_()
    before, replays = cache.clone(), stand_in and stand_in.replays
    executor.call_all(Worker.run, [Chunk([7], 16, [[3, 1]]), Chunk([8, 9], 2, [[2]])])
    changed = torch.nonzero((cache != before).flatten(3).any(3).flatten(0, 1).any(0))
    assert changed.flatten().tolist() == [16, 34, 35]
    assert not stand_in or stand_in.replays == replays + 1
