"""A mixture of experts: a router sends each token to a few of many gated MLPs."""

from typing import NamedTuple

import numpy as np

from foveal.backends.ops import Activation, Ops, Routing, Tensor
from foveal.errors import ModelError
from foveal.hub.settings import Settings
from foveal.utils.arrays import Floats
from foveal.weights.precision import Role
from foveal.weights.source import Weights


class ExpertsConfig(NamedTuple):
    experts: int
    inner: int
    routing: Routing
    activation: Activation

    @property
    def active_inner(self) -> int:
        return self.inner * self.routing.per_token

    @classmethod
    def read(
        cls, config: Settings, activation: Activation, renormalizes: bool = True
    ) -> "ExpertsConfig":
        """Families, and the versions of transformers that save them, spell these differently."""

        def key(*spellings: str) -> str:
            return next((each for each in spellings if config.values.get(each)), spellings[0])

        count = config.count(key("num_experts", "num_local_experts"))
        chosen = config.count(key("num_experts_per_tok", "top_k_experts"))
        if chosen > count:
            raise ModelError(f"{config.origin}: a token cannot have {chosen} of {count} experts")
        inner = config.width(key("moe_intermediate_size", "intermediate_size"))
        return cls(count, inner, Routing(chosen, renormalizes), activation)


class SparseMLP:
    def __init__(
        self,
        weights: Weights,
        width: int,
        config: ExpertsConfig,
        router: str = "gate",
        bias: bool = False,
        scales: Floats | None = None,
    ) -> None:
        """`scales` has a factor for each expert's output."""
        self.config, scope = config, weights / "experts"
        self.router = weights.linear(router, config.experts, width, bias, Role.ROUTER)
        scales = np.ones(config.experts, np.float32) if scales is None else scales
        self.experts = scope.experts(width, config.inner, bias, scales)

    def __call__(
        self, ops: Ops, x: Tensor, residual: Tensor | None = None, routed_by: Tensor | None = None
    ) -> Tensor:
        logits = ops.linear(x if routed_by is None else routed_by, self.router)
        return ops.experts(
            x, logits, self.experts, self.config.routing, self.config.activation, residual
        )
