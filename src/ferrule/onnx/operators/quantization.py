"""Conversions between floats and codes with a scale and a zero point. Matrices of weights stay packed."""

import numpy as np
from onnx import TensorProto

from ferrule.core import dims
from ferrule.core.arguments import axis_of, integer
from ferrule.core.dtypes import DataType, HostArray, limits
from ferrule.core.errors import ShapeError, UnsupportedError
from ferrule.graph.functions import elementary
from ferrule.graph.functions.padding import pad
from ferrule.graph.functions.shaping import repeat
from ferrule.graph.parameters import Parameter
from ferrule.graph.tensor import Tensor, apply
from ferrule.ir.quantized import Parts
from ferrule.onnx.element_types import NARROW, data_type
from ferrule.onnx.operators.registry import Call, as_type, given, one_of, operator
from ferrule.onnx.operators.shaping import along, cut
from ferrule.quantization.array import WIDTHS, QuantizedArray, assemble, pack_codes


def spread(term: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or a zero point, which serves all of `x`, each position of `axis` or each block, shaped to broadcast."""
    if term.size == 1 and not block_size:
        return term.reshape(())
    axis = axis_of(axis, x.ndim)
    if not block_size:
        return along(apply("assume_shape", term, shape=x.shape[axis : axis + 1]), axis, x.ndim)
    blocks = dims.ceildiv(x.shape[axis], integer("block_size", block_size, least=1))
    term = apply("assume_shape", term, shape=(*x.shape[:axis], blocks, *x.shape[axis + 1 :]))
    return cut(repeat(term, block_size, axis), axis, slice(x.shape[axis]))


def to_codes(call: Call, scaled: Tensor, zero_point: Tensor | None, code: int) -> Tensor:
    """`scaled`, rounded to even, moved by `zero_point` and limited to the range of ONNX's type `code`."""
    dtype = NARROW.get(code, data_type(code))
    if not dtype.carrier.is_integer:
        raise UnsupportedError(f"codes of type {dtype} are not supported.")
    rounded = elementary.round(scaled if scaled.dtype.itemsize > 2 else scaled.astype(DataType.FLOAT32))
    moved = rounded if zero_point is None else rounded + zero_point
    return call.importer.typed(moved.clip(*limits(dtype)).astype(dtype.carrier), code)


@operator("QuantizeLinear")
@operator("QuantizeLinear", domain="com.microsoft")
def _quantize(
    call: Call,
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    """`saturate` concerns only 8-bit floats."""
    code = output_dtype or (TensorProto.UINT8 if zero_point is None else call.importer.code(zero_point))
    dtype = data_type(precision) if precision else scale.dtype
    scaled = as_type(x, dtype) / spread(as_type(scale, dtype), x, axis, block_size)
    return to_codes(call, scaled, None if zero_point is None else spread(zero_point, x, axis, block_size), code)


@operator("DynamicQuantizeLinear")
def _quantize_dynamically(call: Call, x: Tensor) -> list[Tensor]:
    values = x.detach() if isinstance(x.size, int) and x.size else pad(x.detach().flatten(), (0, 1))
    low, high = elementary.minimum(values.min(), 0), elementary.maximum(values.max(), 0)
    scale = elementary.where(low == high, 1, (high - low) / 255)
    zero_point = to_codes(call, -low / scale, None, TensorProto.UINT8)
    return [to_codes(call, x / scale, zero_point, TensorProto.UINT8), scale, zero_point]


@operator("DequantizeLinear")
@operator("DequantizeLinear", domain="com.microsoft")
def dequantize(
    call: Call,
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    dtype = data_type(output_dtype) if output_dtype else scale.dtype
    codes = x.astype(DataType.FLOAT32 if x.dtype.is_float else DataType.INT32)
    codes = codes if zero_point is None else codes - spread(zero_point, x, axis, block_size)
    y = as_type(codes.astype(DataType.FLOAT32) * spread(scale, x, axis, block_size), dtype)
    stored = all(call.importer.folder.value(t) is not None for t in given(scale, zero_point))
    learned = isinstance(scale, Parameter) and scale.trainable
    if not (isinstance(x, Parameter) and x.ndim == 2 and x.dtype.is_integer and stored) or learned:
        return y
    return call.importer.packed(x, _packed(call, x, scale, zero_point, axis, block_size), dtype)


def _packed(call: Call, x: Tensor, scale: Tensor, zero_point: Tensor | None, axis: int, block: int) -> QuantizedArray:
    """Groups run along the axis that has blocks, or else along the one that a scale serves whole."""
    transposed = axis_of(axis, 2) == (0 if block else 1) and (bool(block) or scale.size != 1)
    code_type = NARROW.get(call.importer.code(x), x.dtype)
    zero = -int(limits(code_type)[0])
    codes = call.array(x, "the codes").view(np.uint8)
    codes = (codes.T if transposed else codes) + np.uint8(zero)
    rows, length = codes.shape

    def of_groups(term: Tensor, what: str) -> HostArray:
        array = call.array(term, what)
        return np.ascontiguousarray(
            (array.T if transposed else array) if block else np.broadcast_to(array.reshape(-1, 1), (rows, 1))
        )

    points = None if zero_point is None else of_groups(zero_point, "the zero points")
    parts = Parts(pack_codes(codes, code_type.bits), of_groups(scale, "the scales"), points if np.any(points) else None)
    array = assemble((rows, length), code_type.bits, block or length, parts, zero=zero)
    return array.T if transposed else array


@operator("MatMulNBits", domain="com.microsoft")
def _matmul_n_bits(
    call: Call,
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Tensor:
    """`accuracy_level` only allows a lower precision, which an executable's `precision="int8"` asks for."""
    one_of("bits", bits, dict.fromkeys(WIDTHS))
    if groups is not None:
        raise UnsupportedError("the input g_idx, which reorders the groups, is not supported.")
    count = dims.ceildiv(K, integer("block_size", block_size, least=1))
    if scales.size != N * count or codes.size != N * count * block_size * bits // 8:
        raise ShapeError(f"codes {codes.shape} and scales {scales.shape} do not fit {N} rows of {count} blocks.")
    points = None if zero_points is None else call.array(zero_points, "the zero points").reshape(N, -1)
    if points is not None and points.dtype == np.uint8:
        fields = points[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & (2**bits - 1)
        points = np.ascontiguousarray(fields.reshape(N, -1)[:, :count])
    parts = Parts(
        call.array(codes, "the codes").reshape(N, -1), call.array(scales, "the scales").reshape(N, -1), points
    )
    array = assemble((N, K), bits, block_size, parts, zero=2 ** (bits - 1) if points is None else 0)
    return apply("fully_connected", x, call.importer.packed(codes, array, x.dtype), *given(bias))
