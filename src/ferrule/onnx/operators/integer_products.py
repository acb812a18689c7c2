"""Products of 8-bit codes, exact in int32.

They run as products of floats, whose schedules are the fast ones. float32 holds every integer up to 2^24, so each
sum is cut into parts that cannot pass that, and the parts are added as integers. A matrix of
weights stays in bytes, which the product unpacks as it reads them.
"""

from typing import Any

from ferrule.core import dims
from ferrule.core.dims import Dim
from ferrule.core.dtypes import DataType, limits
from ferrule.core.errors import DataTypeError
from ferrule.graph.functions import elementary
from ferrule.graph.functions.shaping import broadcast_to
from ferrule.graph.tensor import Tensor, apply
from ferrule.onnx.operators.convolution import convolve
from ferrule.onnx.operators.quantization import spread, to_codes
from ferrule.onnx.operators.registry import Call, fixed, operator
from ferrule.onnx.operators.shaping import along, cut

EXACT = 2**24
MOST_PARTS = 4096  # Of one sum. Each takes nodes of its own.
WIDEST_CODE = 255


def _centred(call: Call, x: Tensor, zero_point: Tensor | None, axis: int) -> tuple[Tensor, int]:
    """`x` less its zero point in float32, and a bound on the size of that."""
    if not (x.dtype.is_integer and x.dtype.itemsize == 1):
        raise DataTypeError(f"the codes must be int8 or uint8, but are {x.dtype}.")
    y, (low, high) = x.astype(DataType.FLOAT32), map(int, limits(x.dtype))
    known = call.importer.folder.constants.get(zero_point) if zero_point is not None else None
    if zero_point is None or (known is not None and not known.any()):
        return y, max(-low, high)
    return y - _per(zero_point, x, axis), high - low


def _per(term: Tensor, x: Tensor, axis: int) -> Tensor:
    """A scale or a zero point of `x`, which may also have its rank."""
    return term if term.ndim > 1 else spread(term, x, axis)


def _parts(length: Dim, most: int) -> list[slice] | None:
    """Equal parts of an axis, each of at most `most` positions; or None if there are no such."""
    if not isinstance(length, int) or most < 1 or length > most * MOST_PARTS:
        return None
    size = -(-length // max(-(-length // most), 1))
    return [slice(start, start + size) for start in range(0, max(length, 1), max(size, 1))]


def _total(terms: list[Tensor]) -> Tensor:
    first, *others = (term.astype(DataType.INT32) for term in terms)
    return sum(others, first)


@operator("MatMulInteger")
def multiply(call: Call, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    (left, left_bound), (right, right_bound) = _centred(call, a, a_zero, -2), _centred(call, b, b_zero, -1)
    packed = b.ndim == 2 and b.size != 0 and call.importer.folder.value(b) is not None
    # A packed product may sum unsigned codes first, and subtract their zero afterwards.
    most = EXACT // (left_bound * (WIDEST_CODE if packed else right_bound))
    parts, depth = _parts(a.shape[-1], most), max(b.ndim - 2, 0)
    if parts is None or a.shape[-1] != b.shape[depth]:
        return _total([left.astype(DataType.FLOAT64) @ right])
    if not packed:
        return _total([left[..., part] @ cut(right, depth, part) for part in parts])
    zero_points = broadcast_to(call.constant(0, b.dtype) if b_zero is None else b_zero, (1, b.shape[1]))
    return _total([left[..., part] @ apply("centred_codes", b[part].T, zero_points.T).T for part in parts])


@operator("ConvInteger")
def _convolve(
    call: Call,
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    **window: Any,
) -> Tensor:
    """A library may transform its operands, so results are rounded to the integers that they stand for."""
    (image, image_bound), (filters, filter_bound) = _centred(call, x, x_zero, 1), _centred(call, weight, weight_zero, 0)
    parts = _parts(
        weight.shape[1],
        EXACT // (image_bound * filter_bound * fixed(dims.product(weight.shape[2:]), "the kernel's size")),
    )
    if parts is not None and len(parts) == 1:
        pairs = [(image, filters)]
    elif parts is not None and x.shape[1] == weight.shape[1]:
        pairs = [(image[:, part], filters[:, part]) for part in parts]
    else:
        pairs = [(image.astype(DataType.FLOAT64), filters)]
    return _total([elementary.round(convolve(call, *pair, **window)) for pair in pairs])


@operator("QLinearMatMul")
def _quantized_matmul(
    call: Call,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    y = multiply(call, a, b, a_zero, b_zero)
    factor = _per(a_scale, a, -2).astype(DataType.FLOAT32) * _per(b_scale, b, -1) / _per(y_scale, y, -2)
    return to_codes(call, y * factor, _per(y_zero, y, -2), call.importer.code(y_zero))


@operator("QLinearConv")
def _quantized_convolve(
    call: Call,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None = None,
    **window: Any,
) -> Tensor:
    y = _convolve(call, x, weight, x_zero, weight_zero, **window)
    y = y if bias is None else y + along(bias, 1, y.ndim)
    factor = x_scale.reshape(()) * spread(weight_scale, y, 1) / y_scale.reshape(())
    return to_codes(call, y * factor, y_zero.reshape(()), call.importer.code(y_zero))
