"""The model of the thread pool that predicts how busy many cores would be."""

import pytest

from benchmarks.many_cores import START_SECONDS, job_seconds, timed
from foveal.backends.native import NativeOps, open_device
from support.helpers import InMemory
from support.ops import normal


@pytest.mark.parametrize(
    ("tasks", "cores", "seconds"),
    [([1] * 64, 64, 1), ([1] * 65, 64, 2), ([3, 3, 1, 1], 2, 5), ([1, 1, 1, 1, 1, 9], 2, 11)],
)
def test_a_job_lasts_until_its_last_task_ends(tasks, cores, seconds):
    assert job_seconds(tasks, cores) == seconds + START_SECONDS


@pytest.mark.parametrize("rows", [1, 512])
def test_a_layer_has_a_task_for_nearly_each_of_64_threads(rows):
    ops = NativeOps(open_device(64), "bfloat16")
    matrix, x = ops.load_matrix([InMemory(normal(2560, 64))]), ops.tensor(normal(rows, 64))
    [tasks] = timed(ops.device, lambda: ops.linear(x, matrix)).jobs
    assert len(tasks) % 64 in (0, *range(56, 64)) and min(tasks) > 0
