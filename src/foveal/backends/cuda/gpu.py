"""One GPU. Every call to the CUDA driver is here, except kernel launches and NCCL's calls."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from foveal.utils.arrays import Array

T = TypeVar("T")

PROGRAMS_PER_MULTIPROCESSOR = 4  # Some programs compute while the others wait for memory.
FIRST_WITH_FP8 = (8, 9)


class Gpu:
    OutOfMemory = torch.OutOfMemoryError

    def __init__(self, index: int) -> None:
        self.device = use_device(index)
        properties = torch.cuda.get_device_properties(index)
        self.name: str = properties.name
        self.total_bytes: int = properties.total_memory
        self.has_fp8: bool = (properties.major, properties.minor) >= FIRST_WITH_FP8
        self.programs: int = PROGRAMS_PER_MULTIPROCESSOR * properties.multi_processor_count

    def staged(self, values: Array) -> Tensor:
        """Copies to pinned memory, which PyTorch reuses only once the GPU has read it."""
        return torch.from_numpy(np.require(values, requirements=["C", "W"])).pin_memory()

    def upload(self, values: Array) -> Tensor:
        """Starts a copy to the GPU, and returns without waiting for it."""
        return self.staged(values).to(self.device, non_blocking=True)

    def upload_floats(self, values: Array) -> Tensor:
        """NumPy has no bf16, so that comes as uint16."""
        if values.dtype == np.uint16:
            return self.upload(values.view(np.int16)).view(torch.bfloat16)
        return self.upload(values)

    def download(self, values: Tensor) -> Array:
        return values.cpu().numpy()

    def download_later(self, values: Tensor) -> Callable[[], Array]:
        """Starts a copy. The function waits for it, and not for any work that is launched later."""
        copy = values.to("cpu", non_blocking=True, copy=True)
        copied = torch.cuda.Event()  # type: ignore[no-untyped-call]
        copied.record()

        def wait() -> Array:
            copied.synchronize()
            return copy.numpy()

        return wait

    def zeros(self, rows: int, width: int) -> Tensor:
        return torch.zeros(rows, width, dtype=torch.float32, device=self.device)

    def fault(self) -> str | None:
        """After a fault, such as an illegal address, every call fails until the process ends."""
        try:
            torch.cuda.synchronize(self.device)
        except RuntimeError as error:
            cause, _, _ = str(error).partition("\n")
            return f"{self.name} has failed: {cause}"
        return None

    def free_bytes(self) -> int:
        """Measures the GPU's free memory, after releasing what PyTorch has cached."""
        gc.collect()
        torch.cuda.empty_cache()
        return int(torch.cuda.mem_get_info(self.device)[0])

    def peak_bytes(self, work: Callable[[], object]) -> int:
        """Runs `work`, and returns the most extra memory that PyTorch reserved meanwhile."""
        self.free_bytes()
        torch.cuda.reset_peak_memory_stats(self.device)
        before = torch.cuda.memory_reserved(self.device)
        work()
        torch.cuda.synchronize(self.device)
        return torch.cuda.max_memory_reserved(self.device) - before


class GraphPool:
    """CUDA graphs that share memory, so replaying one overwrites the results of the others."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]

    def capture(self, work: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """Returns a function that replays `work`, and the tensors that each replay fills."""
        # A warm-up run compiles kernels and sets up cuBLAS and NCCL, which capture cannot do.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            work()
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as NCCL's watchdog, go on calling the driver meanwhile.
        capturing = torch.cuda.graph(
            graph, self._pool, self._stream, capture_error_mode="thread_local"
        )
        with _no_collection(), capturing:
            results = work()
        return graph.replay, results


@contextmanager
def _no_collection() -> Iterator[None]:
    """The collector might free an older graph, and that call to the driver would end a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def use_device(index: int) -> torch.device:
    """Sets this thread's device. Triton launches on it, and a new thread starts on GPU 0."""
    torch.cuda.set_device(index)
    return torch.device("cuda", index)
