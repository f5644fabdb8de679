"""One GPU. Everything that needs its driver, the kernels and NCCL aside, is asked for here."""

import gc
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from foveal.utils.arrays import Array

T = TypeVar("T")

PROGRAMS_PER_MULTIPROCESSOR = 4  # While some wait for memory, others work.


class Gpu:
    OutOfMemory = torch.OutOfMemoryError

    def __init__(self, index: int) -> None:
        self.device = use_device(index)
        properties = torch.cuda.get_device_properties(index)
        self.name: str = properties.name
        self.total_bytes: int = properties.total_memory
        self.programs: int = PROGRAMS_PER_MULTIPROCESSOR * properties.multi_processor_count

    def staged(self, values: Array) -> Tensor:
        """A copy in pinned memory, which PyTorch reuses only once the GPU has read it."""
        return torch.from_numpy(np.require(values, requirements=["C", "W"])).pin_memory()

    def upload(self, values: Array) -> Tensor:
        """It does not wait for the GPU."""
        return self.staged(values).to(self.device, non_blocking=True)

    def download(self, values: Tensor) -> Array:
        return values.cpu().numpy()

    def zeros(self, rows: int, width: int) -> Tensor:
        return torch.zeros(rows, width, dtype=torch.float32, device=self.device)

    def free_bytes(self) -> int:
        """Once this process has given back what it does not use."""
        gc.collect()
        torch.cuda.empty_cache()
        return int(torch.cuda.mem_get_info(self.device)[0])

    def peak_bytes(self, work: Callable[[], object]) -> int:
        """The most that PyTorch holds during `work`, beyond what it held before."""
        self.free_bytes()
        torch.cuda.reset_peak_memory_stats(self.device)
        before = torch.cuda.memory_reserved(self.device)
        work()
        torch.cuda.synchronize(self.device)
        return torch.cuda.max_memory_reserved(self.device) - before


class GraphPool:
    """Graphs that share their memory: replaying one overwrites the results of the others."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]

    def capture(self, work: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """A function that does the work again, and the tensors in which it leaves the results."""
        # Kernels compile, and cuBLAS and NCCL set up a stream, in ways that no graph can hold.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            work()
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as NCCL's watchdog, go on calling the driver meanwhile.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            results = work()
        return graph.replay, results


def use_device(index: int) -> torch.device:
    """Triton launches on the calling thread's current device. A new thread's is the first."""
    torch.cuda.set_device(index)
    return torch.device("cuda", index)
