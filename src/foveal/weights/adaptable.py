"""Where each linear layer of a checkpoint went, so that an adapter can follow it there."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from foveal.backends.backend import Backend, Update
from foveal.backends.ops import Matrix
from foveal.utils.arrays import Array, Floats
from foveal.weights.adapter import LayerShape, common_name


class Place(NamedTuple):
    """A rank has these rows and columns of a layer, from the output `first` of a matrix on."""

    name: str
    shape: LayerShape
    rows: Array
    columns: range
    first: int = 0


class AdaptableLayers:
    def __init__(self, ops: Backend) -> None:
        self._ops = ops
        self._matrices: list[tuple[Matrix, list[Place]]] = []

    def add(self, matrix: Matrix, places: Iterable[Place]) -> Matrix:
        """Returns the matrix that the model must use. Without columns, a place takes no update."""
        adaptable = self._ops.with_adapters(matrix)
        self._matrices.append((adaptable, [p._replace(name=common_name(p.name)) for p in places]))
        return adaptable

    def shapes(self, skipped: Iterable[str]) -> dict[str, LayerShape | None]:
        """`skipped` names the checkpoint's tensors that the model has no use for."""
        idle = dict.fromkeys(common_name(name.removesuffix(".weight")) for name in skipped)
        return idle | {place.name: place.shape for _, places in self._matrices for place in places}

    def set(self, adapter: int, values: Mapping[str, tuple[Floats, Floats]]) -> None:
        """With no values, the layers forget the adapter."""
        for matrix, places in self._matrices:
            updates = [
                Update(
                    values[name][0][:, columns.start : columns.stop], values[name][1][rows], first
                )
                for name, _, rows, columns, first in places
                if name in values and columns
            ]
            self._ops.set_adapter(matrix, adapter, updates)
