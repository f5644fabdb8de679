"""What a checkpoint's weights will take of a rank's memory, before or after their download."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from foveal.backends.backend import Backend
from foveal.backends.ops import Precision
from foveal.backends.quantized import QuantizedMatrix, QuantizedRows, QuantScheme
from foveal.hub.download import Remote
from foveal.hub.settings import Settings
from foveal.options import EngineOptions
from foveal.weights.checkpoint import Checkpoint
from foveal.weights.dummy import dummy_checkpoint
from foveal.weights.gguf.header import read_remote_header
from foveal.weights.gguf.text_config import architecture_of
from foveal.weights.gguf.views import loadable
from foveal.weights.quant import least_bits, read_method
from foveal.weights.quant.in_flight import METHODS, Quantizer, linear_weights
from foveal.weights.quant.layers import Stored
from foveal.weights.source import Weights
from foveal.worker.memory import MemoryBudget


class WeightsPlan:
    """Takes a rank's even share of the weights from its budget, or says what would fit."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        not_held: Sequence[str],
        ops: Backend,
        budget: MemoryBudget,
        options: EngineOptions,
        ranks: int,
    ) -> None:
        # A quantized checkpoint has left its other layers in 16 bits on purpose.
        methods = () if checkpoint.is_quantized else METHODS
        shapes = {name: tensor.shape for name, tensor in checkpoint.plain_tensors().items()}
        method = options.quantization or ""
        self.quantizer = Quantizer(ops, shapes, method) if method in methods else None
        self.is_quantized = bool(self.quantizer or checkpoint.is_quantized)

        def size(precision: Precision, quantizer: Quantizer | None) -> int:
            return checkpoint.memory_bytes(precision, quantizer, not_held) // ranks

        self._share, self.remedy = size(ops.precision, self.quantizer), "Use a smaller model"
        if self._share > budget.left:
            forms = {"dtype='bfloat16'": size("bfloat16", self.quantizer)} | {
                f"quantization={each!r}": size("bfloat16", Quantizer(ops, shapes, each))
                for each in methods
            }
            smaller = {form: n for form, n in forms.items() if n < self._share}
            self.remedy = budget.advise(smaller) + self.remedy
        form = "their quantized form" if self.is_quantized else ops.precision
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


def checkpoint_of_config(config: Settings, build: Callable[[Weights], object]) -> Checkpoint:
    """The tensors that a config implies. The real ones take no less memory."""
    checkpoint = dummy_checkpoint(build)
    if not read_method(config):
        return checkpoint
    tensors: dict[str, Stored] = {**checkpoint.plain_tensors()}
    shapes, bits = {name: tensor.shape for name, tensor in tensors.items()}, least_bits(config)
    codes = {name: _Codes(name, shapes[name], bits) for name in linear_weights(shapes)}
    return Checkpoint(Path(), tensors | codes)


def checkpoint_of_gguf(parts: Mapping[str, Remote]) -> Checkpoint:
    """The tensors that will be held, from the headers of files on the hub."""
    headers = [read_remote_header(Path(name), *remote) for name, remote in parts.items()]
    stored = (tensor for header in headers if header for tensor in header.tensors.values())
    tensors = {t.name: loadable(t.reshaped(math.prod(t.shape[:-1]), t.shape[-1])) for t in stored}
    checkpoint = Checkpoint(Path(), tensors)
    checkpoint.skip("per_layer_token_embd.*")
    if headers and headers[0]:
        own = headers[0].section(architecture_of(headers[0]))
        blocks = own.count("block_count")
        for layer in range(blocks)[blocks - own.get("nextn_predict_layers", 0) :]:
            checkpoint.skip(f"blk.{layer}.*")
    return checkpoint
