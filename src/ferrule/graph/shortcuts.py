"""The layers of shape and routing as methods of a graph, for programs that come from ML Compute."""

from collections.abc import Sequence
from typing import Any

from ferrule.core.arguments import integer
from ferrule.core.dims import Dim
from ferrule.core.errors import ArgumentError
from ferrule.graph.functions.joining import chunks, concatenate
from ferrule.graph.ledger import Ledger
from ferrule.graph.tensor import Tensor, apply, elementwise, tensors


class Shortcuts(Ledger):
    """Each method adds what the layer of the same name does, and takes its arguments in ML Compute's order."""

    def split(self, source: Tensor, sections: int | Sequence[Dim], axis: int = 0) -> list[Tensor]:
        """Pieces along `axis`: a number of them, or one for each of a list of lengths. See `layers.Split`."""
        return chunks(self._member(source), sections, axis)

    def concatenate(self, sources: Sequence[Tensor], axis: int = 0) -> Tensor:
        """`sources` one after another along `axis`."""
        return concatenate(self._members(sources), axis)

    def reshape(self, shape: Sequence[Dim], source: Tensor) -> Tensor:
        """`source.reshape(shape)`."""
        return self._member(source).reshape(shape)

    def transpose(self, axes: Sequence[int], source: Tensor) -> Tensor:
        """`source.transpose(axes)`."""
        return self._member(source).transpose(axes)

    def select(self, sources: Sequence[Tensor], condition: Tensor) -> Tensor:
        """The first of two `sources` where `condition` is true or not zero, and the second elsewhere."""
        if len(self._members(sources)) != 2:
            raise ArgumentError(f"select chooses between 2 sources, but got {len(sources)}.")
        return elementwise("where", condition, *sources)

    def gather(self, axis: int, source: Tensor, indices: Any) -> Tensor:
        """For axis 1, y[i, j] = source[i, indices[i, j]]. See `layers.Gather`."""
        return apply("gather", *tensors(self._member(source), indices), axis=integer("axis", axis))

    def scatter(self, axis: int, source: Tensor, indices: Any, copy_from: Any, reduction: str = "none") -> Tensor:
        """`copy_from`, but for axis 1 with y[i, indices[i, j]] = source[i, j]. See `layers.Scatter`."""
        sources = tensors(self._member(source), indices, copy_from)
        return apply("scatter", *sources, axis=integer("axis", axis), reduction=reduction)
