"""NumPy's `pad`."""

from numbers import Integral, Real
from typing import Any, Literal

import numpy as np

from ferrule.core.arguments import dim
from ferrule.core.dtypes import Number
from ferrule.core.errors import ArgumentError, DataTypeError, ShapeError
from ferrule.graph.operations import Context, operation
from ferrule.graph.setting_types import Length
from ferrule.graph.tensor import Tensor, apply, tensor
from ferrule.ir import views
from ferrule.ir.joining import mirror
from ferrule.ir.value import Value

MODES = ("constant", "reflect", "symmetric")


def pad(x: Tensor, pad_width: Any, mode: str = "constant", *, constant_values: Number = 0) -> Tensor:
    """`x` lengthened by `pad_width`: one size, one (before, after) for all axes, or one such pair for each.

    "constant" fills with `constant_values`. "reflect" mirrors each end without repeating its last element and
    "symmetric" with it, by no more than the axis holds.
    """
    if mode not in MODES:
        raise ArgumentError(f"mode must be 'constant', 'reflect' or 'symmetric', but is {mode!r}.")
    value = fill_number("constant_values", constant_values)
    if value != 0 and mode != "constant":
        raise ArgumentError(f"constant_values has no effect with mode {mode!r}.")
    rank = tensor(x).ndim
    try:
        pairs = np.broadcast_to(np.array(pad_width, object), (rank, 2))
    except ValueError:
        raise ShapeError(
            f"pad_width is {pad_width}, but must be a size, (before, after), or a pair for each axis of {x.shape}."
        ) from None
    widths = tuple(tuple(dim("pad_width", size, least=0) for size in pair) for pair in pairs)
    return apply("pad", x, widths=widths, mode=mode, value=value)


def fill_number(name: str, value: object) -> Number:
    """`value` as a Python number, which may be infinite or NaN."""
    if not isinstance(value, Real | np.bool_):
        raise DataTypeError(f"{name} must be a number, but is {value!r}.")
    return int(value) if isinstance(value, Integral | np.bool_) else float(value)


@operation("pad")
def _pad(
    context: Context,
    x: Value,
    *,
    widths: tuple[tuple[Length, Length], ...],
    mode: Literal["constant", "reflect", "symmetric"],
    value: Number,
) -> Value:
    if mode == "constant":
        if not x.dtype.is_float and value % 1 != 0:
            raise DataTypeError(f"cannot pad {x.type} with {value}, which is not a whole number.")
        shape = tuple(before + extent + after for (before, after), extent in zip(widths, x.shape, strict=True))
        return views.pad(x, tuple(before for before, _ in widths), shape, value)
    for axis, (before, after) in reversed(list(enumerate(widths))):
        x = mirror(x, axis, before, after, repeat_edge=mode == "symmetric")
    return x
