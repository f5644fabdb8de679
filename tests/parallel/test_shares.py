"""How heads, matrices, cores and sums are divided among ranks."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from foveal import InputError
from foveal.backends.native import NativeOps, memory, open_device
from foveal.backends.native.shared_memory import SharedMemoryGroup
from foveal.parallel.placement import BINDING, Hardware, divide_cores
from foveal.parallel.shares import feature_share, head_share
from foveal.weights.checkpoint import Checkpoint
from foveal.weights.cuts import cut_columns, cut_rows
from foveal.weights.quant.bitsandbytes.nf4 import NF4
from foveal.weights.quant.bitsandbytes.stored import gather_layers
from support.families.quantized import four_bit, int8

sizes = st.integers(1, 9)


@given(group=sizes, kv=sizes, ranks=st.integers(1, 40))
def test_each_query_head_is_on_one_rank_with_its_keys(group, kv, ranks):
    shares = [head_share(group * kv, kv, rank, ranks) for rank in range(ranks)]
    assert [head for s in shares if not s.is_spare for head in s.query] == [*range(group * kv)]
    for own in shares:
        each = len(own.query) // len(own.kv)
        assert [head // group for head in own.query] == [k for k in own.kv for _ in range(each)]


@given(count=st.integers(9, 5000), ranks=sizes)
def test_features_are_shared_nearly_evenly(count, ranks):
    shares = [feature_share(count, rank, ranks) for rank in range(ranks)]
    assert [feature for own in shares for feature in own] == [*range(count)]
    assert all(own and abs(len(own) - count / ranks) < 128 for own in shares)


@pytest.mark.parametrize("inputs", [107, 256])
@pytest.mark.parametrize("kind", ["plain", "in flight", "nested", "fp4 of 128", "int8"])
def test_a_cut_has_the_values_of_the_whole(tmp_path, monkeypatch, kind, inputs):
    monkeypatch.setattr("foveal.weights.safetensors_file.PIECE_BYTES", 3000)
    monkeypatch.setattr("foveal.weights.quant.bitsandbytes.stored.PIECE_BYTES", 3000)
    weight = torch.randn(150, inputs, generator=torch.Generator().manual_seed(0))
    formats = {
        "nested": four_bit(nested=True),
        "fp4 of 128": four_bit("fp4", blocksize=128),
        "int8": int8,
    }
    tensors = formats[kind](weight)[0] if kind in formats else {".weight": weight}
    save_file({f"a{end}": t for end, t in tensors.items()}, path := tmp_path / "model.safetensors")
    ops = NativeOps(open_device(1), "float32")
    whole = Checkpoint.of_safetensors([path], gather_layers).take("a.weight", (150, inputs))
    if kind == "in flight":
        whole = NF4("a.weight", whole, ops, lambda count: None)

    def values(part):
        units = ops.tensor(np.eye(part.shape[1], dtype=np.float32))
        return ops.to_numpy(ops.linear(units, ops.load_matrix([part]))).T

    expected = values(whole)
    for start, end in [(0, 1), (0, 64), (32, 96), (53, 107), (65, 100), (64, inputs)]:
        np.testing.assert_array_equal(
            values(cut_columns(whole, range(start, end))), expected[:, start:end]
        )
        end = min(end, 150)
        np.testing.assert_array_equal(
            values(cut_rows(whole, range(start, end))), expected[start:end]
        )


@pytest.mark.parametrize(("ranks", "rows", "width"), [(2, 1, 1), (5, 70, 33), (3, 7, 300_000)])
def test_the_board_adds_in_order_of_rank_and_gathers(ranks, rows, width):
    shared = memory.reserve(SharedMemoryGroup.size_in_bytes(ranks))
    parts = np.random.default_rng(0).standard_normal((ranks, rows, width + ranks), np.float32)
    widths = [width + rank for rank in range(ranks)]

    def take_part(rank):
        ops, board = NativeOps(open_device(2), "float32"), SharedMemoryGroup(shared, rank, ranks)
        for _ in range(3):
            total = ops.all_reduce(ops.tensor(parts[rank].copy()), board)
            joined = ops.all_gather(ops.tensor(parts[rank, :, : widths[rank]]), widths, board)
        return ops.to_numpy(total), ops.to_numpy(joined)

    with ThreadPoolExecutor(ranks) as pool:
        for total, joined in pool.map(take_part, range(ranks)):
            np.testing.assert_array_equal(total, sum(parts[1:], parts[0]))
            np.testing.assert_array_equal(
                joined, np.hstack([p[:, :w] for p, w in zip(parts, widths, strict=True)])
            )


@pytest.fixture
def two_sockets(tmp_path, monkeypatch):
    """Each has two cores of two threads, numbered as Linux does."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.delenv(BINDING, raising=False)
    for cpu in range(8):
        folder = tmp_path / f"sys/devices/system/cpu/cpu{cpu}"
        (folder / f"node{cpu % 2}").mkdir(parents=True)
        (folder / "topology").mkdir()
        (folder / "topology/thread_siblings_list").write_text(f"{cpu % 4},{cpu % 4 + 4}\n")
    return tmp_path


def test_ranks_get_whole_cores_of_one_node(two_sockets):
    assert divide_cores(2, None, two_sockets) == [
        Hardware(2, [0, 4, 2, 6]),
        Hardware(2, [1, 5, 3, 7]),
    ]
    assert [own.pinned for own in divide_cores(4, 1, two_sockets)] == [
        [0, 4],
        [2, 6],
        [1, 5],
        [3, 7],
    ]
    assert divide_cores(9, None, two_sockets) == [Hardware(1)] * 9
    assert divide_cores(2, 5, two_sockets) == [Hardware(5)] * 2


def test_vllm_s_binding_is_followed_or_refused(two_sockets, monkeypatch):
    monkeypatch.setenv(BINDING, "0-2|5,7")
    assert divide_cores(2, None) == [Hardware(3, [0, 1, 2]), Hardware(2, [5, 7])]
    for binding in ("0-2", "0|x", "0|8", "3-1|4"):
        monkeypatch.setenv(BINDING, binding)
        with pytest.raises(InputError, match=BINDING):
            divide_cores(2, None)
