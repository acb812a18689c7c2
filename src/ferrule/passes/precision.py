"""Mixed precision: products take narrow operands, and the activations between them are kept in 16 bits.

These rules change rounding. What they round depends on the function alone, never on the device or on fusion.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from ferrule.core import dims
from ferrule.core.dtypes import DataType
from ferrule.core.precision import Precision
from ferrule.ir import elementwise as each
from ferrule.ir.composite import Composite
from ferrule.ir.elements import Inline
from ferrule.ir.elementwise import Cast, cast
from ferrule.ir.function import Function
from ferrule.ir.layout import Keep
from ferrule.ir.leaves import State
from ferrule.ir.normalization import ChosenLogSoftmax, LogSoftmax, Softmax
from ferrule.ir.products import Product, RoundToTf32, converted, source_of, unconverted
from ferrule.ir.reductions import Reduce
from ferrule.ir.value import Value, ancestry, originating
from ferrule.ir.views import Broadcast
from ferrule.passes.materialize import only_moves
from ferrule.passes.simplify import uniform_number

WIDE = DataType.FLOAT32
NARROW_TYPES = {Precision.BFLOAT16: DataType.BFLOAT16, Precision.FLOAT16: DataType.FLOAT16}


def narrow_operands(value: Value, precision: Precision) -> Value | None:
    """Give a float32 product the operands that `precision` asks for. Two that have only been widened from one
    16-bit type go back to that at any precision, which is exact.

    `legalize` applies this rule, because decompositions bring further products.
    """
    if not _is_wide_product(value):
        return None
    first, second = map(widened_from, value.operands)
    if first and first is second:
        return value.op(*map(unconverted, value.operands))
    if precision in NARROW_TYPES:
        return value.op(*(_narrowed(x, NARROW_TYPES[precision]) for x in value.operands))
    if precision is Precision.TF32 and any(source_of(x).op != RoundToTf32() for x in value.operands):
        return value.op(*(converted(x, RoundToTf32()) for x in value.operands))
    return None


def narrow_activations(function: Function) -> Function:
    """Round the result of each product with a parameter. Of what is computed from such results alone, round the
    operands of further products, so that all readers share one narrow copy, and what passes a gate on its way to one.

    A product of two activations stays float32: a weight's gradient, or attention's scores. So does whatever has a
    float32 term of its own size, such as a residual stream that starts at an embedding, or an optimizer's slot.
    """
    dtype = NARROW_TYPES.get(function.precision)
    if dtype is None:
        return function
    products = list(filter(_is_wide_product, function.values))
    results = {y for y in products if any(_is_parameter(x, function) for x in y.operands)}
    factors = {source_of(x, whole=True) for y in products for x in y.operands}
    gates = set(filter(_is_gate, ancestry(factors)))
    between = ((factors | gates) & _computed_from(results, function)) - _compared(function)

    new: dict[Value, Value] = {}
    for value in function.values:
        operands = [new[operand] for operand in value.operands]
        with originating(value.origin):
            if value in results and isinstance(value.op, Product):
                narrow = Value(replace(value.op, rounds=True), tuple(_narrowed(x, dtype) for x in operands))
                new[value] = cast(narrow, WIDE)
            else:
                new[value] = Value(value.op, tuple(operands))
                if value in between and not widened_from(new[value]):
                    narrow = cast(new[value], dtype)
                    new[value] = cast(Keep()(narrow) if value in factors else narrow, WIDE)
    return function.with_results(new.__getitem__)


def _is_wide_product(value: Value) -> bool:
    return isinstance(value.op, Product) and value.operands[0].dtype is WIDE


def widened_from(x: Value) -> DataType | None:
    """The 16-bit float type of which the float32 `x` is a widened view, if any."""
    source = source_of(x)
    is_widened = source.op == Cast(WIDE) and source.operands[0].dtype in NARROW_TYPES.values()
    return source.operands[0].dtype if is_widened else None


def _narrowed(x: Value, dtype: DataType) -> Value:
    return unconverted(x) if widened_from(x) is dtype else converted(x, partial(cast, dtype=dtype))


def _is_parameter(x: Value, function: Function) -> bool:
    source = source_of(unconverted(x) if widened_from(x) else x)
    return isinstance(source.op, State) and source.op.index in function.parameters


def _is_gate(value: Value) -> bool:
    """Whether each element is passed on or made zero, as by a ReLU or its gradient."""
    return value.op is each.relu or (value.op is each.where and 0 in map(uniform_number, value.operands[1:]))


def _computed_from(results: set[Value], function: Function) -> set[Value]:
    """The values that have nothing but `results` and smaller tensors behind them, and are no statistic or softmax."""
    found = set(results)
    for value in function.values:
        passes_on = isinstance(value.op, Inline | Composite) and not isinstance(
            value.op, Product | Reduce | Softmax | LogSoftmax | ChosenLogSoftmax
        )
        if passes_on and value.dtype is WIDE and not found.isdisjoint(value.operands):
            size = min(dims.bound(x.size) for x in value.operands if x in found)
            large = (x for x in value.operands if dims.bound(x.size) >= size and not isinstance(x.op, Broadcast))
            if all(x in found for x in large if x.dtype.is_float):
                found.add(value)
    return found


def _compared(function: Function) -> set[Value]:
    """The values whose exact bits matter. The gradient of a maximum finds the operand that equals its result, so
    that result must not be rounded. The operand may be, since the result is then computed from the rounded one."""
    found: set[Value] = set()
    for value in function.values:
        if value.op in (each.equal, each.not_equal) and len(set(value.operands)) == 2:
            compared = _moved_into(value.operands)
            found |= compared - _moved_into(x for y in compared if not only_moves(y) for x in y.operands)
    return found


def _moved_into(values: Iterable[Value]) -> set[Value]:
    """`values`, and those whose elements they hold unchanged."""
    pending = list(values)
    found = set(pending)
    for value in pending:
        if only_moves(value):
            pending += set(value.operands) - found
            found.update(value.operands)
    return found
