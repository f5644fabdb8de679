"""Recorded and deferred ops, and the thread pool under them."""

import os
import subprocess
import sys

import numpy as np
import pytest

from foveal.backends.backend import Input
from foveal.backends.native import NativeOps, open_device
from support.helpers import InMemory

WIDTH = 32


@pytest.fixture
def ops():
    return NativeOps(open_device(2), "bfloat16")


@pytest.fixture
def network(ops):
    values = np.random.default_rng(0).standard_normal((WIDTH, WIDTH), np.float32) / WIDTH
    weight = ops.load_matrix([InMemory(values)])

    def forward(ops, x, layers=3):
        for _ in range(layers):
            x = ops.linear(ops.linear(x, weight, "gelu"), weight, residual=x)
        return x

    return forward


def rows(count):
    return np.random.default_rng(count).standard_normal((count, WIDTH), np.float32)


def test_a_replay_follows_the_row_count_of_its_input(ops, network):
    replay = ops.record(lambda ops, x: [network(ops, x)], Input((50, WIDTH), np.float32))
    for count in (50, 1, 0, 17):
        expected = ops.to_numpy(network(ops, ops.tensor(rows(count))))
        np.testing.assert_array_equal(ops.to_numpy(replay(rows(count))[0]), expected)
    with pytest.raises(ValueError, match="broadcast"):
        replay(rows(51))


def test_a_recording_reuses_buffers_so_that_depth_costs_no_memory(ops, network):
    def memory(layers):
        spec = Input((500, WIDTH), np.float32)
        return ops.record(lambda ops, x: [network(ops, x, layers)], spec).memory_bytes

    assert memory(40) == memory(3)


def test_reading_a_value_while_recording_is_an_error(ops):
    with pytest.raises(RuntimeError, match="no values"):
        ops.record(lambda ops, x: ops.to_numpy(x), Input((1,)))
    with pytest.raises(TypeError, match="truth value"):
        ops.record(lambda ops, x: x or x, Input((1,)))


def test_a_job_pauses_inside_ops_and_other_work_does_not_disturb_it(ops, network):
    def tower(ops):
        x = network(ops, ops.tensor(rows(1000)))
        return ops.ragged_attention(x, x, x, [700, 300], head_dim=16, scale=0.25)

    expected = ops.to_numpy(tower(ops))
    job, spent = ops.defer(tower), []
    while not job.finished:
        spent.append(job.advance(1))
        ops.defer(lambda ops: network(ops, ops.tensor(-rows(1000)))).advance(1e9)
    np.testing.assert_array_equal(job.result(), expected)
    products, attention = 6 * 2 * 1000 * WIDTH**2, 4 * WIDTH * (700**2 + 300**2)
    storing = 256 * 2 * 1000 * WIDTH  # What moving the keys and values is taken to cost.
    assert sum(spent) == pytest.approx(products + attention + storing)
    assert max(spent) < attention / 10


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_computes_and_exits_without_the_pool_s_threads():
    script = """
import os, numpy as np
from foveal.backends.native import NativeOps, open_device
ops = NativeOps(open_device(3), "float32")
x, weight = ops.tensor(np.full((500, 4), 2, "f")), ops.tensor(np.ones(4, "f"))
child = os.fork()
print(ops.to_numpy(ops.rms_norm(x, weight, 0)).sum(), flush=True)
del ops
if child:
    assert os.wait()[1] == 0
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, timeout=60, check=True
    )
    assert done.stdout.replace(b"\n", b"") == b"2000.0" * 2


SHORT_OF_MEMORY = """
import resource, numpy as np
from foveal import ModelError
from foveal.backends.native import NativeOps, open_device
from foveal.backends.backend import Draw

ops = NativeOps(open_device(3), "float32")
logits = ops.tensor(np.zeros((4, 40_000_000), np.float32))
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (30 << 20), resource.RLIM_INFINITY))
try:
    open_device(500)
except ModelError as error:
    print(error)
try:
    ops.sample(logits, [Draw(temperature=1)] * 4)
except MemoryError:
    print("no scratch, and then", ops.sample(logits, [Draw()] * 4))
"""


@pytest.mark.skipif(sys.platform != "linux" or "ASAN_OPTIONS" in os.environ, reason="limits memory")
def test_too_little_memory_for_threads_or_their_scratch_is_an_error():
    printed = subprocess.check_output(
        [sys.executable, "-c", SHORT_OF_MEMORY], timeout=60, text=True
    )
    assert "500 threads cannot be started" in printed
    assert "no scratch, and then [0, 0, 0, 0]" in printed
