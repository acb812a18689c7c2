"""Reducing a function to what a back end can run."""

from ferrule.ir.composite import Composite
from ferrule.ir.function import Function
from ferrule.ir.reductions import Reduce
from ferrule.ir.value import Value
from ferrule.ir.views import full
from ferrule.passes.rewrite import rewrite
from ferrule.passes.simplify import uniform_number
from ferrule.target.backend import Compiler


def legalize(function: Function, compiler: Compiler) -> Function:
    """Offer each composite to the back end, and decompose those that it leaves."""

    def lower_composite(value: Value) -> Value | None:
        if not isinstance(value.op, Composite):
            return None
        taken = compiler.legalize(value) if all(operand.size != 0 for operand in value.operands) else None
        return taken or value.op.decompose(*value.operands)

    return rewrite(function, [drop_empty, lower_composite])


def drop_empty(value: Value) -> Value | None:
    """A tensor without elements needs no kernel, and a reduction of one is its identity."""
    if value.size == 0 and uniform_number(value) is None:
        return full(value.shape, 0, value.dtype)
    if isinstance(value.op, Reduce) and value.operands[0].size == 0:
        return full(value.shape, value.op.identity(value.dtype), value.dtype)
    return None
