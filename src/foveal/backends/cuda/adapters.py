"""LoRA adapters on the GPU. Each loaded one has a slot, which is the same in all layers."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from foveal.backends.backend import Update
from foveal.backends.cuda.gpu import Gpu
from foveal.backends.cuda.kernels import lora
from foveal.backends.cuda.kernels.grouping import Groups, group
from foveal.backends.cuda.kernels.packed import aligned, aligned_size
from foveal.errors import ModelError
from foveal.utils.arrays import Array

SLOTS = 512
FREE = -2  # No row has this adapter.


class AdapterSlots:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._ids = torch.full([SLOTS], FREE, dtype=torch.int32, device=gpu.device)
        self._slots: dict[int, int] = {}
        self._layers = Counter[int]()  # How many layers each adapter changes.

    def group(self, ids: Tensor) -> Groups:
        return group(ids, self._ids)

    def take(self, adapter: int) -> int:
        if adapter not in self._slots:
            if len(self._slots) == SLOTS:
                raise ModelError(
                    f"a GPU holds {SLOTS} adapters. Lower max_cpu_loras or max_num_seqs"
                )
            self._slots[adapter] = slot = min({*range(SLOTS)} - {*self._slots.values()})
            self._ids[slot].fill_(adapter)
        self._layers[adapter] += 1
        return self._slots[adapter]

    def release(self, adapter: int) -> int:
        slot = self._slots[adapter]
        self._layers[adapter] -= 1
        if not self._layers[adapter]:
            del self._slots[adapter], self._layers[adapter]
            self._ids[slot].fill_(FREE)
        return slot


class LayerAdapters:
    """One layer's table for the kernels, and the tensors that it points at."""

    def __init__(self, gpu: Gpu, slots: AdapterSlots, outputs: int, dtype: torch.dtype) -> None:
        self._gpu, self._slots, self._outputs, self._dtype = gpu, slots, outputs, dtype
        self._table = torch.zeros(SLOTS, 3, dtype=torch.int64, device=gpu.device)
        self._held: dict[int, tuple[Tensor, Tensor]] = {}

    def __setitem__(self, adapter: int, updates: Sequence[Update]) -> None:
        if self._held.pop(adapter, None):
            self._table[self._slots.release(adapter)].zero_()
        if updates:
            a, b = self._fused(updates)
            entry = self._gpu.upload(table_entry(a, b))
            self._table[self._slots.take(adapter)].copy_(entry)
            self._held[adapter] = a, b

    def add_to(self, y: Tensor, x: Tensor, groups: Groups) -> None:
        lora.add_updates(y, aligned(x), self._table, groups, self._gpu.programs)

    def _fused(self, updates: Sequence[Update]) -> tuple[Tensor, Tensor]:
        """Makes one update of them all, whose B is block diagonal."""
        rank, inputs = sum(len(update.a) for update in updates), updates[0].a.shape[1]
        if rank > lora.MAX_RANK.value:
            raise ModelError(
                f"this adapter's ranks add up to {rank} in one fused layer, and on a GPU the limit "
                f"is {lora.MAX_RANK.value}. Merge it into the model, or set device='cpu'"
            )
        rank += -rank % lora.RANKS.value
        a = torch.zeros(rank, aligned_size(inputs), dtype=self._dtype, device=self._gpu.device)
        b, done = a.new_zeros(self._outputs, rank), 0
        for own_a, own_b, first in updates:
            ranks = slice(done, done := done + len(own_a))
            a[ranks, :inputs] = self._gpu.upload(own_a)
            b[first : first + len(own_b), ranks] = self._gpu.upload(own_b)
        return a, b


def table_entry(a: Tensor, b: Tensor) -> Array:
    return np.array([a.data_ptr(), b.data_ptr(), len(a)], np.int64)
