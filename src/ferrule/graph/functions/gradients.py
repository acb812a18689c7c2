"""A gradient as a tensor of the graph."""

from collections.abc import Sequence
from typing import overload

from ferrule.core.errors import DataTypeError
from ferrule.graph.operations import Context, operation
from ferrule.graph.tensor import Tensor, apply_many
from ferrule.ir.autodiff import gradients_of_sum, or_zeros
from ferrule.ir.value import Value


@overload
def gradient(y: Tensor, wrt: Tensor) -> Tensor: ...
@overload
def gradient(y: Tensor, wrt: Sequence[Tensor]) -> list[Tensor]: ...
def gradient(y: Tensor, wrt: Tensor | Sequence[Tensor]) -> Tensor | list[Tensor]:
    """The gradient of the sum of `y` with respect to one tensor, or to each in a list.

    Each has the shape of its tensor. It is zero where `y` does not depend on the tensor, and can itself be
    differentiated.
    """
    if isinstance(wrt, Sequence):
        return list(apply_many("gradient", y, *wrt))
    return apply_many("gradient", y, wrt)[0]


@operation("gradient")
def _gradient(context: Context, y: Value, *sources: Value) -> tuple[Value, ...]:
    for value in (y, *sources):
        if not value.dtype.is_float:
            raise DataTypeError(f"only floats have gradients, but a tensor is {value.type}.")
    return tuple(map(or_zeros, gradients_of_sum(y, sources), sources))
