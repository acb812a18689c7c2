"""Matrix products and convolutions, which take the bias that follows them."""

from collections.abc import Container

from ferrule.core import dims
from ferrule.core.dtypes import DataType
from ferrule.ir import elementwise as each
from ferrule.ir.convolution import Convolution, ImageGradient, WeightGradient
from ferrule.ir.matmul import MatMul, matmul
from ferrule.ir.quantized_product import QuantizedMatMul
from ferrule.ir.value import Value
from ferrule.ir.views import (
    Broadcast,
    Reshape,
    Transpose,
    broadcast,
    common_shape,
    move_axis,
    pad,
    reshape,
    transpose,
)
from ferrule.ir.windows import counts, unpadded, windows
from ferrule.onnx.exporting.operators import computed, operator, shaped
from ferrule.onnx.exporting.quantized import packed_product
from ferrule.onnx.exporting.translation import rule
from ferrule.onnx.exporting.windows import geometry, sliding_attributes


def fused_product(y: Value, shared: Container[Value]) -> Value | None:
    """`y` as one operator, if it adds a bias to a product, or gives a product's rows their axes back.

    A product that is `shared` with other values stays by itself, or it would be computed twice.
    """
    if isinstance(y.op, Reshape):
        (product,) = y.operands
        rows_only = product.ndim == 2 < y.ndim and y.shape[-1] == product.shape[1]
        if isinstance(product.op, MatMul | QuantizedMatMul) and rows_only and product not in shared:
            a, *others = product.operands
            a = reshape(a, (*y.shape[:-1], a.shape[1]))
            if isinstance(product.op, QuantizedMatMul):
                return packed_product(product.op, y, a, *others)
            return computed("MatMul", y.shape, [a, *others])
    if y.op is not each.add or y.ndim < 2:
        return None
    for product, term in (y.operands, y.operands[::-1]):
        term = term.operands[0] if isinstance(term.op, Broadcast) else term
        if product in shared or term.shape != (1, y.shape[1], *[1] * (y.ndim - 2)):
            continue
        bias = reshape(term, [y.shape[1]])
        match product.op:
            case MatMul() if y.ndim == 2 and y.dtype.is_float:
                return _gemm(product, *product.operands, bias)
            case Convolution() as convolution:
                return _convolution(convolution, product, *product.operands, bias=bias)
            case ImageGradient() as transposed:
                return _transposed(transposed, product, *product.operands, bias=bias)
    return None


def _gemm(y: Value, *operands: Value) -> Value:
    turned = [isinstance(x.op, Transpose) for x in operands[:2]]
    a, b = (x.operands[0] if turn else x for x, turn in zip(operands, turned, strict=False))
    flags = {name: 1 for name, turn in zip(("transA", "transB"), turned, strict=True) if turn}
    return operator("Gemm", y.type, a, b, *operands[2:], **flags)


@rule(MatMul)
def _matmul(op: MatMul, y: Value, a: Value, b: Value) -> Value:
    if y.ndim == 2 and y.dtype.is_float and any(isinstance(x.op, Transpose) for x in (a, b)):
        return _gemm(y, a, b)
    a, b = (
        x.operands[0] if isinstance(x.op, Broadcast) and x.operands[0].shape[-2:] == x.shape[-2:] else x for x in (a, b)
    )
    return broadcast(computed("MatMul", common_shape(a.shape[:-2], b.shape[:-2]) + y.shape[-2:], [a, b]), y.shape)


@rule(Convolution)
def _convolution(op: Convolution, y: Value, x: Value, w: Value, *, bias: Value | None = None) -> Value | None:
    if y.dtype is not DataType.FLOAT32:
        return None
    x, attributes = geometry(x, op.slides)
    return operator("Conv", y.type, x, w, bias, group=op.groups, **attributes)


@rule(ImageGradient)
def _transposed(op: ImageGradient, y: Value, dy: Value, w: Value, *, bias: Value | None = None) -> Value | None:
    if y.dtype is not DataType.FLOAT32:
        return None
    attributes = sliding_attributes(op.slides) | {"group": op.groups}
    before = [slide.before for slide in op.slides]
    whole = [(slide.count - 1) * slide.stride + slide.reach for slide in op.slides]
    after = [length - slide.before - slide.extent for length, slide in zip(whole, op.slides, strict=True)]
    if all(
        isinstance(a, int) and isinstance(b, int) and -a < s.stride
        for a, b, s in zip(after, before, op.slides, strict=True)
    ):
        pads, extra = before + [dims.maximum(a, 0) for a in after], [dims.maximum(-a, 0) for a in after]
        return operator("ConvTranspose", y.type, dy, w, bias, pads=pads, output_padding=extra, **attributes)
    if bias:
        return None
    spread = operator("ConvTranspose", shaped(y, (*y.shape[:2], *whole)), dy, w, **attributes)
    return unpadded(pad(spread, (0,) * y.ndim, (*y.shape[:2], *(s.padded for s in op.slides))), op.slides)


@rule(WeightGradient)
def _weight_gradient(op: WeightGradient, y: Value, x: Value, dy: Value) -> Value:
    """For each group, the product of (filters, windows) and (windows, channels and taps)."""
    batch, rank = x.shape[0], len(op.slides)
    length = batch * dims.product(counts(op.slides))
    taps = windows(reshape(x, (batch, op.groups, y.shape[1], *x.shape[2:])), op.slides)
    order = (1, 0, *range(3, 3 + rank), 2, *range(3 + rank, 3 + 2 * rank))
    columns = reshape(transpose(taps, order), (op.groups, length, dims.product(y.shape[1:])))
    rows = reshape(move_axis(dy, 0, 1), (op.groups, y.shape[0] // op.groups, length))
    return reshape(matmul(rows, columns), y.shape)
