"""Turning a function's checks into its status."""

from dataclasses import replace

from ferrule.core.dtypes import DataType, limits
from ferrule.ir import elementwise as each
from ferrule.ir.checks import CheckRange
from ferrule.ir.function import Function
from ferrule.ir.leaves import literal
from ferrule.ir.reductions import reduce
from ferrule.ir.value import Value, originating
from ferrule.ir.views import reshape


def compute_status(function: Function) -> Function:
    """Add the number of the first check that fails, counting from 1, and a value that fails it."""
    number = witness = nothing = literal(0, DataType.INT64)
    for position, check in reversed(list(enumerate(function.checks, start=1))):
        if check.size != 0:
            with originating(check.origin):
                failed, value = _outcome(check)
                number, witness = each.where(failed, position, number), each.where(failed, value, witness)
    return function if number is nothing else replace(function, status=(number, witness))


def offenders(check: Value) -> Value:
    """Which elements fail `check`."""
    assert isinstance(check.op, CheckRange)
    x = each.cast(check, DataType.INT64)
    outside = (x < check.op.low) | (x >= check.op.high)
    return outside if check.op.exempt is None else outside & each.not_equal(x, check.op.exempt)


def _outcome(check: Value) -> tuple[Value, Value]:
    x, outside = each.cast(check, DataType.INT64), offenders(check)
    candidates = each.cast(outside, DataType.INT64), each.where(outside, x, limits(DataType.INT64)[0])
    failed, value = (reshape(reduce(each.maximum, terms, range(x.ndim)), ()) for terms in candidates)
    return failed > 0, value  # Where a named axis is empty, a maximum is the lowest integer rather than 0.
