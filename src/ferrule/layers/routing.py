"""Layers that choose elements by the values of another tensor."""

from collections.abc import Container
from enum import auto
from typing import Any

from ferrule.core.arguments import Choice, axis_of, integer
from ferrule.core.dims import Shape
from ferrule.core.dtypes import promote
from ferrule.core.errors import ShapeError
from ferrule.graph.layer import ALL_TYPES, Layer
from ferrule.graph.operations import Context, operation
from ferrule.graph.tensor import Tensor, apply, elementwise, tensors
from ferrule.ir import elementwise as each
from ferrule.ir import indexing
from ferrule.ir.elementwise import cast
from ferrule.ir.value import Requirement, Value
from ferrule.ir.views import Overlay, Slice, require


class Gather(Layer):
    """`gather(x, indices)`, as `torch.gather`: for axis 1, y[i, j] = x[i, indices[i, j]].

    `indices` has the rank of `x`, and gives the result its shape. An index outside the axis is an error.
    """

    _source_types = ALL_TYPES

    def __init__(self, axis: int, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self._settings = {"axis": integer("axis", axis)}

    def forward(self, x: Tensor, indices: Tensor) -> Tensor:
        return apply("gather", *tensors(x, indices), **self._settings)


class ScatterReduction(Choice):
    """What `Scatter` does with the element that is already there."""

    NONE = auto()
    SUM = auto()
    PRODUCT = auto()
    MAX = auto()
    MIN = auto()


COMBINED = {"product": each.multiply, "max": each.maximum, "min": each.minimum}


class Scatter(Layer):
    """`scatter(source, indices, copy_from)`: `copy_from`, but for axis 1 with y[i, indices[i, j]] = source[i, j].

    The last of equal indices wins, and only it gets a gradient. With `reduction="sum"` all of them are added to
    the copied value, and likewise with `"product"`, `"max"` and `"min"`. An index outside the axis is an error.
    """

    _source_types = ALL_TYPES

    def __init__(self, axis: int, reduction: ScatterReduction | str = "none", *, name: str | None = None) -> None:
        super().__init__(name=name)
        self._settings = {"axis": integer("axis", axis), "reduction": ScatterReduction(reduction)}

    def forward(self, source: Tensor, indices: Tensor, copy_from: Tensor) -> Tensor:
        return apply("scatter", *tensors(source, indices, copy_from), **self._settings)


class Selection(Layer):
    """`selection(condition, x, y)`: `x` where `condition` is true or not zero, and `y` elsewhere. All broadcast."""

    _source_types = ALL_TYPES

    def forward(self, condition: Any, x: Any, y: Any) -> Tensor:
        return elementwise("where", condition, x, y)


def _corner(x: Value, role: str, indices: Shape, whole: Container[int]) -> Value:
    """The part of `x` that `indices` reach, and all of the axes in `whole`."""
    if x.ndim != len(indices):
        raise ShapeError(f"the indices have shape {indices}, but must have as many axes as the {role} {x.shape}.")
    shape = tuple(x.shape[axis] if axis in whole else length for axis, length in enumerate(indices))
    message = f"the indices have shape {indices}, but can be at most {x.shape}, like the {role}"
    message += ", on the axes that they do not index." if whole else "."
    x = require(x, [Requirement(have - want, message) for have, want in zip(x.shape, shape, strict=True)])
    return x if shape == x.shape else Slice((0,) * x.ndim, (1,) * x.ndim, shape)(x)


@operation("gather")
def _gather(context: Context, x: Value, indices: Value, *, axis: int) -> Value:
    axis = axis_of(axis, x.ndim)
    return indexing.Gather(axis)(_corner(x, "input", indices.shape, [axis]), indexing.checked(indices, x.shape[axis]))


@operation("scatter")
def _scatter(context: Context, source: Value, indices: Value, copied: Value, *, axis: int, reduction: str) -> Value:
    axis, dtype = axis_of(axis, copied.ndim), promote(source.dtype, copied.dtype)
    copied = cast(copied, dtype)
    written = indexing.scatter_into(
        _corner(copied, "copied tensor", indices.shape, [axis]),
        indexing.checked(indices, copied.shape[axis]),
        _corner(cast(source, dtype), "source", indices.shape, []),
        axis,
        overwrite=ScatterReduction(reduction) is ScatterReduction.NONE,
        combine=COMBINED.get(reduction, each.add),
    )
    return (
        written if written.shape == copied.shape else Overlay((0,) * copied.ndim, (1,) * copied.ndim)(copied, written)
    )
