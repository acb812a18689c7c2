"""Quantized weights, which stay packed. The codes are stored once, as the bytes that `MatMulNBits` takes."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ferrule.core import dims
from ferrule.core.dtypes import DataType, HostArray
from ferrule.ir.blocks import spread
from ferrule.ir.elementwise import cast
from ferrule.ir.function import Function
from ferrule.ir.indexing import Gather
from ferrule.ir.joining import section
from ferrule.ir.matmul import matmul, swap
from ferrule.ir.quantized import Dequantize, Packing, Parts
from ferrule.ir.quantized_product import QuantizedMatMul
from ferrule.ir.reductions import total
from ferrule.ir.value import TensorType, Value
from ferrule.ir.views import Slice, concrete, full, pad, reshape, squeeze
from ferrule.onnx.exporting.operators import Initializer, operator
from ferrule.onnx.exporting.translation import rule, translate
from ferrule.quantization.array import pack_codes

BLOCK_SIZES = (16, 32, 64, 128, 256)


def _is_blocked(packing: Packing) -> bool:
    """Whether `MatMulNBits` can read such codes."""
    return packing.group_size in BLOCK_SIZES and "table" not in packing.extras


def _is_linear(packing: Packing) -> bool:
    """Whether `DequantizeLinear` can read such codes, a byte each."""
    return packing.bits == 8 and "table" not in packing.extras


def _restored(x: Value, row: tuple[int, ...], dtype: DataType, change: Callable[[HostArray], HostArray]) -> Value:
    """`x`, an initializer or some rows of one, from an initializer whose rows are `change`d to the shape `row`."""
    op = x.op
    if isinstance(op, Gather):
        table, indices = x.operands
        return op(_restored(table, row, dtype, change), reshape(indices, (indices.size, *[1] * len(row))))
    if isinstance(op, Slice):
        return section(_restored(x.operands[0], row, dtype, change), 0, op.starts[0], op.shape[0], op.steps[0])
    assert isinstance(op, Initializer)
    shape = (*concrete(x.shape[:1]), *row)
    return replace(op, type=TensorType(shape, dtype), read=lambda: change(op.read()).reshape(shape))()


def _stored(packing: Packing, operands: Sequence[Value]) -> Parts[Value]:
    """The parts of a matrix, or some rows of each, from the form in which the file holds them."""
    parts = packing.parts(operands)
    if not _is_blocked(packing):
        width = packing.length if _is_linear(packing) else 4 * packing.words
        return parts._replace(codes=_restored(parts.codes, (width,), DataType.UINT8, lambda x: _as_bytes(x)[:, :width]))
    blocks = (packing.groups, packing.group_size * packing.bits // 8)
    return parts._replace(
        codes=_restored(parts.codes, blocks, DataType.UINT8, _as_bytes),
        scales=_restored(parts.scales, blocks[:1], DataType.FLOAT32, lambda x: x.astype(np.float32)),
    )


def _as_bytes(words: HostArray) -> HostArray:
    return words.view(np.uint8)


@rule(Dequantize)
def _dequantize(op: Dequantize, y: Value, *operands: Value) -> Value:
    packing, parts = op.packing, _stored(op.packing, operands)
    codes = reshape(parts.codes, (y.shape[0], dims.product(parts.codes.shape[1:])))
    if not _is_linear(packing) or (parts.zero_points and parts.zero_points.dtype.is_float):
        codes = pad(codes, (0, 0), (y.shape[0], 4 * packing.words))
        return op.decompose(*parts._replace(codes=codes).present().values())
    scales = cast(parts.scales, DataType.FLOAT32)
    points = full(scales.shape, packing.zero, DataType.INT32)
    points = cast(points + parts.zero_points if parts.zero_points else points, DataType.UINT8)
    codes = section(codes, 1, 0, packing.length)
    values = operator("DequantizeLinear", y.type, codes, scales, points, axis=1, block_size=packing.group_size)
    if parts.minima is None:
        return values
    return values + spread(cast(parts.minima, DataType.FLOAT32), y.shape, (1, packing.group_size))


@rule(QuantizedMatMul)
def packed_product(op: QuantizedMatMul, y: Value, x: Value, *operands: Value) -> Value:
    """`MatMulNBits` takes whole zero points. Any other offset of a group multiplies that group's sum of `x`."""
    packing = op.packing
    if not (op.transposed and _is_blocked(packing) and x.dtype is DataType.FLOAT32):
        weights = cast(Dequantize(packing)(*operands), x.dtype)
        return matmul(x, swap(weights) if op.transposed else weights)
    parts = _stored(packing, operands)
    middle, zero_points = 2 ** (packing.bits - 1), None
    offsets = [] if parts.minima is None else [cast(parts.minima, DataType.FLOAT32)]
    points = parts.zero_points
    if points and points.dtype is DataType.UINT8 and isinstance(points.op, Initializer) and not packing.zero:
        row = (-(-packing.groups * packing.bits // 8),)
        zero_points = _restored(points, row, DataType.UINT8, lambda z: pack_codes(z, packing.bits))
        assert isinstance(zero_points.op, Initializer)
        zero_points = replace(zero_points.op, name=f"{zero_points.op.name}.packed")()
    elif parts.zero_points:
        offsets.append(parts.scales * (middle - packing.zero - cast(parts.zero_points, DataType.FLOAT32)))
    elif packing.zero != middle:
        offsets.append(parts.scales * (middle - packing.zero))
    sizes = {"K": packing.length, "N": y.shape[-1], "bits": packing.bits, "block_size": packing.group_size}
    result = operator("MatMulNBits", y.type, x, parts.codes, parts.scales, zero_points, **sizes)
    if not offsets:
        return result
    whole = pad(x, (0,) * x.ndim, (*x.shape[:-1], packing.groups * packing.group_size))
    sums = squeeze(total(reshape(whole, (*x.shape[:-1], packing.groups, packing.group_size)), [x.ndim]), [x.ndim])
    return result + matmul(sums, swap(sum(offsets[1:], offsets[0])))


def with_parts_shared(function: Function) -> Function:
    """Store a part once if a frozen initializer equals it, as when an imported file has tied a quantized weight."""
    frozen = {x: x.op for x in function.values if isinstance(x.op, Initializer) and not x.op.trainable}
    types = [{op.type for op in frozen.values() if op.is_part is wanted} for wanted in (False, True)]
    first: dict[tuple[TensorType, bytes], Value] = {}
    merged: dict[Value, Value] = {}
    for x, op in sorted(frozen.items(), key=lambda item: len(item[1].name)):
        if all(op.type in kinds for kinds in types):
            same = first.setdefault((op.type, hashlib.sha256(op.read().tobytes()).digest()), x)
            if frozen[same].is_part is not op.is_part:
                merged[x] = same
    return translate(function, merged.get) if merged else function
