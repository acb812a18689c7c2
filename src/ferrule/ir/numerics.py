"""A check that finds the first layer to make a NaN."""

from collections.abc import Container, Sequence
from dataclasses import dataclass

from ferrule.core.dtypes import DataType
from ferrule.ir import elementwise as each
from ferrule.ir.checks import CheckRange
from ferrule.ir.leaves import Input, literal
from ferrule.ir.parts import Bundle
from ferrule.ir.reductions import any_of
from ferrule.ir.value import Value, ancestry, originating
from ferrule.ir.views import reshape


@dataclass(frozen=True)
class CheckNumbers(CheckRange):
    """The operand is 0, or else counts from 1 to one of `faults`, each of which is a culprit and what it did."""

    faults: tuple[tuple[str, str], ...] = ()


def check_numbers(results: Sequence[Value], backward: Container[int]) -> Value:
    """A check that fails if there is a NaN in `results`, or in anything that one layer hands to another for them.

    `backward` holds the serial numbers of the backward pass's values.
    """
    values = ancestry(results)
    handed = {x for value in values for x in value.operands if x.origin != value.origin}.union(results)
    suspects = [x for x in values if x in handed and x.dtype.is_float and not isinstance(x.op, Bundle)]
    with originating("check_numerics"):
        first = literal(0, DataType.INT64)
        for position, x in reversed(list(enumerate(suspects, start=1))):
            first = each.where(reshape(any_of(each.not_equal(x, x), range(x.ndim)), ()), position, first)
        return CheckNumbers("NaN", 0, 1, faults=tuple(_fault(x, backward) for x in suspects))(first)


def _fault(x: Value, backward: Container[int]) -> tuple[str, str]:
    if isinstance(x.op, Input):
        return f"input {x.origin!r}", "it holds a NaN."
    if not x.operands:
        return x.origin or "the optimizer's state", "it holds a NaN before the run."
    return x.origin, f"its {'gradient' if x.serial in backward else 'result'} is the first to hold a NaN."
