"""NumPy's functions that join tensors and take them apart."""

from collections.abc import Sequence
from typing import Any

from ferrule.core.arguments import axis_of, integer
from ferrule.core.errors import DataTypeError
from ferrule.graph.operations import Context, operation
from ferrule.graph.tensor import Tensor, apply, tensors
from ferrule.ir import joining
from ferrule.ir.value import Value
from ferrule.ir.views import assume_shape, reshape


def concatenate(parts: Sequence[Any], axis: int = 0) -> Tensor:
    """`parts` one after another along `axis`. Their other axes must agree, and their types promote."""
    return apply("concatenate", *_parts(parts), axis=integer("axis", axis))


def stack(parts: Sequence[Any], axis: int = 0) -> Tensor:
    """`parts`, which have one shape, along a new axis that is number `axis` of the result."""
    return apply("stack", *_parts(parts), axis=integer("axis", axis))


def _parts(parts: Sequence[Any]) -> list[Tensor]:
    if not isinstance(parts, Sequence):
        raise DataTypeError(f"expected a list of tensors, but got a {type(parts).__name__}.")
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
