"""Feed-forward layers."""

from collections.abc import Sequence

from foveal.backends.ops import Activation, Ops, Tensor
from foveal.errors import ModelError
from foveal.hub.settings import Settings
from foveal.weights.source import Weights

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
}
FUSED = ("gate_up_proj", "down_proj")


def read_activation(config: Settings, key: str, default: str = "") -> Activation:
    name = config.get(key, default)
    if name not in ACTIVATIONS:
        raise ModelError(f"{config.origin}: {key}={name!r} is not supported")
    return ACTIVATIONS[name]


class MLP:
    def __init__(
        self,
        weights: Weights,
        width: int,
        inner: int,
        activation: Activation,
        outputs: int | None = None,
        names: tuple[str, str] = ("fc1", "fc2"),
        bias: bool = True,
    ) -> None:
        self.fc1, self.fc2 = weights.feed_forward(
            names[:1], names[1], width, inner, outputs or width, bias
        )
        self.activation = activation

    def __call__(self, ops: Ops, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return ops.linear(ops.linear(x, self.fc1, self.activation), self.fc2, residual=residual)


class GatedMLP(MLP):
    def __init__(
        self,
        weights: Weights,
        width: int,
        inner: int,
        activation: Activation,
        bias: bool,
        names: Sequence[str] = ("gate_proj", "up_proj", "down_proj"),
    ) -> None:
        """With only two names, the first is a layer that has the gate's rows and then the rest."""
        *ups, down = names
        self.fc1, self.fc2 = weights.feed_forward(
            ups, down, width, inner, width, bias, is_fused=len(ups) == 1
        )
        self.activation = activation
