"""Reading cgroup limits and the layout of cores."""

import os
import sys
from types import SimpleNamespace

import pytest

from foveal.backends.native import open_device
from foveal.host import Host
from foveal.utils import system


def machine(root, cgroup, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": cgroup}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    ("cgroup", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/a/b", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000"}, 2),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 8),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 8),
        (
            "1:cpu,cpuacct:/docker/x",
            {"cpu,cpuacct/cpu.cfs_quota_us": "300", "cpu,cpuacct/cpu.cfs_period_us": "100"},
            3,
        ),
    ],
)
def test_cores(tmp_path, monkeypatch, cgroup, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    assert system.usable_cores(machine(tmp_path, cgroup, files)) == cores


@pytest.mark.parametrize(
    ("cgroup", "files", "available"),
    [
        ("0::/", {"memory.max": "max"}, 1_024_000),
        ("0::/a", {"a/memory.max": "5000", "a/memory.stat": "anon 1000\nfile 3000"}, 4000),
        (
            "4:memory:/",
            {"memory/memory.limit_in_bytes": "90", "memory/memory.stat": "total_rss 9"},
            81,
        ),
    ],
)
def test_memory(tmp_path, monkeypatch, cgroup, files, available):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=1_024_000))
    assert system.available_memory(machine(tmp_path, cgroup, files)) == available


@pytest.mark.parametrize(("cores", "quota", "threads"), [(8, 99, 8), (8, 5, 5), (2, 99, 4)])
def test_hyperthreads_are_not_counted_as_cores(tmp_path, monkeypatch, cores, quota, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(2 * cores), raising=False)
    root = machine(tmp_path, "0::/", {"cpu.max": f"{quota} 1"})
    for cpu in range(2 * cores):
        (folder := root / f"sys/devices/system/cpu/cpu{cpu}/topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(f"{cpu % cores},{cpu % cores + cores}\n")
    assert system.physical_cores(root) == [[core, core + cores] for core in range(cores)]
    assert system.kernel_threads(root) == threads


@pytest.mark.skipif(system.usable_cores() < 2 or sys.platform != "linux", reason="needs affinities")
@pytest.mark.parametrize("binding", ["auto", "nobind"])
def test_a_worker_keeps_to_its_core_s_hyperthreads(monkeypatch, binding):
    first, second, *_ = allowed = sorted(os.sched_getaffinity(0))
    monkeypatch.setattr(system, "physical_cores", lambda: [[first, first], [second, second]])
    monkeypatch.setattr("foveal.backends.native.HOST", Host())  # It has no threads yet.
    monkeypatch.setenv(system.BINDING, binding)
    before = set(os.listdir("/proc/self/task"))
    _device = open_device(2)
    [worker] = set(os.listdir("/proc/self/task")) - before
    assert os.sched_getaffinity(int(worker)) == ({second} if binding == "auto" else set(allowed))
    assert os.sched_getaffinity(0) == set(allowed)
