"""Collectives between GPUs. They are queued like kernels, so a CUDA graph can hold them."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, distributed

from foveal.backends.cuda.gpu import use_device


class Nccl:
    """A rank's process has only one group, so this class uses PyTorch's default group."""

    def __init__(self, store: Any, rank: int, size: int, gpu: int, is_local: bool) -> None:
        self.rank, self.size = rank, size
        if is_local:  # Left to itself, NCCL would listen on an outside interface.
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        distributed.init_process_group(
            "nccl", store=store, rank=rank, world_size=size, device_id=use_device(gpu)
        )

    def all_reduce(self, x: Tensor) -> None:
        distributed.all_reduce(x)

    def all_gather(self, x: Tensor, widths: Sequence[int], out: Tensor) -> None:
        own = torch.nn.functional.pad(x, (0, max(widths) - x.shape[1])).contiguous()
        parts = own.new_empty(self.size, *own.shape)
        distributed.all_gather(list(parts), own)
        cut = [part[:, :width] for part, width in zip(parts, widths, strict=True)]
        torch.cat(cut, dim=1, out=out)
