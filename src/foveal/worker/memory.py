"""How memory is divided: the host's from shapes alone, and a GPU's after trial runs."""

import bisect
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from foveal.errors import InputError, ModelError
from foveal.host import AMPLE_SHARE, SHARE_OF_FREE
from foveal.options import EngineOptions
from foveal.parallel.placement import Placement
from foveal.scheduler.states import LEAST_SLOTS
from foveal.utils import checks, system
from foveal.worker.runner import Runner
from foveal.worker.tower import Outline, Tower

if TYPE_CHECKING:
    from foveal.backends.cuda.gpu import Gpu

logger = logging.getLogger("foveal")

GIB = 1 << 30
DEFAULT_KV_BYTES = 4 * GIB
DEFAULT_SHARE_OF_GPU = 0.92  # As in vLLM.
GPU_HEADROOM = GIB // 2  # For kernels that load later, even if the whole GPU was asked for.


class MediaNeeds(NamedTuple):
    items: Sequence[tuple[Outline, int]]  # Each costliest item's largest view, and its own bytes.
    item_cache_bytes: int
    embedding_cache_bytes: int


class MemoryBudget:
    """The host's memory that is left to plan with. It is read before the weights are loaded."""

    _more_kv = "raise kv_cache_memory_bytes"

    def __init__(
        self, options: EngineOptions, placement: Placement | None = None, owed: int = 0
    ) -> None:
        """`owed` is what the other models of the engine's process have planned and not yet used."""
        self._options = options
        ranks = options.tensor_parallel_size * options.data_parallel_size
        ranks = placement.neighbours if placement else ranks
        available = placement.host_info.available_memory if placement else system.available_memory()
        self._left = max(0, available - owed) // ranks
        self._origin = "are available" + (f" to each of {ranks} ranks" if ranks > 1 else "")
        if owed > 0:
            self._origin += (
                f", beside {_gib(owed)} that other models of this process have planned for their "
                "max_model_len"
            )
        if options.gpu_memory_utilization is not None:
            share = int(options.gpu_memory_utilization * system.total_memory()) // ranks
            if share < self._left:
                self._left, self._origin = share, "are left by gpu_memory_utilization"

    @property
    def left(self) -> int:
        return self._left

    def advise(self, sizes: Mapping[str, int]) -> str:
        """Says which of these ways to load the weights would fit."""
        fitting = [f"{way} ({_gib(size)})" for way, size in sizes.items() if size < self._left]
        if fitting:
            return f"They would fit with {' or '.join(fitting)}. "
        way = min(sizes, key=lambda way: sizes[way], default=None)
        return f"Even with {way} they need {_gib(sizes[way])}. " if way else ""

    def spend(self, size: int, purpose: str, remedy: str) -> None:
        if size > self._left:
            raise ModelError(
                f"not enough memory: {_gib(size)} are needed for {purpose}, "
                f"and {_gib(self._left)} {self._origin}. {remedy}"
            )
        self._left -= size

    def spend_if_ample(self, size: int, kv_bytes: int = 0) -> bool:
        """Spends on what only makes things faster, if that leaves plenty beside `kv_bytes`."""
        kept = kv_bytes and max(kv_bytes, asked_kv_bytes(self._options) or 0)
        is_ample = size < (self._left - kept) * AMPLE_SHARE
        self._left -= size * is_ample
        return is_ample

    @contextmanager
    def guard(self, purpose: str, remedy: str) -> Iterator[None]:
        """Explains an allocation that fails in spite of the plan."""
        yield

    def media_bytes(self, tower: Tower, media: MediaNeeds) -> tuple[int, int]:
        """What the costliest item takes while it is encoded, and what the caches take."""
        largest = max(tower.memory_bytes(view) + size for view, size in media.items)
        return largest, media.item_cache_bytes + media.embedding_cache_bytes

    def step_bytes(self, make_runner: Callable[[], Runner]) -> int:
        return make_runner().memory_bytes

    def recount(self) -> None:
        """Is called once the weights are loaded, and before anything is set aside."""

    def plan_states(self, slot_bytes: int, wanted: int) -> int:
        """Returns how many state slots there are. They leave half of the memory to the KV cache."""
        asked = asked_kv_bytes(self._options)
        room = self._left - asked if asked else self._left // 2
        slots = max(LEAST_SLOTS, min(wanted, room // slot_bytes))
        self.spend(slots * slot_bytes, "the recurrent layers' states", "Use a smaller model")
        return slots

    def spend_on_asked_kv(self) -> int:
        """Returns the size that was asked for the KV cache, or 0."""
        size = asked_kv_bytes(self._options) or 0
        self.spend(size, "the KV cache", "Lower kv_cache_memory_bytes")
        return size

    def plan_kv(self, kv_bytes: Callable[[int], int], max_length: int) -> tuple[int, int]:
        """Returns the cache's size and the context. `kv_bytes` tells what a context takes."""
        needed, size = kv_bytes(max_length), self.spend_on_asked_kv()
        # Some models claim a million tokens. Unless a size was asked for, they get what fits.
        unasked = self._options.max_model_len is None and not size
        size = size or self._usual_kv_bytes(needed)
        fits = bisect.bisect(range(1, max_length + 1), size, key=kv_bytes)
        if size < needed and not (fits and (unasked or self._options.max_model_len == "auto")):
            raise ModelError(
                f"not enough memory: a context of {max_length} tokens needs {_gib(needed)} of KV "
                f"cache, and there is {_gib(size)}, enough for {fits} tokens. Lower max_model_len, "
                f"set it to 'auto', or {self._more_kv}"
            )
        if size < needed and unasked:
            logger.warning(
                f"max_model_len is {fits}, since {max_length} tokens do not fit in memory"
            )
        return size, fits

    def _usual_kv_bytes(self, needed: int) -> int:
        """This is only a ceiling: the host's memory is committed as blocks are first used."""
        if self._options.gpu_memory_utilization is not None:
            return self._left
        return min(max(DEFAULT_KV_BYTES, needed), int(self._left * SHARE_OF_FREE))


class GpuBudget(MemoryBudget):
    """The KV cache gets all that is left of the GPU's share."""

    _more_kv = "raise gpu_memory_utilization or tensor_parallel_size"

    def __init__(self, options: EngineOptions, gpu: "Gpu") -> None:
        self._options, self._gpu = options, gpu
        free, share = gpu.free_bytes(), options.gpu_memory_utilization or DEFAULT_SHARE_OF_GPU
        self._kept_free = max(free - int(share * gpu.total_bytes), GPU_HEADROOM)
        self._origin = f"are left of the {gpu.name} at gpu_memory_utilization={share}"
        self.recount()

    def spend(self, size: int, purpose: str, remedy: str) -> None:
        super().spend(size, purpose, f"{remedy}; or {self._more_kv}")

    def spend_if_ample(self, size: int, kv_bytes: int = 0) -> bool:
        return False  # Only the CPU's kernels screen a head, or pause a view.

    @contextmanager
    def guard(self, purpose: str, remedy: str) -> Iterator[None]:
        try:
            yield
        except self._gpu.OutOfMemory as error:
            raise ModelError(
                f"the {self._gpu.name} ran out of memory for {purpose}. {remedy}; or raise "
                "tensor_parallel_size. nvidia-smi shows what else is using it"
            ) from error

    def media_bytes(self, tower: Tower, media: MediaNeeds) -> tuple[int, int]:
        views = [] if self._options.skip_mm_profiling else [view for view, _ in media.items]
        peaks = [self._gpu.peak_bytes(partial(tower.rehearse, view)) for view in views]
        # An item's views are still there while they are being put together.
        return max(peaks, default=0), 2 * media.embedding_cache_bytes

    def step_bytes(self, make_runner: Callable[[], Runner]) -> int:
        return self._gpu.peak_bytes(lambda: make_runner().rehearse())

    def recount(self) -> None:
        self._left = max(0, self._gpu.free_bytes() - self._kept_free)

    def _usual_kv_bytes(self, needed: int) -> int:
        return self._left


class UnopenedGpuBudget(GpuBudget):
    """The most that a GPU could give. To ask what is free, this process would have to open it."""

    def __init__(self, options: EngineOptions, total_bytes: int) -> None:
        share = options.gpu_memory_utilization or DEFAULT_SHARE_OF_GPU
        self._options, self._left = options, int(share * total_bytes)
        self._origin = f"are the GPU's share at gpu_memory_utilization={share}"


def asked_kv_bytes(options: EngineOptions) -> int | None:
    """The size that the user has chosen for the KV cache."""
    name = "VLLM_CPU_KVCACHE_SPACE"
    if options.kv_cache_memory_bytes or options.device == "cuda" or not (value := os.getenv(name)):
        return options.kv_cache_memory_bytes
    try:
        gibibytes = float(value)
    except ValueError:
        raise InputError(f"{name} must be a number of GiB, not {value!r}") from None
    return int(checks.number(name, gibibytes, low=0) * GIB)


def _gib(size: int) -> str:
    return f"{size / GIB:.3g} GiB" if size >= GIB // 1000 else f"{size:,} bytes"
