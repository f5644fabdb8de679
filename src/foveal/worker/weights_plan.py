"""What a checkpoint's weights will take of a rank's memory, before or after their download."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property, partial
from pathlib import Path
from typing import cast

from foveal.backends.backend import Backend, Part, loaded_bytes
from foveal.backends.quantized import QuantizedMatrix, QuantizedRows, QuantScheme
from foveal.host import SHARE_OF_FREE
from foveal.hub.download import Remote
from foveal.hub.settings import Settings
from foveal.options import EngineOptions
from foveal.utils import system
from foveal.weights.checkpoint import Checkpoint
from foveal.weights.dry_run import NoOps, dummy_checkpoint, find_roles
from foveal.weights.gguf.header import Header, read_remote_header
from foveal.weights.gguf.ollama import translated
from foveal.weights.gguf.pooled import ENCODERS
from foveal.weights.gguf.text_config import architecture_of
from foveal.weights.gguf.views import loadable
from foveal.weights.precision import NEVER_QUANTIZED, PrecisionPlan, Role
from foveal.weights.quant import least_bits, read_method
from foveal.weights.quant.in_flight import METHODS, Quantizer
from foveal.weights.source import Weights
from foveal.worker.devices import choose_device, gpu_bytes
from foveal.worker.memory import MemoryBudget, UnopenedGpuBudget


@dataclass
class Outline:
    """A checkpoint's tensors, as far as their sizes go."""

    checkpoint: Checkpoint
    not_held: Sequence[str]
    find_roles: Callable[
        [], Mapping[str, Role]
    ]  # A dry run, which only quantizing in flight needs.

    @classmethod
    def of_config(
        cls, config: Settings, build: Callable[[Weights], object], not_held: Sequence[str]
    ) -> "Outline":
        """Goes by the tensors that a config implies. The real ones take no less memory."""
        checkpoint, roles = dummy_checkpoint(build), partial(find_roles, build)
        if read_method(config):
            bits, tensors = least_bits(config), checkpoint.unused
            linear = (name for name, role in roles().items() if role not in NEVER_QUANTIZED)
            codes = {name: _Codes(name, tensors[name].shape, bits) for name in linear}
            checkpoint = Checkpoint(Path(), tensors | codes)
        return cls(checkpoint, not_held, roles)

    @classmethod
    def of_remote_gguf(cls, parts: Mapping[str, Remote], wants_head: bool) -> "Outline":
        headers = [read_remote_header(Path(name), *remote) for name, remote in parts.items()]
        known = [*translated(headers[0]), *headers[1:]] if headers and headers[0] else []
        return cls.of_gguf([*filter(None, known)], wants_head)

    @classmethod
    def of_gguf(cls, headers: Sequence[Header], wants_head: bool) -> "Outline":
        """The first header is the decoder's."""
        stored = (tensor for header in headers for tensor in header.tensors.values())
        flat = (t.reshaped(math.prod(t.shape[:-1]), t.shape[-1]) for t in stored)
        checkpoint = Checkpoint(Path(), tensors := {t.name: loadable(t) for t in flat})
        checkpoint.skip("per_layer_token_embd.*")
        if headers:
            own = headers[0].section(architecture_of(headers[0], ENCODERS))
            blocks = own.count("block_count")
            heads = range(blocks)[blocks - own.get("nextn_predict_layers", 0) :]
            for layer in heads[wants_head:]:
                checkpoint.skip(f"blk.{layer}.*")
            checkpoint.skip("*.nextn.embed_tokens.*")  # A draft head uses the model's two tables.
            checkpoint.skip("*.nextn.shared_head_head.*")
        # No model is built from a header, so each tensor counts as one that could be quantized.
        return cls(checkpoint, (), lambda: dict.fromkeys(tensors, Role.MLP))

    def parts(self, plan: PrecisionPlan) -> Iterator[Part]:
        if not plan.method:
            yield from self._held.values()
            return
        quantize = Quantizer(cast(Backend, NoOps()))
        for name, tensor in self.checkpoint.plain_tensors().items():
            if name in self._held and (role := self._roles.get(name)):
                method = plan[role].method
                yield quantize(name, tensor, method) if method else tensor

    def size(self, plan: PrecisionPlan) -> int:
        return sum(loaded_bytes(part, plan.precision) for part in self.parts(plan))

    def bytes_with(self, options: EngineOptions) -> int:
        """What one replica's weights take."""
        return self.size(self._plan(options))

    def require_memory(self, options: EngineOptions) -> None:
        if options.distributed_executor_backend == "ray":  # Its ranks may be on larger hosts.
            return
        on_gpu = choose_device(options) == "cuda"
        budget = UnopenedGpuBudget(options, gpu_bytes()) if on_gpu else MemoryBudget(options)
        plan, ranks = self._plan(options), options.tensor_parallel_size
        WeightsPlan(self.checkpoint, self.not_held, self.find_roles, plan, budget, ranks)
        budget.spend_on_asked_kv()

    def _plan(self, options: EngineOptions) -> PrecisionPlan:
        ops = cast(Backend, NoOps("float32" if options.dtype == "float32" else "bfloat16"))
        return PrecisionPlan.resolve(options, ops, self.checkpoint.is_quantized)

    @cached_property
    def _held(self) -> dict[str, Part]:
        tensors = self.checkpoint.unused.items()
        return {n: t for n, t in tensors if not any(fnmatchcase(n, g) for g in self.not_held)}

    @cached_property
    def _roles(self) -> Mapping[str, Role]:
        return self.find_roles()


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
        outline = Outline(checkpoint, not_held, find_roles)

        def size(plan: PrecisionPlan) -> int:
            return outline.size(plan) // ranks

        self._share, self.remedy = size(plan), "Use a smaller model"
        if self._share > budget.left:
            in_bf16 = replace(plan, precision="bfloat16")
            forms = {"dtype='bfloat16'": size(in_bf16)} | {
                f"quantization={each!r}": size(replace(in_bf16, method=each))
                for each in (() if checkpoint.is_quantized else METHODS)
            }
            smaller = {form: n for form, n in forms.items() if n < self._share}
            self.remedy = budget.advise(smaller) + self.remedy
        quantized = (part for part in outline.parts(plan) if isinstance(part, QuantizedMatrix))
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


def machine_bytes(options: EngineOptions) -> int:
    """The most that weights could take here, with nothing else running."""
    on_gpu = choose_device(options) == "cuda"
    total = gpu_bytes() * options.tensor_parallel_size if on_gpu else system.total_memory()
    return int(total * SHARE_OF_FREE)
