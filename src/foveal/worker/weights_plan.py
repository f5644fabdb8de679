"""What a checkpoint's weights will take of a rank's memory, before or after their download."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache, partial
from pathlib import Path
from typing import cast

from foveal.backends.backend import Backend, Part, loaded_bytes
from foveal.backends.quantized import QuantizedMatrix, QuantizedRows, QuantScheme
from foveal.hub.download import Remote
from foveal.hub.settings import Settings
from foveal.options import EngineOptions
from foveal.weights.checkpoint import Checkpoint
from foveal.weights.dry_run import NoOps, dummy_checkpoint, find_roles
from foveal.weights.gguf.header import read_remote_header
from foveal.weights.gguf.text_config import architecture_of
from foveal.weights.gguf.views import loadable
from foveal.weights.precision import NEVER_QUANTIZED, PrecisionPlan, Role
from foveal.weights.quant import least_bits, read_method
from foveal.weights.quant.in_flight import METHODS, Quantizer
from foveal.weights.source import Weights
from foveal.worker.devices import choose_device, gpu_bytes
from foveal.worker.memory import MemoryBudget, UnopenedGpuBudget


class WeightsPlan:
    """Takes a rank's even share of the weights from its budget, or says what would fit."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        not_held: Sequence[str],
        find_roles: Callable[[], Mapping[str, Role]],
        plan: PrecisionPlan,
        budget: MemoryBudget,
        ranks: int,
    ) -> None:
        """Finding the roles takes a dry run, which only quantizing in flight needs."""
        roles, quantize = cache(find_roles), Quantizer(cast(Backend, NoOps()))
        tensors = checkpoint.unused.items()
        held = {n: t for n, t in tensors if not any(fnmatchcase(n, glob) for glob in not_held)}

        def parts(plan: PrecisionPlan) -> Iterator[Part]:
            if not plan.method:
                yield from held.values()
                return
            for name, tensor in checkpoint.plain_tensors().items():
                if name in held and (role := roles().get(name)):
                    method = plan[role].method
                    yield quantize(name, tensor, method) if method else tensor

        def size(plan: PrecisionPlan) -> int:
            return sum(loaded_bytes(part, plan.precision) for part in parts(plan)) // ranks

        self._share, self.remedy = size(plan), "Use a smaller model"
        if self._share > budget.left:
            in_bf16 = replace(plan, precision="bfloat16")
            forms = {"dtype='bfloat16'": size(in_bf16)} | {
                f"quantization={each!r}": size(replace(in_bf16, method=each))
                for each in (() if checkpoint.is_quantized else METHODS)
            }
            smaller = {form: n for form, n in forms.items() if n < self._share}
            self.remedy = budget.advise(smaller) + self.remedy
        quantized = (part for part in parts(plan) if isinstance(part, QuantizedMatrix))
        self.quantized_weights = sum(math.prod(part.shape) for part in quantized)
        form = "their quantized form" if self.quantized_weights else plan.precision
        share = "a rank's share of " if ranks > 1 else ""
        self._purpose = f"{share}the model's {checkpoint.parameters:,} weights in {form}"
        self._budget = budget
        budget.spend(self._share, self._purpose, self.remedy)

    def settle(self, held_bytes: int) -> None:
        """A rank may turn out to hold more than an even share."""
        self._budget.spend(max(0, held_bytes - self._share), self._purpose, self.remedy)


class _Codes(QuantizedMatrix):
    """A quantized matrix of which only the size is known. Its scales are not counted."""

    def __init__(self, name: str, shape: tuple[int, ...], bits: int) -> None:
        self.name, self.shape, self.scheme = name, shape, QuantScheme(bits, ())

    def quantized_pieces(self) -> Iterator[QuantizedRows]:
        raise NotImplementedError


def require_memory_for_config(
    config: Settings,
    build: Callable[[Weights], object],
    not_held: Sequence[str],
    options: EngineOptions,
) -> None:
    """Goes by the tensors that a config implies. The real ones take no less memory."""
    checkpoint, roles = dummy_checkpoint(build), partial(find_roles, build)
    if read_method(config):
        bits, tensors = least_bits(config), checkpoint.unused
        linear = (name for name, role in roles().items() if role not in NEVER_QUANTIZED)
        codes = {name: _Codes(name, tensors[name].shape, bits) for name in linear}
        checkpoint = Checkpoint(Path(), tensors | codes)
    _require_memory(checkpoint, not_held, roles, options)


def require_memory_for_gguf(parts: Mapping[str, Remote], options: EngineOptions) -> None:
    """Goes by the headers of files on the hub."""
    headers = [read_remote_header(Path(name), *remote) for name, remote in parts.items()]
    stored = (tensor for header in headers if header for tensor in header.tensors.values())
    tensors = {t.name: loadable(t.reshaped(math.prod(t.shape[:-1]), t.shape[-1])) for t in stored}
    checkpoint = Checkpoint(Path(), tensors)
    checkpoint.skip("per_layer_token_embd.*")
    if headers and headers[0]:
        own = headers[0].section(architecture_of(headers[0]))
        blocks = own.count("block_count")
        heads = range(blocks)[blocks - own.get("nextn_predict_layers", 0) :]
        for layer in heads[options.speculation.wants_head :]:
            checkpoint.skip(f"blk.{layer}.*")
        checkpoint.skip("*.nextn.embed_tokens.*")  # A draft head uses the model's own two tables.
        checkpoint.skip("*.nextn.shared_head_head.*")
    # No model is built from a header, so each tensor counts as one that could be quantized.
    _require_memory(checkpoint, (), lambda: dict.fromkeys(tensors, Role.MLP), options)


def _require_memory(
    checkpoint: Checkpoint,
    not_held: Sequence[str],
    roles: Callable[[], Mapping[str, Role]],
    options: EngineOptions,
) -> None:
    if options.distributed_executor_backend == "ray":  # Its ranks may be on larger hosts.
        return
    on_gpu = choose_device(options) == "cuda"
    budget = UnopenedGpuBudget(options, gpu_bytes()) if on_gpu else MemoryBudget(options)
    ops = cast(Backend, NoOps("float32" if options.dtype == "float32" else "bfloat16"))
    plan = PrecisionPlan.resolve(options, ops, checkpoint.is_quantized)
    WeightsPlan(checkpoint, not_held, roles, plan, budget, options.tensor_parallel_size)
    budget.spend_on_asked_kv()
