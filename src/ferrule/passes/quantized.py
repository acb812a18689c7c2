"""Using quantized matrices without dequantizing the whole of them."""

from collections.abc import Callable
from dataclasses import replace

from ferrule.core.dtypes import DataType
from ferrule.core.precision import Precision
from ferrule.ir.convolution import Convolution
from ferrule.ir.elementwise import Cast, cast
from ferrule.ir.embedding import Embed
from ferrule.ir.function import Function
from ferrule.ir.indexing import Gather
from ferrule.ir.joining import section
from ferrule.ir.layout import Transient
from ferrule.ir.leaves import State
from ferrule.ir.matmul import MatMul, swap
from ferrule.ir.products import codes_behind
from ferrule.ir.quantized import Dequantize
from ferrule.ir.quantized_product import QuantizedMatMul
from ferrule.ir.value import Value, rebuild
from ferrule.ir.views import Broadcast, Identity, Reshape, Slice, Transpose, reshape
from ferrule.passes.rewrite import rewrite


def keep_packed(function: Function) -> Function:
    """Give products and lookups the codes themselves. Nothing else has a use for `Precision.INT8`, which ends here."""
    rounds = function.precision is Precision.INT8
    if any(isinstance(value.op, Dequantize) for value in function.values):
        function = rewrite(function, [lambda value: multiply_packed(value, rounds), look_up_packed, slice_packed])
    if any(map(_stored_codes, function.values)):
        function = convolve_packed(function)
    return replace(function, precision=Precision.FLOAT32) if rounds else function


def _stored_codes(value: Value) -> Value | None:
    """The state of 8-bit codes that the weights of a convolution come from."""
    codes = codes_behind(value.operands[1]) if isinstance(value.op, Convolution) else None
    return codes if codes and isinstance(codes.op, State) else None


def convolve_packed(function: Function) -> Function:
    """Dequantize a convolution's weights each time that it runs, instead of keeping the floats of all of them."""
    marks = {codes: Transient(0)(codes) for value in function.values if (codes := _stored_codes(value))}
    results = [*function.status, *function.outputs, *function.updates.values()]
    return function.with_results(dict(zip(results, rebuild(results, marks), strict=True)).__getitem__)


def _packed(x: Value) -> tuple[Value, bool] | None:
    """The `Dequantize` that is each matrix of `x`, and whether it is transposed. Its rounding to 16 bits is dropped."""
    transposed = False
    while not isinstance(x.op, Dequantize):
        if x.ndim < 2 or not x.dtype.is_float:
            return None
        match x.op:
            case Transpose(order) if set(order[-2:]) == {x.ndim - 2, x.ndim - 1}:
                transposed ^= order[-1] != x.ndim - 1
            case Cast() | Identity() | Reshape() | Broadcast() if x.operands[0].shape[-2:] == x.shape[-2:]:
                pass
            case _:
                return None
        (x,) = x.operands
    return x, transposed


def multiply_packed(value: Value, rounds: bool) -> Value | None:
    if not (isinstance(value.op, MatMul) and value.dtype in (DataType.FLOAT32, DataType.FLOAT64)):
        return None

    def product(a: Value, w: Value, transposed: bool) -> Value:
        assert isinstance(w.op, Dequantize)
        rows = reshape(a, (a.size // a.shape[-1], a.shape[-1]))
        y = QuantizedMatMul(w.op.packing, transposed, rounds)(rows, *w.operands)
        return reshape(y, (*a.shape[:-1], y.shape[1]))

    a, b = value.operands
    if a.size == 0 or b.size == 0:
        return None
    if found := _packed(b):
        return product(a, *found)
    if found := _packed(a):
        return swap(product(swap(b), found[0], not found[1]))
    return None


def look_up_packed(value: Value) -> Value | None:
    if not (value.op == Gather(0) or (isinstance(value.op, Embed) and value.op.max_norm is None)):
        return None
    table, indices = value.operands
    return _rows(table, lambda part: Gather(0)(part, indices)) if indices.shape[1:] == (1,) else None


def slice_packed(value: Value) -> Value | None:
    """Whole rows stay packed for what follows, as do the three projections that attention keeps in one matrix."""
    match value.op:
        case Slice((start, 0), (step, 1), (count, length)) if length == value.operands[0].shape[1]:
            return _rows(value.operands[0], lambda part: section(part, 0, start, count, step))
    return None


def _rows(matrix: Value, pick: Callable[[Value], Value]) -> Value | None:
    """Rows of a quantized matrix are the matrix of those rows of its parts."""
    match _packed(matrix):
        case (Value(op=Dequantize(packing) as op, operands=parts), False):
            return cast(op(*packing.each_by_rows(pick, parts)), matrix.dtype)
    return None
