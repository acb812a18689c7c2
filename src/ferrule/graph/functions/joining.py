"""NumPy's functions that join tensors and take them apart."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from ferrule.core import dims
from ferrule.core.arguments import axis_of, integer
from ferrule.core.dims import Dim, Shape
from ferrule.core.dtypes import HostArray
from ferrule.core.errors import DataTypeError, one
from ferrule.core.limits import MOST_NODES
from ferrule.graph.operations import Context, operation
from ferrule.graph.setting_types import Axis, Length
from ferrule.graph.tensor import Tensor, along, apply, apply_many, lengths, tensors
from ferrule.ir import joining
from ferrule.ir.value import Value, equality
from ferrule.ir.views import assume_shape, require, reshape


def concatenate(parts: Sequence[Any], axis: int = 0) -> Tensor:
    """`parts` one after another along `axis`. Their other axes must agree, and their types promote."""
    return apply("concatenate", *_parts(parts), axis=integer("axis", axis))


def stack(parts: Sequence[Any], axis: int = 0) -> Tensor:
    """`parts`, which have one shape, along a new axis that is number `axis` of the result."""
    return apply("stack", *_parts(parts), axis=integer("axis", axis))


def split(x: Tensor, indices_or_sections: int | Sequence[Dim] | HostArray, axis: int = 0) -> list[Tensor]:
    """`x` cut along `axis` into a number of equal pieces, or else before each of a list of positions."""
    x, axis = along(x, integer("axis", axis))
    if isinstance(indices_or_sections, np.ndarray):
        indices_or_sections = indices_or_sections.tolist()
    if isinstance(indices_or_sections, Sequence):
        cuts = pairwise([None, *indices_or_sections, None])
        return [x[(*[slice(None)] * axis, slice(*cut))] for cut in cuts]
    count = integer("the number of sections", indices_or_sections, least=1, most=MOST_NODES)
    return list(apply_many("split", x, lengths=(x.shape[axis] // count,) * count, axis=axis))


def checked_sections(sections: int | Sequence[Dim]) -> int | Shape:
    if isinstance(sections, tuple | list):
        return lengths(sections)
    return integer("sections", sections, least=1, most=MOST_NODES)


def chunks(x: Tensor, sections: int | Sequence[Dim], axis: int) -> list[Tensor]:
    """What the layer `Split` gives."""
    x, axis = along(x, integer("axis", axis))
    sections, extent = checked_sections(sections), x.shape[axis]
    if isinstance(sections, int):
        cuts = [dims.minimum(number * dims.ceildiv(extent, sections), extent) for number in range(sections)]
        sections = tuple(stop - start for start, stop in pairwise([*cuts, extent]) if stop != start or extent == 0)
    return list(apply_many("split", x, lengths=sections, axis=axis))


def _parts(parts: Sequence[Any]) -> list[Tensor]:
    if not isinstance(parts, Sequence):
        raise DataTypeError(f"expected a list of tensors, but got {one(type(parts))}.")
    return tensors(*parts)


@operation("concatenate")
def _concatenate(context: Context, *parts: Value, axis: int) -> Value:
    return joining.concatenate(parts, axis_of(axis, parts[0].ndim))


@operation("stack")
def _stack(context: Context, *parts: Value, axis: int) -> Value:
    shape = parts[0].shape
    axis = axis_of(axis, len(shape) + 1)
    alike = (assume_shape(x, shape, f"cannot stack shapes {shape} and {x.shape}, which differ.") for x in parts)
    return joining.concatenate([reshape(x, (*shape[:axis], 1, *shape[axis:])) for x in alike], axis)


@operation("split")
def _split(context: Context, x: Value, *, lengths: tuple[Length, ...], axis: Axis) -> tuple[Value, ...]:
    message = f"cannot split axis {axis} of shape {x.shape} into lengths {lengths}, which must add up to all of it."
    return joining.sections(require(x, equality(sum(lengths), x.shape[axis], message)), axis, lengths)
