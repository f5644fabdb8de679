"""All that Foveal knows of the operating system: cores, memory, files and processes.

The cores and the memory are those that this process may use, in a container too.
"""

import contextlib
import gc
import math
import mmap
import os
import resource
import signal
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # From <malloc.h>.
LARGE_BLOCK = 1 << 20
FEW_CORES = 2
CPUS = "sys/devices/system/cpu"
BINDING = "VLLM_CPU_OMP_THREADS_BIND"
NVIDIA_DRIVER_FILES = ("/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so.1")
# The exit statuses of a process that `end_after` has ended, and of one that ran out of memory.
TIMED_OUT, KILLED = -signal.SIGALRM, -signal.SIGKILL

_own_memory_limit: int | None = None


def usable_cores(root: Path = Path("/")) -> int:
    """The processors in the affinity mask, or fewer if a cgroup quota would throttle them."""
    cores = float(len(_processors()))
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
    for cpu in _processors():
        siblings = _read(root / f"{CPUS}/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings or str(cpu), []).append(cpu)
    return [*cores.values()]


def numa_nodes(root: Path = Path("/")) -> list[list[int]]:
    """The same processors by NUMA node, in which the hyperthreads of one core are adjacent."""
    nodes: dict[str, list[int]] = {}
    for core in physical_cores(root):
        links = (root / f"{CPUS}/cpu{core[0]}").glob("node*")
        nodes.setdefault(min((link.name for link in links), default=""), []).extend(core)
    return [*nodes.values()]


def kernel_threads(root: Path = Path("/")) -> int:
    """One for each core, since two hyperthreads share its multipliers and its cache.

    A core or two cannot use up the memory's bandwidth, so there every hyperthread gets one.
    """
    usable, cores = usable_cores(root), len(physical_cores(root))
    return min(usable, cores) if cores > FEW_CORES else usable


def pin(processors: Iterable[int]) -> None:
    """Keeps this process on those processors, where the system can."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, processors)


def has_nvidia_driver() -> bool:
    return any(map(os.path.exists, NVIDIA_DRIVER_FILES))


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that can still be taken without swapping. The page cache counts as free."""
    import psutil

    free = psutil.virtual_memory().available
    for group, limit in _memory_limits(root):
        usage = _table(group / "memory.stat")
        free = min(free, limit - usage.get("anon", usage.get("total_rss", 0)))
    if _own_memory_limit:
        free = min(free, _own_memory_limit - resident_memory())
    return max(0, free)


def total_memory(root: Path = Path("/")) -> int:
    import psutil

    total = min([psutil.virtual_memory().total, *(limit for _, limit in _memory_limits(root))])
    return min(total, _own_memory_limit or total)


def limit_memory(size: int | None) -> None:
    """Makes those two answer as if a container held this process alone, and had this limit."""
    global _own_memory_limit
    _own_memory_limit = size


def resident_memory(with_children: bool = False) -> int:
    import psutil

    own, size = psutil.Process(), 0
    for process in (own, *(own.children(recursive=True) if with_children else ())):
        with contextlib.suppress(psutil.Error):
            size += process.memory_info().rss
    return size


def map_pages(size: int, huge: bool) -> mmap.mmap:
    """Zeroed memory, which is committed as it is first touched."""
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if huge and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # The kernel may be built without huge pages.
            pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def shared_file(size: int) -> str | None:
    """A path at which other processes can map `size` zero bytes, if the system has such files.

    The file has no name of its own, so it is freed with its last process, however that ends.
    """
    if not hasattr(os, "memfd_create"):
        return None
    os.ftruncate(file := os.memfd_create("foveal-ranks"), size)
    return f"/proc/{os.getpid()}/fd/{file}"


def read_at(descriptor: int, size: int, offset: int) -> bytes:
    """Leaves the file's position alone, so that threads can share the descriptor."""
    return os.pread(descriptor, size, offset)


def child_options(descriptors: Sequence[int] = ()) -> dict[str, Any]:
    """Keywords for `Popen`. The child inherits these open files, and Ctrl-C does not reach it,
    since a parent that is draining still needs it."""
    return {"pass_fds": descriptors, "process_group": 0}


def allow_background_output() -> None:
    """Lets such a child write to the terminal."""
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)


def limit_process(memory_bytes: int, cpu_seconds: int | None = None) -> None:
    """For a process that handles untrusted input. If it crashes, it leaves no core file."""
    limits = {resource.RLIMIT_AS: memory_bytes, resource.RLIMIT_CPU: cpu_seconds}
    for kind, most in (limits | {resource.RLIMIT_CORE: 0}).items():
        if most is not None:
            with contextlib.suppress(ValueError, OSError):  # It is lower already, or on macOS.
                resource.setrlimit(kind, (most, most))


@contextlib.contextmanager
def end_after(seconds: int) -> Iterator[None]:
    """Ends this process if the block takes longer, even in a call into C."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)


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


def release_memory() -> None:
    """Frees what only cycles hold, and makes glibc return its small free blocks to the system."""
    import ctypes

    gc.collect()
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


def _processors() -> list[int]:
    has_mask = hasattr(os, "sched_getaffinity")
    return sorted(os.sched_getaffinity(0) if has_mask else range(os.cpu_count() or 1))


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
