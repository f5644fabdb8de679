"""Chooses and opens the CPU or a GPU. PyTorch is imported only where it could find a GPU."""

import importlib.util
import logging
import os
from typing import TYPE_CHECKING, cast

from foveal.backends import open_backend
from foveal.backends.backend import Backend
from foveal.backends.ops import Precision
from foveal.errors import InputError
from foveal.options import EngineOptions
from foveal.parallel.launch import ray_cluster
from foveal.utils import system
from foveal.utils.extras import needs_extra

if TYPE_CHECKING:
    from foveal.backends.cuda.ops import CudaOps

logger = logging.getLogger("foveal")

OLDEST = (8, 0)  # Ampere, the first with bf16.


def choose_device(options: EngineOptions) -> str:
    """`auto` takes a GPU that can be used, and says why it passes one over."""
    if options.device == "cpu" or options.backend == "native":
        return "cpu"
    is_ray = options.distributed_executor_backend == "ray"
    if options.device == "auto" and not (ray_cluster().gpus() if is_ray else _may_have_gpu()):
        return "cpu"
    if obstacle := options.needs_cpu or (None if is_ray else _obstacle()):
        if options.device == "cuda":
            raise InputError(f"device='cuda' cannot be used: {obstacle}")
        logger.warning(f"running on the CPU: {obstacle}")
        return "cpu"
    where, gpus = ("Ray", ray_cluster().gpus()) if is_ray else ("this host", _gpu_count())
    if (ranks := options.tensor_parallel_size * options.data_parallel_size) > gpus:
        raise InputError(
            f"every rank needs a GPU: {ranks} in all, and {where} has {gpus}. "
            "Lower tensor_parallel_size or data_parallel_size, or set device='cpu'"
        )
    return "cuda"


def open_ops(options: EngineOptions) -> Backend:
    """Opens a back end on the CPU."""
    return open_backend(
        options.backend,
        _precision(options.dtype),
        thread_count(options),
        options.kv_cache_dtype == "int8",
    )


def open_gpu_ops(options: EngineOptions, index: int) -> "CudaOps":
    try:
        from foveal.backends.cuda.gpu import Gpu
        from foveal.backends.cuda.ops import CudaOps
    except ModuleNotFoundError as error:  # One of Ray's nodes may lack the extra.
        raise InputError(needs_extra("a GPU", "gpu")) from error
    precision = "bfloat16" if options.dtype == "auto" else options.dtype
    rounds_inputs = bool(options.quantize_activations)
    return CudaOps(Gpu(index), cast(Precision, precision), options.enforce_eager, rounds_inputs)


def may_overlap(options: EngineOptions) -> bool:
    """On a CPU the host's work and the model's need the same cores."""
    return options.device == "cuda" and options.async_scheduling


def _precision(dtype: str) -> Precision:
    if dtype == "float16":
        logger.warning("float16 runs as bfloat16 on a CPU")
    return "float32" if dtype == "float32" else "bfloat16"


def thread_count(options: EngineOptions) -> int:
    return requested_threads(options) or system.kernel_threads()


def requested_threads(options: EngineOptions) -> int | None:
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    from_environment = int(requested) if requested.isdecimal() else None
    return options.num_threads or from_environment or None


def _may_have_gpu() -> bool:
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not is_hidden and system.has_nvidia_driver()


def _obstacle() -> str | None:
    if not all(map(importlib.util.find_spec, ("torch", "triton"))):
        return needs_extra("a GPU", "gpu")
    import torch

    if torch.version.cuda is None:
        return f"this PyTorch ({torch.__version__}) was built without CUDA. Install a CUDA build"
    if not torch.cuda.is_available():
        return (
            "PyTorch finds no NVIDIA GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES, and that the "
            f"driver is new enough for CUDA {torch.version.cuda}"
        )
    if (capability := torch.cuda.get_device_capability(0)) < OLDEST:
        found, oldest = ("{}.{}".format(*each) for each in (capability, OLDEST))
        return f"the {torch.cuda.get_device_name(0)} has compute capability {found}, below {oldest}"
    return None


def gpu_bytes() -> int:
    import torch

    return int(torch.cuda.get_device_properties(0).total_memory)


def release_gpu_memory() -> None:
    """PyTorch keeps what it has freed, where no other program can use it."""
    import torch

    torch.cuda.empty_cache()


def _gpu_count() -> int:
    import torch

    return torch.cuda.device_count()
