"""The cores, memory and open files that this process may use, containers included."""

import contextlib
import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # From <malloc.h>.
LARGE_BLOCK = 1 << 20
FEW_CORES = 2
BINDING = "VLLM_CPU_OMP_THREADS_BIND"


def usable_cores(root: Path = Path("/")) -> int:
    """The processors in the affinity mask, or fewer if a cgroup quota would throttle them."""
    if hasattr(os, "sched_getaffinity"):
        cores = float(len(os.sched_getaffinity(0)))
    else:
        cores = os.cpu_count() or 1
    for group in _cgroups(root, "cpu"):
        limit = _words(group / "cpu.max") or (
            _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        )
        if len(limit) == 2 and limit[0].isdigit():
            cores = min(cores, int(limit[0]) / int(limit[1]))
    return max(1, math.floor(cores))


def physical_cores(root: Path = Path("/")) -> list[list[int]]:
    """The processors in the affinity mask, with the hyperthreads of one core together."""
    cores: dict[str, list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else ():
        siblings = _read(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings or str(cpu), []).append(cpu)
    return [*cores.values()]


def kernel_threads(root: Path = Path("/")) -> int:
    """One for each core, since two hyperthreads share its multipliers and its cache.

    A core or two cannot use up the memory's bandwidth, so there every hyperthread gets one.
    """
    usable, cores = usable_cores(root), len(physical_cores(root))
    return min(usable, cores) if cores > FEW_CORES else usable


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that can still be taken without swapping. The page cache counts as free."""
    available = _table(root / "proc/meminfo").get("MemAvailable:")
    free = total_memory(root) if available is None else available * 1024
    for group, limit in _memory_limits(root):
        usage = _table(group / "memory.stat")
        free = min(free, limit - usage.get("anon", usage.get("total_rss", 0)))
    return max(0, free)


def total_memory(root: Path = Path("/")) -> int:
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([installed, *(limit for _, limit in _memory_limits(root))])


def allow_many_files() -> None:
    """A connection is an open file, and a shell often allows only 1024, or 256 on macOS."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for most in (hard, 10_240):  # macOS states no hard limit, and may refuse more than this.
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))
            return


def return_large_blocks() -> None:
    """Makes glibc map each large block on its own, so that freeing it returns it to the system.

    By default its threshold rises to 32 MiB as blocks are freed. Decoded pixels then stay in the
    arena of whichever thread decoded them, and a pool of threads comes to hold gigabytes.
    """
    import ctypes

    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        mallopt(M_MMAP_THRESHOLD, LARGE_BLOCK)
        mallopt(M_TRIM_THRESHOLD, 4 * LARGE_BLOCK)


def _memory_limits(root: Path) -> Iterator[tuple[Path, int]]:
    for group in _cgroups(root, "memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            yield group, int(limit[0])


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, under version 1 and version 2."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for ancestor in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / ancestor


def _table(path: Path) -> dict[str, int]:
    rows = (line.split() for line in _read(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def _words(path: Path) -> list[str]:
    return _read(path).split()


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
