"""The operations behind tensors' operators and methods, and behind a graph's own generators."""

from typing import Any

from ferrule.core import dims
from ferrule.core.dims import Dim, Shape
from ferrule.core.dtypes import DataType, Number
from ferrule.core.errors import ShapeError
from ferrule.graph.operations import Context, operation
from ferrule.graph.setting_types import Axes, Length
from ferrule.ir import elementwise as each
from ferrule.ir import random, reductions, views
from ferrule.ir.leaves import Iota, size_of
from ferrule.ir.matmul import matmul
from ferrule.ir.quantized import centred_codes
from ferrule.ir.value import OPERATORS, Value


@operation("elementwise")
def _elementwise(context: Context, *sources: Value, function: str, numbers: tuple[Number | Dim | None, ...]) -> Value:
    """`numbers` has an entry for each operand; None stands for the next source."""
    remaining = iter(sources)
    return OPERATORS[function](*(next(remaining) if number is None else number for number in numbers))


@operation("cast")
def _cast(context: Context, x: Value, *, dtype: str) -> Value:
    return each.cast(x, DataType(dtype))


@operation("detach")
def _detach(context: Context, x: Value) -> Value:
    return views.Detach()(x)


@operation("known_as")
def _known_as(context: Context, *sources: Value, present: tuple[bool, ...], **operator: Any) -> tuple[Value, ...]:
    """Its first sources, which an ONNX operator would compute from the `present` others. Only export heeds that."""
    return sources[: len(sources) - sum(present)]


@operation("centred_codes")
def _centred_codes(context: Context, codes: Value, zero_points: Value) -> Value:
    return centred_codes(codes, zero_points)


@operation("matmul")
def _matmul(context: Context, a: Value, b: Value) -> Value:
    return matmul(a, b)


@operation("reshape")
def _reshape(context: Context, x: Value, *, shape: Shape) -> Value:
    return views.reshape(x, views.filled_shape(x.shape, shape))


@operation("assume_shape")
def _assume_shape(context: Context, x: Value, *, shape: Shape) -> Value:
    return views.assume_shape(x, shape, f"expected shape {shape}, but got {x.shape}.")


@operation("transpose")
def _transpose(context: Context, x: Value, *, axes: tuple[int, ...]) -> Value:
    if sorted(axes) != list(range(x.ndim)):
        raise ShapeError(f"axes {axes} are not an order of the {x.ndim} axes of shape {x.shape}.")
    return views.transpose(x, axes)


@operation("reduce")
def _reduce(context: Context, x: Value, *, function: str, axes: Axes, keepdims: bool) -> Value:
    result = reductions.BY_NAME[function](x, axes)
    return result if keepdims else views.squeeze(result, axes)


@operation("variance")
def _variance(context: Context, x: Value, *, axes: Axes, ddof: int, root: bool, keepdims: bool) -> Value:
    wide = each.as_float(x)
    centred = wide - reductions.mean(wide, axes)
    result = reductions.total(centred * centred, axes) / dims.maximum(reductions.count(x, axes) - ddof, 0)
    result = each.norm_from_squares(result) if root else result
    result = each.cast(result, x.dtype) if x.dtype.is_float else result
    return result if keepdims else views.squeeze(result, axes)


@operation("size")
def _size(context: Context, *, size: Dim) -> Value:
    return size_of(size)


@operation("arange")
def _arange(context: Context, *, length: Length) -> Value:
    return Iota(length, DataType.INT64)()


@operation("random")
def _random(context: Context, *, distribution: str, shape: tuple[Length, ...]) -> Value:
    return {"uniform": random.uniform, "normal": random.normal}[distribution](context.random_key(), shape)
