"""sentence-transformers' Dense modules: linear layers that follow the pooling."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

from foveal.backends.ops import Matrix, Ops, Tensor
from foveal.errors import ModelError
from foveal.hub.layout import MODULE_CONFIG, MODULE_WEIGHTS
from foveal.hub.settings import Settings
from foveal.weights.checkpoint import Checkpoint
from foveal.weights.dry_run import dummy_checkpoint
from foveal.weights.precision import Role
from foveal.weights.source import Weights

ACTIVATIONS: dict[str, Callable[[Ops, Tensor], Tensor]] = {
    "Identity": lambda ops, x: x,
    "Tanh": lambda ops, x: ops.soft_cap(x, 1.0),
    "GELU": lambda ops, x: ops.elementwise(x, "gelu"),
    "ReLU": lambda ops, x: ops.elementwise(x, bounds=(0, float("inf"))),
}
ROUTES = ("module_input_name", "module_output_name")


class DenseConfig(NamedTuple):
    source: Path | str  # A folder of its own, or its name among the model's tensors.
    outputs: int
    has_bias: bool
    activation: str

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / MODULE_CONFIG
        config = Settings(Settings.read(path).values, f"{folder.name}/{path.name}")
        config.require("use_residual", False)
        for key in ROUTES:
            config.require(key, "sentence_embedding")
        config.require_only(
            ["in_features", "out_features", "bias", "activation_function", "use_residual", *ROUTES]
        )
        name = config.get("activation_function", "torch.nn.Tanh")
        if not name.startswith("torch.") or (kind := name.rpartition(".")[2]) not in ACTIVATIONS:
            raise ModelError(f"{config.origin}: the activation {name} is not supported")
        return cls(folder, config.width("out_features"), config.get("bias", True), kind)


@dataclass(frozen=True)
class Dense:
    matrix: Matrix
    activation: str = "Identity"

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ACTIVATIONS[self.activation](ops, ops.linear(x, self.matrix))


def load_dense(
    configs: Sequence[DenseConfig], weights: Weights, width: int, is_dummy: bool
) -> list[Dense]:
    """Like an output head, none is quantized or adapted."""
    layers, weights = [], replace(weights, adaptable=None)
    for config in configs:
        build = partial(_build, config, width)
        if isinstance(config.source, str):
            layers.append(build(weights / config.source))
        else:
            file = config.source / MODULE_WEIGHTS
            own = dummy_checkpoint(build) if is_dummy else Checkpoint.of_safetensors([file])
            layers.append(build(replace(weights, checkpoint=own)))
            own.require_all_used()
        width = config.outputs
    return layers


def _build(config: DenseConfig, width: int, weights: Weights) -> Dense:
    matrix = weights.linear("linear", config.outputs, width, config.has_bias, Role.HEAD)
    return Dense(matrix, config.activation)
