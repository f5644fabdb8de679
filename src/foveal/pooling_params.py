"""What a request asks of a model that embeds or scores."""

import copy
from dataclasses import dataclass

from foveal.removed import refusing_parameters
from foveal.utils import checks


@dataclass(kw_only=True)
class PoolingParams:
    """vLLM's pooling parameters. None leaves each to the model."""

    dimensions: int | None = None  # An embedding is cut to this length before it is normalized.
    use_activation: bool | None = None  # Whether to normalize an embedding, or squash a score.

    def __post_init__(self) -> None:
        if self.dimensions is not None:
            self.dimensions = checks.integer("dimensions", self.dimensions, low=1)
        if self.use_activation is not None:
            self.use_activation = checks.boolean("use_activation", self.use_activation)

    def clone(self) -> "PoolingParams":
        return copy.copy(self)


PoolingParams.__init__ = refusing_parameters(PoolingParams.__init__)  # type: ignore[method-assign]
