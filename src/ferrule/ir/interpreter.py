"""Evaluating values by their NumPy meaning, for tests and constant folding."""

from collections.abc import Mapping, Sequence

import numpy as np

from ferrule.core.dtypes import HostArray
from ferrule.ir.composite import Composite
from ferrule.ir.value import Primitive, Value, ancestry


def interpret(results: Sequence[Value], known: Mapping[Value, HostArray]) -> list[HostArray]:
    """The arrays of `results`, whose sizes are all integers, given those of the values in `known`."""
    arrays = dict(known)
    for value in ancestry(results, known):
        operands = [arrays[operand] for operand in value.operands]
        if isinstance(value.op, Composite) and type(value.op).reference is Primitive.reference:
            parts = value.op.decompose(*value.operands)
            (arrays[value],) = interpret([parts], dict(zip(value.operands, operands, strict=True)))
        else:
            with np.errstate(all="ignore"):
                arrays[value] = value.op.reference(*operands)
    return [arrays[result] for result in results]
